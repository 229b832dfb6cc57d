"""Computes how long each rank of a simulated job works and waits in each step, from a seeded scenario."""
