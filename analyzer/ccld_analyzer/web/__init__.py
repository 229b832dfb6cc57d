"""REST and Prometheus metrics."""
