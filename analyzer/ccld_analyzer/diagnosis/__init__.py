"""The rules that turn a job's state and a time into findings. This package does no I/O and reads no clock."""
