"""Pythons that lack os.pidfd_open, and Pythons that root may not read."""

import contextlib
import os
import re
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from ccld_probe.agent.exits import Exits
from ccld_probe.agent.inspection import py_spy
from support.lab import wait_for
from support.paths import ROOT
from support.ring_files import ALICE

SAMPLE = """
import sys
from ccld_probe.agent.inspection import py_spy, stacks
py_spy._program = lambda: sys.argv[1]
try:
    print(*stacks.sample(int(sys.argv[2])).lines())
except stacks.NoStack as error:
    print(error)
"""


def test_a_signal_is_read_without_pidfd_open_in_os(lab, monkeypatch):
    monkeypatch.delattr(os, "pidfd_open", raising=False)
    process = lab.start(["sleep", 600])
    with contextlib.closing(Exits()) as exits:
        death = exits.watch(process.pid)
        process.kill()
        assert os.WTERMSIG(wait_for(lambda: death.status)) == signal.SIGKILL


@pytest.fixture
def public():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def start_private_python(lab, home):
    """Start Python as Alice, with the file that holds its symbols in a home that only she may enter."""
    library = re.search(r"/\S*/libpython\S*", Path("/proc/self/maps").read_text())
    home.mkdir(mode=0o700)
    copy = shutil.copy(library[0] if library else sys.executable, home)
    for path in (home, copy):
        os.chown(path, ALICE, ALICE)
        os.chmod(path, 0o700)
    # She keeps the right to read the rest of this Python, which may be in root's home.
    rights = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    alice = ["setpriv", f"--reuid={ALICE}", f"--regid={ALICE}", "--clear-groups", *rights, "env"]
    python = [f"LD_PRELOAD={copy}", sys.executable] if library else [f"PYTHONHOME={sys.base_prefix}", copy]
    process = lab.start(
        [*alice, *python, "-Sc", "import time\ndef load(): print('ready', flush=True); time.sleep(600)\nload()"]
    )
    process.until("ready")
    return process, copy


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can start processes of other users")
def test_a_python_that_root_may_not_read_is_read_as_its_user_or_else_named_as_the_cause(lab, public):
    process, file = start_private_python(lab, public / "alice")
    program = shutil.copy(py_spy._program(), public)
    unit = (ROOT / "deploy/systemd/ccld-agent.service").read_text()
    granted = set(re.search(r"^CapabilityBoundingSet=(.*)", unit, re.MULTILINE)[1].lower().replace("cap_", "+").split())

    def sample(without):
        """Root without its right to read every file is what an NFS server makes of it."""
        rights = ",".join(["-all", *granted - {"+dac_read_search", *without}])
        agent = lab.start(
            ["setpriv", "--bounding-set", rights, sys.executable, lab.script(SAMPLE), program, process.pid]
        )
        agent.finish()
        return agent.out

    assert sample(without=[]).startswith("load (<string>:2)")
    advice = sample(without=["+setuid"])
    assert file in advice and "CAP_SETUID" in advice and "as root" not in advice
    os.chmod(program, 0o700)
    assert f"Let that user run {program}" in sample(without=[])
