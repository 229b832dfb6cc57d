"""`ccld diagnose`: turns dumps and logs into a job's state, and applies the live rules. Start at diagnose.py."""
