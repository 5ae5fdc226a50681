"""The worker process, which serves HTTP and gRPC: it reads requests into shared memory for an engine."""
