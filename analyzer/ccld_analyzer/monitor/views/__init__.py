"""Read-only copies of a job attempt's ranks, plans and time breakdown, which the web threads serve."""
