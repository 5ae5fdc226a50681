"""ONNX in, runnable program out. Nothing here knows HTTP."""
