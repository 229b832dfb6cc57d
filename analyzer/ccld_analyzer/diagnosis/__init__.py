"""The decision tree. A job's state and a time go in, findings come out; it does no I/O and reads no clock."""
