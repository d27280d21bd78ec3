# An MLP for MNIST's digits.
version: 1
out_dir: runs/mnist_mlp
steps: 2000
batch_size: 128
model:
  family: mlp
  layers: 2
  width: 512
  dropout: 0.1
data:
  download: mnist
augment:
  shift: 2
optimizer:
  learning_rate: 2e-3
  min_learning_rate: 0
