"""Starts scripts as forks of a process that has imported torch, which saves each rank seconds of CPU.

A fork has its own environment, but /proc still shows the server's, and the server's command line. Start a rank afresh
where those matter, or where the test is about what happens as torch is imported.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import json
import os
import runpy
import select
import signal
import subprocess
import sys
from pathlib import Path

# The first optimizer imports torch._dynamo, which takes as long as torch itself.
_PRELOADED = ("torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor.parallel")
_READ_AT_START = ("LD_", "PYTHON", "OMP_", "TORCH_", "CCLD_DETAIL")
_REAP_EVERY_S = 0.02
_CLONE_NEWNET = 0x40000000


def settled_at_start(environment):
    """The variables that a fork cannot change."""
    return {name: value for name, value in environment.items() if name.startswith(_READ_AT_START)}


class ForkServer:
    """It ends with this process, and takes its forks with it."""

    def __init__(self, environment):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._server = subprocess.Popen(
            [sys.executable, "-m", "support.fork_server"], env=environment, text=True, **pipes
        )
        atexit.register(self._server.communicate)

    def fork(self, script, environment, stem, namespace=None):
        """Returns the pid. Output goes to `stem`.out and .err, and in the end the exit status to `stem`.status."""
        request = {"script": str(script), "environment": environment, "stem": str(stem), "namespace": namespace}
        print(json.dumps(request), file=self._server.stdin, flush=True)
        return int(self._server.stdout.readline())


def _serve():
    """Returns a request in each fork, and None in the server."""
    stems = {}
    while True:
        if select.select([sys.stdin], [], [], _REAP_EVERY_S if stems else None)[0]:
            if not (line := sys.stdin.readline()):
                break
            request = json.loads(line)
            if not (pid := os.fork()):
                return request
            stems[pid] = Path(request["stem"])
            print(pid, flush=True)
        while stems and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            stem = stems.pop(ended[0])
            with contextlib.suppress(FileNotFoundError):  # its test has been cleared away
                stem.with_suffix(".draft").write_text(str(os.waitstatus_to_exitcode(ended[1])))
                stem.with_suffix(".draft").replace(stem.with_suffix(".status"))
    for pid in stems:
        os.kill(pid, signal.SIGKILL)
    return None


def _become(script, environment, stem, namespace):
    for number, path in enumerate((os.devnull, f"{stem}.out", f"{stem}.err")):
        with open(path, "a" if number else "r") as file:
            os.dup2(file.fileno(), number)
    if namespace:
        with open(namespace) as file:
            if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), f"cannot enter {namespace}")
    os.chdir(Path(stem).parent)
    os.environ.clear()
    os.environ.update(environment)
    sys.modules["torch"].seed()
    sys.argv, sys.path[0] = [script], os.path.dirname(script)
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    for module in _PRELOADED:
        importlib.import_module(module)
    gc.freeze()  # or each fork's first collection would copy every page
    if request := _serve():
        _become(**request)
