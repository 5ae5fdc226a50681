"""A front-end process: it reads requests into shared memory, and sends them to an engine."""
