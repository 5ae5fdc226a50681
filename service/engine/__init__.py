"""The engine process, which batches and runs requests, and its supervisor."""
