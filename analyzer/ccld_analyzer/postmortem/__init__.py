"""Turns dumps and logs into a job's state, for the same engine that judges live telemetry."""
