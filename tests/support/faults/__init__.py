"""Faulty jobs on real gloo processes, each with its right verdict.

`catalogue` lists the faults, `layouts` the shapes of job, and `trial` runs one fault in one layout and watches what
ccld says. `training` and `mishaps` run inside the ranks. ccld is never told which fault was injected.
"""
