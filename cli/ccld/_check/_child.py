"""Asks a script in `children`, and outlives its crash or its hang."""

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

from .._environment import PROBE

# With one of these and no ring, an agent could take the process for a rank that never joined.
_RANK_VARIABLES = "RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK"
# A process that waits inside a driver may never die, so it is waited for only this long after it was killed.
_DYING_S = 1.0
_LONGEST_QUOTE = 300
# The alarm ends a child whose parent was killed. Libraries write to standard output, so answers get it to themselves.
# It leaves without destructors, which can block in a driver.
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
sys.path[:0] = job_path  # only now, so that the job's modules cannot stand in for those that the script imports
for facts in answer(*arguments):
    print("\\n" + json.dumps(facts), file=answers, flush=True)
os._exit(0)
"""


class Answer(NamedTuple):
    facts: dict[str, Any]  # all that the script had yielded by its end
    mishap: str  # why it did not finish, as in "crashed (Aborted)"; or empty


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
    request = json.dumps([str(path), math.ceil(limit_s + _DYING_S), arguments, job_path])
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
        output, complaints = child.communicate(timeout=limit_s)
    except subprocess.TimeoutExpired as late:
        child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.communicate(timeout=_DYING_S)
        return Answer(_facts(late.stdout or b""), f"did not end in {limit_s:g} s")
    return Answer(_facts(output), _mishap(child.returncode, complaints))


def _facts(output: bytes) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    for line in output.splitlines():
        with contextlib.suppress(ValueError, TypeError):  # cut short, or printed as the interpreter started
            facts |= json.loads(line)
    return facts


def _mishap(status: int, complaints: bytes) -> str:
    if status < 0:
        return f"crashed ({signal.strsignal(-status)})"
    lines = complaints.decode(errors="replace").strip().splitlines() or [f"status {status}"]
    # CUDA's errors go on with lines of advice.
    cause = next((line for line in reversed(lines) if line.partition(": ")[0].endswith("Error")), lines[-1])
    return f"failed ({cause[:_LONGEST_QUOTE]})" if status else ""
