"""`ccld run`, which runs as three processes beside the job.

- The parent (`start`, `parent`, `forwarding`) starts the job, forwards signals, and exits with the job's status. It
  uses only the standard library, and has no threads.
- The witness (`witness`) tells the parent which signals reached the job directly, and so must not be forwarded.
- The watcher (`watcher`, `watch`) runs the agent and the analyzer, and prints diagnoses. The job survives its failure.
"""
