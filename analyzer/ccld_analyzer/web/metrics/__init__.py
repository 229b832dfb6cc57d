"""The Prometheus metrics of jobs and diagnoses. The number of series does not grow with the number of ranks."""
