"""The training loop that the user sees: runs, steps and batches, and the state that resumes them."""
