"""The typed, immutable graph, its importer and its passes."""
