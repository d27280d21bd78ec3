# nanoGPT's character model of Shakespeare. It overfits, so the best weights are kept.
version: 1
out_dir: runs/shakespeare_char
steps: 5000
batch_size: 64
keep: best
save_every: 1000
model:
  layers: 6
  heads: 6
  width: 384
  context: 256
  dropout: 0.2
data:
  url: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
optimizer:
  learning_rate: 1e-3
