"""Comparisons with the libraries that models come from. scripts/test-libraries installs those."""
