"""Turns the findings of each review into diagnoses that last. It reads no clock, does no I/O and has no callback."""
