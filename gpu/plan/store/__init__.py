"""The plan store: measurements on disk, and the keys that find them."""
