"""Runs unchanged transformers models on `dcp.attention`. Nothing here imports transformers."""
