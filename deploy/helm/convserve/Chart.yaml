apiVersion: v2
name: convserve
description: An inference server for convolutional ONNX models
version: 0.2.0
appVersion: 0.2.0
