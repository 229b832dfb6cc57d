"""Decides which ranks run each sample of a step. It uses no torch, clock or randomness, so all ranks agree."""
