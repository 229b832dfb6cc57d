"""Runs `ccld` with a wall clock that jumps ten minutes, forwards and back, every two seconds.

Time namespaces shift only the monotonic clocks, so this replaces the wall clock as Python's `time` module gives it.
"""

import runpy
import time

JUMP_S, EVERY_S = 600, 2

_true_ns = time.time_ns
time.time_ns = lambda: _true_ns() + (int(time.monotonic() / EVERY_S) % 3 - 1) * JUMP_S * 10**9
time.time = lambda: time.time_ns() / 1e9
runpy.run_module("ccld", run_name="__main__")
