"""Tests that start no process. `make quick` runs them."""
