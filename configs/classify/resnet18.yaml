# ResNet-18, trained on ImageNet.
version: 1
model: timm/resnet18.a1_in1k
