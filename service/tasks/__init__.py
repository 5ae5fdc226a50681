"""Turning an image into a model's input, and a model's output into each kind of answer."""
