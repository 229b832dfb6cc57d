"""Runs `ccld` with a wall clock that is ahead by the seconds in the file `clock`, which a test may replace."""

import runpy
import time
from pathlib import Path

_true_ns = time.time_ns
time.time_ns = lambda: _true_ns() + int(Path("clock").read_text()) * 10**9
time.time = lambda: time.time_ns() / 1e9
runpy.run_module("ccld", run_name="__main__")
