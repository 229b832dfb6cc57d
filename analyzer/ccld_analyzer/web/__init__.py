"""The HTTP server: REST routes, Prometheus metrics and the status page. It only reads."""
