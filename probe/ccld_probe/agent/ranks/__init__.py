"""The state and running totals of each rank, which the agent updates at every read of the rank's ring."""
