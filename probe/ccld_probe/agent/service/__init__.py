"""The agent's main loop, and its Prometheus metrics."""
