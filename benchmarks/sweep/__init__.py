"""The parts of dcp_sweep.py. Only `training` uses the trainer."""
