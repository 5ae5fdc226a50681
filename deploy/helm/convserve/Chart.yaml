apiVersion: v2
name: convserve
description: An inference server for convolutional ONNX models
version: 0.1.0
appVersion: 0.1.0
