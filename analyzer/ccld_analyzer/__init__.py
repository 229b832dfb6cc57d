"""The analyzer: turns telemetry into diagnoses, stores them and serves them. Its modules are private."""
