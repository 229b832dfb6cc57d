"""Turns the simulated step times into the operations that each rank has reached, and injects faults."""
