"""A seeded training cluster: the timing of its steps, its faults, and what its agents would say of it."""
