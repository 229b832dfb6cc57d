"""Runs a script from `children` in a subprocess, so that its crash or hang cannot take `ccld check` with it."""

import contextlib
import importlib.util
import json
import math
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from ..environment import PROBE

# An agent could mistake a process that has one of these variables and no ring for a rank that never joined.
_RANK_VARIABLES = "RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK"
# How long to wait for a killed child. A process that is blocked in a driver may never exit.
_KILL_WAIT_S = 1.0
_MAX_QUOTE_LENGTH = 300
# The code that a child runs. The alarm ends it if its parent was killed. Libraries print to standard output, so
# their output is redirected and only answers go there. It exits without destructors, which can block in a driver.
_START = """
import sys
sys.path[:] = filter(None, sys.path)  # not the working directory; a job's Python may be too old for -P
import json, os, resource, runpy, signal
script, limit_s, arguments, job_path = json.loads(sys.argv[1])
signal.alarm(limit_s)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
answer = runpy.run_path(script)["answer"]
sys.path[:0] = job_path  # only now, so that the job's modules cannot shadow the script's imports
for facts in answer(*arguments):
    print("\\n" + json.dumps(facts), file=answers, flush=True)
os._exit(0)
"""


class Answer(NamedTuple):
    """What a child script reported, and how it failed if it did."""

    facts: dict[str, Any]  # all the dictionaries that the script yielded, merged
    failure: str  # such as "crashed (Aborted)"; empty if the script finished


def environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _RANK_VARIABLES}


def job_python() -> str:
    """Choose the Python whose PyTorch and NCCL are checked: ccld's own if it has PyTorch, else the one on PATH."""
    return sys.executable if importlib.util.find_spec("torch") else shutil.which("python3") or sys.executable


def ask(script: str, limit_s: float, *arguments: object) -> Answer:
    """Run a script in ccld's own environment."""
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    return _ask(sys.executable, variables, [], script, limit_s, arguments)


def ask_job(script: str, limit_s: float, *arguments: object) -> Answer:
    """Run a script in the job's Python, with the job's PYTHONPATH and the hook."""
    job_path = [*filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)), str(PROBE / "site")]
    return _ask(job_python(), {"PYTHONPATH": ""}, job_path, script, limit_s, arguments)


def _ask(
    python: str, variables: dict[str, str], job_path: list[str], script: str, limit_s: float, arguments: object
) -> Answer:
    path = Path(__file__).parent / "children" / f"{script}.py"
    request = json.dumps([str(path), math.ceil(limit_s + _KILL_WAIT_S), arguments, job_path])
    try:
        child = subprocess.Popen(
            [python, "-c", _START, request],
            env=environment() | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
    except OSError as error:
        return Answer({}, f"could not start ({error.strerror})")
    try:
        output, stderr = child.communicate(timeout=limit_s)
    except subprocess.TimeoutExpired as late:
        child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.communicate(timeout=_KILL_WAIT_S)
        return Answer(_facts(late.stdout or b""), f"did not finish within {limit_s:g} s")
    return Answer(_facts(output), _failure(child.returncode, stderr))


def _facts(output: bytes) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    for line in output.splitlines():
        with contextlib.suppress(ValueError, TypeError):  # a truncated line, or output from the interpreter's start-up
            facts |= json.loads(line)
    return facts


def _failure(status: int, stderr: bytes) -> str:
    if status < 0:
        return f"crashed ({signal.strsignal(-status)})"
    lines = stderr.decode(errors="replace").strip().splitlines() or [f"status {status}"]
    # CUDA errors are followed by lines of advice, so the last line is not always the cause.
    cause = next((line for line in reversed(lines) if line.partition(": ")[0].endswith("Error")), lines[-1])
    return f"failed ({cause[:_MAX_QUOTE_LENGTH]})" if status else ""
