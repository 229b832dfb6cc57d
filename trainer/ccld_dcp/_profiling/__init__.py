"""Checks the model, measures its time and memory on synthetic samples, and caches the result for the planner."""
