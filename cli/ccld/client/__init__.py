"""`ccld status` and `ccld report`, which read a running analyzer's REST API."""
