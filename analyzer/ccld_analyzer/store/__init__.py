"""Jobs and diagnoses in a database."""
