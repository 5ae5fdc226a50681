"""What the processes share: memory, sockets and the messages on them."""
