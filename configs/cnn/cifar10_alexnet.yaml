# AlexNet at CIFAR-10's size.
version: 1
out_dir: runs/cifar10_alexnet
steps: 6000
batch_size: 256
validate_every: 500
save_every: 2000
model:
  family: alexnet
  layers: 2
  width: 1024
  dropout: 0.5
data:
  download: cifar10
augment:
  shift: 4
  flip: true
optimizer:
  learning_rate: 1e-3
  min_learning_rate: 0
  warmup_steps: 200
