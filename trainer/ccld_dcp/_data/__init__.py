"""Chooses the samples of each step, and reads the parts of them that the plan gives to this rank."""
