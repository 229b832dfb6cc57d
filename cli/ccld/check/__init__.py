"""`ccld check`: tests whether a node is ready for a job. `node` runs the checks, and most have a module each."""
