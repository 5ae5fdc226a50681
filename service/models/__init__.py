"""Where a model comes from, and its image settings and labels."""
