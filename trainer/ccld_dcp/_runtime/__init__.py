"""Runs one planned pass of the model: attention across ranks, recomputation and gradient reduction."""
