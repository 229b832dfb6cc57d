"""Loads ccld's plugin as NCCL does, and lists its interfaces. It calls no function in it, so no ring is created."""

import ctypes
import os
from collections.abc import Iterator


def answer(path: str, symbols: list[str]) -> Iterator[dict[str, object]]:
    os.environ["CCLD_NEXT_PROFILER"] = "none"  # otherwise the plugin offers only the other profiler's version
    library = ctypes.CDLL(path, os.RTLD_NOW | os.RTLD_LOCAL)
    # Each version of the interface is a structure that starts with the profiler's name.
    found = [name for name in symbols if hasattr(library, name)]
    yield {"symbols": [name for name in found if ctypes.c_char_p.in_dll(library, name).value == b"ccld"]}
