"""Samples a process's Python stacks from outside with py-spy, without pausing the process."""

import contextlib
import functools
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from .. import proc

Stack = tuple[str, ...]  # outermost frame first, each as in "train (/src/train.py:12)"

MAIN_THREAD = "MainThread"
_SAMPLING = ("record", "--nonblocking", "--idle", "--threads", "--full-filenames", "--rate=50", "--duration=1")
_TIMEOUT_S = 8.0
_FRAMES_SHOWN, _OTHER_THREADS_SHOWN, _OTHER_FRAMES_SHOWN = 64, 6, 12
_MAX_FRAME_LENGTH = 400
_GONE = "the process has ended, or has changed its user"
# thread (2560): MainThread;<module> (/src/train.py:5);load (/src/train.py:4) 49
_LINE = re.compile(r"thread \((\w+)\)(?:: ([^;]*))?;(.+) (\d{1,9})")


class NoStack(Exception):
    """No stack could be taken. The message says why, and how to fix that."""


@dataclass
class Sample:
    """How often each thread was seen with each stack, over one second."""

    threads: dict[str, Counter[Stack]] = field(default_factory=dict)  # by name
    training: str = MAIN_THREAD  # the name of the thread that makes the collectives

    def lines(self) -> list[str]:
        """Return the training thread's most common stack, innermost frame first, and then those of other threads."""
        usual = {name: seen.most_common(1)[0][0][::-1] for name, seen in self.threads.items()}
        lines = list(usual.pop(self.training, ())[:_FRAMES_SHOWN])
        others = [(name, stack) for name, stack in usual.items() if not name.startswith("ccld-")]
        for name, stack in sorted(others, key=lambda other: -len(other[1]))[:_OTHER_THREADS_SHOWN]:
            lines += [f"Thread {name}:", *stack[:_OTHER_FRAMES_SHOWN]]
        return [line[:_MAX_FRAME_LENGTH] for line in lines]


def sample(pid: int, expected: proc.Process | None = None, tid: int = 0, ident: int = 0) -> Sample:
    """Sample a process's stacks. Raise NoStack if that fails, or if the pid passes to another process meanwhile.

    `tid` and `ident` are the kernel's and Python's ids of the training thread. Without them it is the main thread.
    """
    process = proc.describe(pid)
    if expected not in (None, process):
        raise NoStack(_GONE)
    command = [_py_spy(), *_SAMPLING, "--format=raw", "--output=/dev/stdout", f"--pid={pid}"]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_S, check=False)
    except subprocess.TimeoutExpired as error:
        raise NoStack(f"py-spy could not read the process in {_TIMEOUT_S:.0f} s") from error
    except OSError as error:
        raise NoStack(f"py-spy did not start ({error.strerror}): run `pip install py-spy` beside ccld") from error
    if proc.describe(pid) != process:
        raise NoStack(_GONE)
    found = _parse(done.stdout.decode(errors="replace"), _labels(pid, pid), _labels(pid, tid) | {f"0x{ident:X}"})
    if not found.threads:
        raise NoStack(_explain(done.stderr.decode(errors="replace")))
    return found


def _labels(pid: int, tid: int) -> set[str]:
    """Return how py-spy numbers a thread from Python 3.11: as the process does, in its own PID namespace."""
    with contextlib.suppress(OSError, IndexError):
        # NSpid:  48102  7
        status = proc.read_line(f"/proc/{pid}/task/{tid}/status")
        return {status.partition(b"\nNSpid:")[2].partition(b"\n")[0].split()[-1].decode()}
    return {str(tid)}


def _parse(output: str, main: set[str], training: set[str]) -> Sample:
    found, names = Sample(), dict[str, str]()
    for match in filter(None, map(_LINE.fullmatch, output.split("\n"))):
        label, name, frames, count = match.groups()
        if label not in names:
            name = MAIN_THREAD if label in main else name or label
            names[label] = f"{name} ({label})" if name in found.threads else name
        found.threads.setdefault(names[label], Counter())[tuple(frames.split(";"))] += int(count)
        if label in training:
            found.training = names[label]
    return found


def _explain(stderr: str) -> str:
    if re.search("permission denied|not permitted", stderr, re.IGNORECASE):
        return (
            "ccld may not read the process's memory. Run the agent as root or with CAP_SYS_PTRACE (in a container, "
            "--cap-add SYS_PTRACE), or for your own jobs `sudo sysctl kernel.yama.ptrace_scope=0`"
        )
    reason = stderr.strip().partition("\n")[0].removeprefix("Error: ").rstrip(".")
    return f"py-spy said: {reason[:150]}" if reason else "py-spy found no Python frames"


@functools.cache
def _py_spy() -> str:
    """Return the path of py-spy. A service's PATH seldom includes the environment that ccld is installed in."""
    user = sysconfig.get_path("scripts", sysconfig.get_preferred_scheme("user"))
    beside = os.pathsep.join([sysconfig.get_path("scripts"), str(Path(sys.executable).parent)])
    return shutil.which("py-spy", path=beside) or shutil.which("py-spy") or str(Path(user, "py-spy"))
