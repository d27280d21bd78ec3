# A character model of Shakespeare in which each MLP is 8 experts, of which a token takes 2.
version: 1
out_dir: runs/shakespeare_experts
steps: 2000
batch_size: 32
keep: best
model:
  family: llama
  layers: 4
  heads: 4
  width: 256
  mlp_width: 256
  context: 256
  dropout: 0.1
  experts: 8
data:
  url: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
optimizer:
  learning_rate: 1e-3
