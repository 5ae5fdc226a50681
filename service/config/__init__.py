"""The settings and the config file, their units, and what they set up: credentials and logging."""
