# A character model of Shakespeare like Qwen3.5: three layers of Gated DeltaNet, then attention.
version: 1
out_dir: runs/shakespeare_hybrid
steps: 2000
batch_size: 32
keep: best
model:
  family: qwen3_5
  layers: 4
  heads: 4
  width: 256
  context: 256
  dropout: 0.1
data:
  url: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
optimizer:
  learning_rate: 1e-3
