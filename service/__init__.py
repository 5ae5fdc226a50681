"""What users talk to: the command line, the settings and the HTTP server."""

__version__ = "0.1.0"
