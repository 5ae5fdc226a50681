"""The first process. It starts and watches the others, and knows what is served."""
