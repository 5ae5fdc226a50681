"""The child process that exports a timm or transformers model to ONNX. Nothing imports it."""
