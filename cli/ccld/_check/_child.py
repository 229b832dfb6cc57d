"""Asks a script in `children`, and outlives its crash or its hang."""

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

# With one of these and no ring, an agent could take the process for a rank that never joined.
_RANK_VARIABLES = "RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK"
# A process that waits inside a driver may never die, so it is waited for only this long after it was killed.
_DYING_S = 1.0
_LONGEST_QUOTE = 300
# The alarm ends a child whose parent was killed. Libraries write to standard output, so answers get it to themselves.
# It leaves without destructors, which can block in a driver.
_START = """
import json, os, resource, runpy, signal, sys
script, limit_s, arguments = json.loads(sys.argv[1])
signal.alarm(limit_s)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
for facts in runpy.run_path(script)["answer"](*arguments):
    print("\\n" + json.dumps(facts), file=answers, flush=True)
os._exit(0)
"""


class Answer(NamedTuple):
    facts: dict[str, Any]  # all that the script had yielded by its end
    mishap: str  # why it did not finish, as in "crashed (Aborted)"; or empty


def environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _RANK_VARIABLES}


def ask(script: str, limit_s: float, *arguments: object, **variables: str) -> Answer:
    path = Path(__file__).parent / "children" / f"{script}.py"
    request = json.dumps([str(path), math.ceil(limit_s + _DYING_S), arguments])
    try:
        child = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, request],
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
