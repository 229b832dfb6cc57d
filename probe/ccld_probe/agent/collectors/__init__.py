"""Evidence from outside the rings: GPUs, InfiniBand ports and TCP connections. Each collector fails alone."""
