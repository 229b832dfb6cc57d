"""Rebuilds a job's state from the evidence, runs the rules on it, and keeps only what the files can prove."""
