"""Tests with real jobs, gRPC and SQLite. `make test` runs them."""
