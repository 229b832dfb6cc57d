"""Fixtures, fake jobs and real-process tools that the tests and the benchmarks share."""
