"""Tensors and wire formats of the Open Inference Protocol, over HTTP and gRPC. It does no I/O."""
