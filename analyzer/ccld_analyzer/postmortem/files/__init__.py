"""Finds and unpacks the input files, and passes each one to the reader for dumps, logs or RAS reports."""
