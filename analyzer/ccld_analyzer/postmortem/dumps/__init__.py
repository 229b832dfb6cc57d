"""Reads PyTorch's Flight Recorder dumps into evidence: parse each one, select those of one run, and merge them."""
