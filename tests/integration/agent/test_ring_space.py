"""The writer keeps rings within a share of their file system, with no agent to help."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ccld_probe.agent.ranks.rings import Rings
from support.ring_files import ALICE, MALLORY, WRITER

MIB = 1 << 20
# Each job's ranks are forks, which start at once. They end as ENDING says, or wait if it is `live`.
JOBS = """
import os, signal, sys
from ccld_probe.hook import _library as ring
def rank(number, size, report):
    os.write(report, b"%d" % ring.open_ring(number, size, b"job"))
    world = ring.group_open(7, number, size, b"world")
    ring.end(ring.begin(world, 1, 8, 0, -1, 64), 0)
    os.close(report)
    os.read(gate, 1)
    if ending == "live": signal.pause()
    if ending == "exit": ring.exiting()
    if ending == "kill": os.kill(os.getpid(), signal.SIGKILL)
    os._exit(0)
if "AS_USER" in os.environ: os.setuid(int(os.environ["AS_USER"]))
ending, size, *directories = sys.argv[1:]
for directory in directories:
    os.environ["CCLD_RING_DIR"] = directory
    (reports, report), (gate, opener) = os.pipe(), os.pipe()
    for number in range(int(size)):
        if not os.fork():
            os.close(opener)
            rank(number, int(size), report)
    os.close(report)
    print("watched", open(reports).read().count("1"), flush=True)
    os.close(opener)
    for _ in range(int(size)): os.wait()
"""


class Memory:
    """A private /dev/shm."""

    def __init__(self, lab, size):
        mount = f"mount -t tmpfs -o size={size},mode=1777 tmpfs /dev/shm && echo mounted && exec sleep 600"
        holder = lab.start(["unshare", "--mount", "sh", "-c", mount])
        holder.until("mounted")
        self.lab, self.path = lab, Path(f"/proc/{holder.pid}/root/dev/shm")
        self._inside = ["nsenter", f"--mount=/proc/{holder.pid}/ns/mnt", f"--wd={lab.folder}"]

    def python(self, script, *arguments, **variables):
        variables = {"CCLD_RING_DIR": "/dev/shm/ccld", "CCLD_RUN": "test"} | variables
        return self.lab.probed([*self._inside, sys.executable, script, *arguments], **variables)

    def jobs(self, ending, size, folders=("ccld",), **variables):
        directories = [f"/dev/shm/{folder}" for folder in folders]
        return self.python(self.lab.script(JOBS), ending, size, *directories, **variables)

    def used(self):
        return shutil.disk_usage(self.path).used

    def age_rings(self):
        for path in self.path.glob("*/*.ring"):
            os.utime(path, (0, path.stat().st_mtime - 60))

    def rings(self):
        return {path.name for path in self.path.glob("*/*.ring")}


@pytest.fixture
def memory(lab):
    if subprocess.run(["unshare", "--mount", "mount", "-t", "tmpfs", "x", "/dev/shm"], capture_output=True).returncode:
        pytest.skip("this user may not mount a tmpfs")
    return lambda size: Memory(lab, size)


@pytest.mark.parametrize("ending", ["exit", "os._exit", "kill"])
@pytest.mark.parametrize("folders", [["ccld"] * 6, ["ccld", *(f"ccld-run-{n}" for n in range(4)), "ccld"]])
def test_every_job_of_a_sweep_is_watched_within_an_eighth_of_64_mb(memory, ending, folders):
    shm = memory("64m")
    sweep = shm.jobs(ending, 8, folders).finish()
    assert sweep.out == "watched 8\n" * 6 and not sweep.said
    assert shm.used() <= 8 * MIB


def test_dead_rings_take_little_of_a_large_file_system(memory):
    shm = memory("8g")
    assert shm.jobs("kill", 2, ["ccld"] * 45).finish().out == "watched 2\n" * 45
    assert 100 * MIB < shm.used() < 135 * MIB


def test_clean_exits_make_room_first_then_crashes_then_new_rings_and_live_rings_never(memory):
    shm = memory("64m")
    shm.jobs("live", 2).until("watched 2")
    live = shm.rings()
    shm.jobs("kill", 2).finish()
    live_and_crashed = shm.rings()
    for _ in range(3):
        shm.age_rings()
        shm.jobs("exit", 3).finish()
    assert len(live_and_crashed) == 4 and live_and_crashed < shm.rings()
    for path in shm.path.glob("*/*.ring"):
        if path.name not in live_and_crashed:
            os.utime(path, (0, time.time() + 600))  # so that no agent can have read it, however slow this test is
    unread = shm.rings() - live_and_crashed
    shm.jobs("exit", 2).finish()
    assert unread < shm.rings() and shm.rings() & live_and_crashed == live
    shm.jobs("live", 8).until("watched 8")
    assert shm.rings() & live_and_crashed == live

    crowded = shm.jobs("exit", 2).finish()
    assert crowded.out == "watched 0\n" and "used up their share" in crowded.said[0]
    assert len(shm.rings()) == 10 and shm.used() <= 8 * MIB


def test_another_users_dead_rings_leave_a_job_its_share(memory):
    shm = memory("64m")
    for user in (MALLORY, ALICE):
        assert shm.jobs("kill", 8, ["ccld"] * 3, AS_USER=user).finish().out == "watched 8\n" * 3
    assert shm.jobs("exit", 8).finish().out != "watched 8\n" and shm.used() <= 16 * MIB


def test_an_agent_keeps_the_rank_of_a_removed_ring_but_not_its_memory(memory):
    shm = memory("64m")
    with contextlib.closing(Rings(shm.path / "ccld")) as rings:
        for _ in range(3):
            shm.jobs("kill", 8).finish()
            ranks = rings.read(time.monotonic())
        assert [int(rank.header["operations"]) for rank in ranks] == [1] * 24
        assert shm.used() <= 8 * MIB


def test_a_short_log_laps_and_counts_what_it_has_overwritten(lab, memory):
    shm = memory("64m")
    shm.python(lab.script(WRITER, "all_reduce(5000)")).finish()
    with contextlib.closing(Rings(shm.path / "ccld")) as rings:
        (rank,) = rings.read(time.monotonic())
    assert (rank.header["version"], rank.ring.first_record, rank.ring.dropped) == (2, 10_000 - 2048, 0)
    assert [call.call for call in rank.last_calls(1, 5000)][-2:] == [4999, 5000]


def test_dead_rings_go_too_when_nccl_needs_the_room(lab, memory):
    shm = memory("36m")  # for one of NCCL's pools
    shm.jobs("kill", 6).finish()
    job = shm.python(lab.script("from support.scripts.fed_rank import *"), RANK=0, WORLD_SIZE=2).finish()
    assert "ccld has freed its part" in job.said[0] and shm.used() == 0


def test_only_rings_are_removed_and_only_in_ring_directories(memory):
    shm = memory("64m")
    shm.jobs("kill", 2, ["saved"]).finish()
    saved = shm.rings()
    (shm.path / "ccld").mkdir()
    (shm.path / "ccld/notes.ring").write_text("notes" * 9000)
    os.symlink("saved", shm.path / "ccld-run-link")
    shm.jobs("kill", 8, ["ccld"] * 3).finish()
    assert saved | {"notes.ring"} < shm.rings() and shm.used() < 10 * MIB
