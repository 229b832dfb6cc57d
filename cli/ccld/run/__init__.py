"""`ccld run`, as three processes beside the job.

- The parent (`start`, `parent`, `forwarding`) starts the job, passes signals on and ends as the job did. It uses only
  the standard library, and has no thread.
- The witness (`witness`) tells the parent which signals have reached the job by themselves.
- The watcher (`watcher`, `watch`) does all the rest. The job does not depend on it.
"""
