"""A Ray Serve application: each replica is a whole server on one GPU, behind Ray's proxy."""
