"""The server and the command line: everything that users talk to."""

__version__ = "0.2.0"
