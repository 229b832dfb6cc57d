"""The REST routes, one module for each resource, and the route that serves the status page."""
