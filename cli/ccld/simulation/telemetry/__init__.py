"""Produces the batches that real agents would send about the simulated cluster."""
