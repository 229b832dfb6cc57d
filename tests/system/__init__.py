"""Tests with stand-ins for GPUs, a browser, Slurm, sanitizers or killed services. `make test-system` runs them."""
