"""Real system parts for tests: PostgreSQL, Prometheus, Slurm, Chromium, namespaces and cgroups."""
