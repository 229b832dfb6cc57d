"""Checks whether an agent with this process's permissions could read a rank's stack."""

import subprocess
import sys

from ccld_probe.agent.inspection import py_spy
from ccld_probe.agent.inspection.stacks import NoStack, sample

from .child import environment
from .result import Result, ok, warning

# The target exits when its input closes, so it cannot outlive this process.
_TARGET = "import sys; print(flush=True); sys.stdin.read()"


def check_stacks() -> Result:
    """Start a Python process, and read its stack with py-spy.

    The target is a sibling of py-spy and not its child. With ptrace_scope=1, py-spy can read a child but not a real
    rank.
    """
    command = [sys.executable, "-S", "-c", _TARGET]
    with subprocess.Popen(command, env=environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as target:
        assert target.stdout is not None
        target.stdout.readline()
        try:
            sample(target.pid)
        except NoStack as error:
            why, _, cure = str(error).partition(". ")
            return warning(
                f"An agent that runs as this user cannot add stacks to diagnoses: {why}.",
                f"{cure or 'Run `pip install --upgrade py-spy` in the environment of ccld'}.",
            )
    if py_spy.can_act_as_owner():
        return ok("py-spy can read stacks, and has CAP_SYS_PTRACE for other users' ranks.")
    if py_spy.has_capabilities(py_spy.CAP_SYS_PTRACE):
        return ok(
            "py-spy can read stacks, and has CAP_SYS_PTRACE for other users' ranks. A rank whose Python is in a "
            f"private home on NFS needs an agent with {py_spy.NEEDED_TO_ACT_AS_OWNER}."
        )
    return ok("py-spy can read this user's stacks. Other users' ranks need an agent with CAP_SYS_PTRACE.")
