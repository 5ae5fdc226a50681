"""Device time of a model, and of the same model in PyTorch."""
