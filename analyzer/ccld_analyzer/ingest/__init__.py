"""Agents' streams, into job state."""
