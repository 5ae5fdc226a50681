"""Measurement: checking and timing candidates, end-to-end tuning, and L2 trials."""
