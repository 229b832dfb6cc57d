"""`ccld demo`: a small training job, and the code that injects faults into it."""
