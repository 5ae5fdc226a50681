apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: resnet-50
spec:
  predictor:
    model:
      runtime: convserve
      modelFormat: { name: onnx }
      protocolVersion: v2
      # A folder with one ONNX file or a ResNet's safetensors, or a repository with a model of the name above.
      storageUri: hf://microsoft/resnet-50
      env:
        - { name: CONVSERVE_PRECISION, value: fp16 }
