"""Slow jobs on real gloo processes, each with its right verdict.

`catalogue` makes the faults, `jobs` the shapes of job, and `trial` runs one fault in one job and watches what ccld
says. `training` and `burdens` run inside the ranks. `recorder` keeps what the analyzer heard, and `recordings` plays
it back. ccld is never told which fault was injected.
"""
