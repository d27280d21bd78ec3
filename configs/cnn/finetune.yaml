# Fine-tunes a pretrained ResNet. Give it --data.path.
version: 1
out_dir: runs/finetune_images
epochs: 5
batch_size: 64
validate_every: 200
model:
  pretrained: timm/resnet18.a1_in1k
data:
  download: cifar10
augment:
  flip: true
optimizer:
  learning_rate: 1e-3
  min_learning_rate: 0
  warmup_steps: 20
  weight_decay: 0.05
