"""Decisions: which kernel, which address, which L2 policy. Facts are passed in."""
