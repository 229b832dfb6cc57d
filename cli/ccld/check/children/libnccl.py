"""Finds NCCL's version. It tries the library that PyTorch loaded, or else the library path and then NVIDIA's wheel."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator

_LIBRARY = "libnccl.so.2"


def answer(loaded_by_torch: str | None) -> Iterator[dict[str, object]]:
    wheels = (os.path.join(folder, "nvidia/nccl/lib", _LIBRARY) for folder in sys.path)
    for name in [loaded_by_torch] if loaded_by_torch else [_LIBRARY, *filter(os.path.exists, wheels)]:
        yield {"path": name}
        try:
            library = ctypes.CDLL(name)
        except OSError as error:
            if name == _LIBRARY and str(error).startswith(f"{_LIBRARY}: cannot open"):
                continue
            raise
        code = ctypes.c_int()
        library.ncclGetVersion(ctypes.byref(code))
        # Until 2.8 the minor version had one digit.
        major, rest = divmod(code.value, 10_000 if code.value >= 10_000 else 1000)
        yield {"version": [major, *divmod(rest, 100)]}
        return
