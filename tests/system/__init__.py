"""Tests with stock NCCL, a browser, Slurm or sanitizers. `make test-system` runs them."""
