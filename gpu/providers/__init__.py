"""Providers: what each family of kernels can solve, and its candidates. `table` lists them all."""
