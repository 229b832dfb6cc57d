"""Real jobs on the frameworks that people use, each under `ccld run`. `make test-frameworks` runs them."""
