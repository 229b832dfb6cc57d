"""Applies agents' batches to the state of their jobs. `inbox.Inbox` is the entry point."""
