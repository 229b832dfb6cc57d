"""Saves jobs, diagnoses and undelivered events in a database, which several analyzers may share."""
