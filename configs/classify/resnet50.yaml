# ResNet-50, trained on ImageNet.
version: 1
model: microsoft/resnet-50
