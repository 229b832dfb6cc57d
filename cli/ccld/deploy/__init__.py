"""`ccld deploy`: writes the files for systemd, Slurm, Prometheus and Grafana."""
