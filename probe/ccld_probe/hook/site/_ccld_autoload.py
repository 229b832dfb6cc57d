"""Called at the end of `import torch`, through the entry point beside this file.

Only this folder goes on PYTHONPATH, so that none of the hook's module names can shadow a user's.
"""

import ctypes
import importlib
import importlib.util
import os
import sys

_PACKAGE = "_ccld_hook"


def load() -> None:
    """Must not raise: that would fail the user's `import torch`."""
    if os.environ.get("CCLD_DETAIL", "").lower() == "off" or _PACKAGE in sys.modules:
        return
    try:
        folder = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
        if ctypes.CDLL(os.path.join(folder, "libccld.so")).ccld_switched_off():
            return
        spec = importlib.util.spec_from_file_location(_PACKAGE, os.path.join(folder, "__init__.py"))
        if spec is None:
            raise ImportError(f"no package in {folder}")
        sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
        importlib.import_module(_PACKAGE + "._install").install()
    except Exception as error:
        # The launcher imports torch too, and every rank would fail alike.
        if os.environ.get("LOCAL_RANK", os.environ.get("RANK")) == "0":
            print(f"ccld: warning: the PyTorch hook is off, so this job runs unwatched: {error!r}", file=sys.stderr)
