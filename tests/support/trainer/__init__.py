"""Models, data and rank functions for the trainer's tests."""
