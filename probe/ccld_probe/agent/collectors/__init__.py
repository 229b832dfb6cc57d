"""Collectors, which poll sources outside the rings: GPUs, InfiniBand ports, TCP connections and CPU use."""
