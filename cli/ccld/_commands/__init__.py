"""Each command's options and help, a module each.

A command imports what it needs only when it runs, so that `ccld run` starts a job at once.
"""
