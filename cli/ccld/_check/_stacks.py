"""Whether an agent with this process's rights could take a rank's stack."""

import re
import subprocess
import sys
from pathlib import Path

from ccld_probe.agent._stacks import NoStack, sample

from ._child import environment
from ._result import Result, ok, warning

_CAP_SYS_PTRACE = 19
# It ends with its input, and so with this process.
_TARGET = "import sys; print(flush=True); sys.stdin.read()"


def check_stacks() -> Result:
    """The target is py-spy's sibling, as a rank is: ptrace_scope=1 would let py-spy read a child of its own."""
    command = [sys.executable, "-S", "-c", _TARGET]
    with subprocess.Popen(command, env=environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as target:
        assert target.stdout is not None
        target.stdout.readline()
        try:
            sample(target.pid)
        except NoStack as error:
            why, _, cure = str(error).partition(". ")
            return warning(
                f"An agent that runs as this user gives verdicts without stacks: {why}.",
                f"{cure or 'Run `pip install --upgrade py-spy` beside ccld'}.",
            )
    if _may_trace_anybody():
        return ok("py-spy took a stack, and has CAP_SYS_PTRACE for other users' ranks.")
    return ok("py-spy took a stack of this user's. Other users' ranks need an agent with CAP_SYS_PTRACE.")


def _may_trace_anybody() -> bool:
    # CapEff: 000001ffffffffff
    found = re.search(r"^CapEff:\s+(\w+)", Path("/proc/self/status").read_text(errors="replace"), re.MULTILINE)
    return bool(found and int(found[1], 16) >> _CAP_SYS_PTRACE & 1)
