"""The supervisor process, which owns the ports and the catalog, and starts and replaces the others."""
