"""The engine process, which loads models on one device, and batches and runs their requests."""
