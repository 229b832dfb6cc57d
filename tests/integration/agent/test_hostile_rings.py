"""The agent in a directory that every user can write, and what it removes from there."""

import contextlib
import os
import shutil
import subprocess
import time

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from ccld_analyzer.ingest.attempts import Attempts
from ccld_probe.agent import proc
from ccld_probe.agent.inspection import latecomers, stacks
from ccld_probe.agent.inspection.responder import Responder
from ccld_probe.agent.ranks import rings as _rings
from ccld_probe.agent.ranks.identity import meetings
from ccld_probe.agent.ranks.rings import DEAD_RING_KEPT_S, Rings
from ccld_probe.agent.ring import directory, layout, location
from ccld_probe.agent.uplink.encoder import Encoder
from ccld_proto.runs import run_digest
from ccld_proto.v1 import telemetry_pb2 as wire
from support.analyzers import AnalyzerWithoutDatabase
from support.batches import apply_batch
from support.ring_files import ALICE, MALLORY, change, copy_ring, lock

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make files and processes of other users")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "shared").mkdir()
    return tmp_path / "shared"


@pytest.fixture
def rings(folder):
    with contextlib.closing(Rings(folder)) as rings:
        yield rings


def names(folder):
    return sorted(path.stem for path in folder.iterdir())


def values(dtype):
    if dtype.kind == "S":
        words = [
            "RANK=",
            "WORLD_SIZE=",
            "CCLD_JOB=",
            "CCLD_HANG_AFTER=",
            "LOCAL_WORLD_SIZE=",
            "MASTER_ADDR=",
            "\0",
            ":",
        ]
        words += ["0", "1", "1048577", "9999999", "1e999", "nan", "[", "x" * 3000]
        texts = st.lists(st.sampled_from(words)).map(lambda parts: "".join(parts).encode())
        return texts | st.binary()
    limits = np.iinfo(dtype)
    edges = [edge for edge in (0, 1, 2, 3, 513, 16385, 2**20, 2**20 + 1, 2**62, 2**63) if edge <= limits.max]
    return st.sampled_from([*edges, limits.max, limits.min]) | st.integers(limits.min, limits.max)


def changes(dtype, at, rows):
    fields = [name for name in dtype.names if dtype[name].kind != "V" and name not in ("magic", "version", "check")]
    field = st.sampled_from(fields).flatmap(lambda name: st.tuples(st.just(name), values(dtype[name])))
    places = st.sampled_from(rows).map(lambda row: at + row * dtype.itemsize)
    return st.tuples(st.just(dtype), places, st.lists(field, min_size=1, max_size=4).map(dict))


CHANGES = st.one_of(
    changes(layout.HEADER, 0, [0]),
    changes(layout.COMMUNICATOR, layout.COMMUNICATORS_AT, range(1, 4)),
    changes(layout.OPERATION, layout.OPERATIONS_AT, range(16)),
    changes(layout.PEER, layout.PEERS_AT, range(3)),
    changes(layout.LINK, layout.LINKS_AT, range(6)),
    changes(layout.RECORD, layout.RECORDS_AT, range(26)),
)
PLACES = st.integers(0, layout.SIZE) | st.integers(0, 9000)
SIZES = st.one_of(st.none(), st.none(), PLACES, st.just(1 << 40))
ROUNDS = st.lists(st.tuples(st.lists(CHANGES, min_size=2, max_size=8), SIZES), min_size=2, max_size=3)
# Shrinking a failure would take minutes.
QUICK = settings(derandomize=True, deadline=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck))


def test_no_forged_or_resized_ring_raises_or_costs_another_job_its_batch(lab, folder, caplog):
    good, forged = copy_ring(folder / "good.ring", variables={"CCLD_JOB": "good"}), copy_ring(folder / "forged.ring")
    lock(lab, good, forged)
    forged_names, judged = [forged.name, "dead.ring"], []

    @settings(QUICK, max_examples=80)
    @given(ROUNDS, st.sampled_from(forged_names), st.binary(max_size=100), PLACES)
    def check(rounds, name, garbage, garbage_at):
        for number, one in enumerate(forged_names):
            copy_ring(folder / one, pid=number)
        with open(folder / name, "r+b") as file:
            os.pwrite(file.fileno(), garbage, garbage_at)
        attempts, analyzer, encoder, began = Attempts(), AnalyzerWithoutDatabase(), Encoder("node"), time.monotonic()
        with contextlib.closing(Rings(folder)) as rings:
            for second, (edits, size) in enumerate(rounds):
                for dtype, at, fields in edits:
                    change(folder / name, dtype, at, **fields)
                # A ring that is truncated before its first read tests little, and Hypothesis may draw many in a row.
                if size is not None and (second or len(judged) % 4 == 0):
                    os.truncate(folder / name, size)
                for batch in encoder.batches(rings.read(began + second), {}):
                    apply_batch(attempts, batch, began + second)
                    analyzer.take(batch)
        analyzer.review()
        (job,) = (attempt.job for attempt in attempts if attempt.job.key == "good")
        assert (job.ranks[0].operations, job.ranks[0].is_quiet, len(job.communicators)) == (14, True, 3)
        assert not [record for record in caplog.records if record.exc_info]
        judged.append(len(list(attempts)))

    try:
        check()
    finally:
        shutil.rmtree(folder)  # a sparse terabyte would choke whatever copies the temporary folder
    assert sum(count > 2 for count in judged) > len(judged) / 2  # most forgeries were believed, not passed over


def test_a_ring_with_two_names_is_read_once_and_links_are_removed_without_what_they_lead_to(tmp_path, folder, rings):
    outside = copy_ring(tmp_path / "outside")
    for name in ("first", "second"):
        os.link(outside, folder / f"{name}.ring")
    (folder / "symbolic.ring").symlink_to(copy_ring(tmp_path / "other", pid=1))
    assert [len(rings.read(now)) for now in (0, 1)] == [1, 1]
    for lap in range(1, 5):
        rings.read(lap * (DEAD_RING_KEPT_S + 2))
    assert names(folder) == [] and outside.stat().st_size == (tmp_path / "other").stat().st_size == layout.SIZE


def test_a_file_that_took_a_dead_rings_name_is_not_removed_for_it(lab, tmp_path, folder, rings):
    copy_ring(folder / "a.ring")
    rings.read(0)
    writer = lock(lab, copy_ring(tmp_path / "new", pid=1).replace(folder / "a.ring"))
    assert [rank.pid for rank in rings.read(DEAD_RING_KEPT_S + 1)] == [writer.pid] and names(folder) == ["a"]


def test_a_ring_that_others_can_write_is_not_believed(folder, rings, caplog):
    copy_ring(folder / "a.ring").chmod(0o666)
    assert not rings.read(0) and "other than its owner" in caplog.text


def test_a_false_pid_or_a_readers_lock_makes_no_target(lab, folder, rings):
    reader = lock(lab, copy_ring(folder / "dead.ring"), kind="read")
    namespace = os.stat("/proc/self/ns/pid").st_ino
    change(folder / "dead.ring", layout.HEADER, 0, pid=reader.pid, pid_namespace=namespace)
    writer = lock(lab, copy_ring(folder / "live.ring", pid=reader.pid, pid_namespace=namespace, opened_ns=1))
    rings.read(0)
    dead, live = ranks = rings.read(1)
    assert dead.dead and (live.pid, live.writer.pid) == (writer.pid, writer.pid)
    assert [one.process for one in examinations(folder, ranks)] == [live.process]


def examinations(folder, ranks):
    batches = [wire.Batch()]
    with contextlib.closing(Responder(folder)) as answers:
        answers.add(batches, wire.Request(examine=[rank.process for rank in ranks]), ranks)
    return batches[0].examinations


@as_root
@pytest.mark.parametrize(("real", "effective"), [(ALICE, ALICE), (MALLORY, 0), (0, MALLORY)])
def test_a_process_that_is_not_wholly_the_ring_owners_is_left_alone(lab, folder, rings, real, effective):
    lock(lab, copy_ring(folder / "a.ring", MALLORY), user=real, effective=effective)
    rings.read(0)
    (rank,) = rings.read(1)
    assert (rank.liveness, rank.pid, rank.run_queue_ns) == (wire.LIVENESS_ALIVE, 0, None)
    assert "does not run as the user who owns its ring" in examinations(folder, [rank])[0].obstacle


def test_no_stack_is_kept_of_a_process_that_has_taken_over_a_pid(monkeypatch):
    this, commands = proc.describe(os.getpid()), []
    earlier = this._replace(start_ticks=this.start_ticks - 1)
    done = subprocess.CompletedProcess([], 0, stderr=b"")
    monkeypatch.setattr(subprocess, "run", lambda command, **_: commands.append(command) or done)
    with pytest.raises(stacks.NoStack, match="has ended"):
        stacks.sample(this.pid, earlier)
    assert not commands
    monkeypatch.setattr(proc, "describe", lambda pid: this if commands else earlier)
    with pytest.raises(stacks.NoStack, match="has ended"):
        stacks.sample(this.pid, earlier)
    assert commands


@as_root
def test_only_a_process_of_the_jobs_user_is_its_latecomer(lab, folder):
    launcher = {"WORLD_SIZE": "4", "MASTER_ADDR": "head", "CCLD_JOB": str(folder)}
    probe = {"NCCL_PROFILER_PLUGIN": "ccld", "CCLD_RING_DIR": folder}
    users = [(0, 0), (MALLORY, MALLORY), (MALLORY, 0)]
    late = [
        lock(lab, user=real, effective=effective, RANK=rank, **launcher, **probe)
        for rank, (real, effective) in enumerate(users)
    ]
    ((meeting, _, _),) = meetings(launcher | {"RANK": "3"}, 0, 0)
    found = latecomers.Latecomers(folder)._search(frozenset((meeting, rank) for rank in range(3)))
    assert {one.place[1]: one.process.pid for one in found} == {0: late[0].pid}


@as_root
def test_another_users_copy_joins_neither_the_job_nor_its_run(folder, rings):
    variables = {"CCLD_JOB": "job", "CCLD_RUN": "token", "RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "head"}
    copy_ring(folder / "real.ring", 0, variables)
    rings.read(0)
    copy_ring(folder / "copy.ring", MALLORY, variables)
    real, copy = (rank.identity for rank in rings.read(1))
    assert (real.run, copy.run) == (run_digest("token"), "")
    assert real.launch != copy.launch and real.meeting != copy.meeting
    with contextlib.closing(Rings(folder, "token")) as own:
        assert [rank.ring.owner for rank in own.read(0)] == [0]


@as_root
def test_one_users_files_neither_crowd_out_nor_delay_anothers(lab, folder, rings, monkeypatch, caplog):
    for name, value in (
        ("MAX_RINGS", 6),
        ("_OPENED_PER_LISTING", 8),
        ("_MAX_SKIPPED_FILES", 20),
        ("_CPU_PER_READ_S", 0),
    ):
        monkeypatch.setattr(_rings, name, value)
    monkeypatch.setattr(directory, "NAMES_PER_LISTING", 100)
    copy_ring(folder / "died.ring", ALICE)
    rings.read(0)
    lock(lab, *(copy_ring(folder / f"{pid}.ring", MALLORY, pid=pid) for pid in range(8)), user=MALLORY)
    assert [len(rings.read(now)) for now in range(1, 7)] == [6] * 6
    assert all(rank.identity for rank in rings.read(7))  # each in its turn
    for number in range(250):
        (folder / f"junk-{number}.ring").write_text("junk" * 2)
        os.chown(folder / f"junk-{number}.ring", MALLORY, MALLORY)
    writer = lock(lab, copy_ring(folder / "zz.ring", ALICE, pid=1), user=ALICE)
    for now in range(8, 40):
        ranks = rings.read(now)
    assert sorted((rank.dead, rank.pid == writer.pid) for rank in ranks if rank.ring.owner == ALICE) == [
        (False, True),
        (True, False),
    ]
    assert sum(not rank.skipped for rank in ranks) == 2 and len(rings._skipped) <= 21 and len(caplog.messages) == 50


@as_root
def test_one_users_rings_hold_only_so_many_rows(folder, rings, monkeypatch):
    monkeypatch.setattr(_rings, "_MAX_PEERS", 60)
    for pid, owner in enumerate([MALLORY] * 4 + [ALICE]):
        copy_ring(folder / f"{pid}.ring", owner, pid=pid)
    assert [rank.ring.owner for rank in rings.read(0)] == [MALLORY, MALLORY, ALICE]


@as_root
def test_another_users_link_in_the_directorys_place_leads_nowhere(tmp_path, folder, rings, caplog):
    (tmp_path / "elsewhere").mkdir()
    for place in (folder, tmp_path / "elsewhere"):
        copy_ring(place / "a.ring")
    assert len(rings.read(0)) == 1
    folder.rename(tmp_path / "moved")
    folder.symlink_to("elsewhere")
    with contextlib.closing(Rings(folder)) as by_roots_link:
        assert len(by_roots_link.read(0)) == 1
    os.lchown(folder, MALLORY, MALLORY)
    assert not any(rings.read(lap * (DEAD_RING_KEPT_S + 1)) for lap in range(1, 4))
    assert names(tmp_path / "elsewhere") == ["a"] and len(caplog.messages) == 1
    with pytest.raises(OSError, match="another user's symbolic link"):
        location.take_directory(folder)


@as_root
def test_a_user_can_neither_keep_roots_agent_out_nor_own_its_directory(lab, folder, monkeypatch):
    monkeypatch.setattr(location, "_LOCK_TIMEOUT_S", 0.05)
    monkeypatch.setattr(location, "DEFAULT_DIRECTORY", folder)
    os.chown(folder, MALLORY, MALLORY)
    squatter = lock(lab, folder, user=MALLORY, kind="directory")
    os.close(location.take_directory(folder))
    assert (folder.stat().st_uid, folder.stat().st_mode & 0o7777) == (0, 0o1777)
    squatter.kill()
    squatter.wait()
    lock(lab, folder, kind="directory")
    with pytest.raises(location.DirectoryTaken):
        location.take_directory(folder)


@pytest.mark.parametrize("run", [None, "another"])
def test_every_file_that_nobody_holds_is_removed_after_ten_minutes(lab, folder, run):
    for held in ("", "held-"):
        copy_ring(folder / f"{held}whole.ring", pid=len(held))
        copy_ring(folder / f"{held}newer.ring", version=3)
        os.truncate(copy_ring(folder / f"{held}cut.ring"), 9000)
        (folder / f"{held}unfinished.ring").touch()
    os.mkfifo(folder / "pipe.ring")
    (folder / "folder.ring").mkdir()
    (folder / "off").touch()
    writer, everything = lock(lab, *folder.glob("held-*")), names(folder)

    with contextlib.closing(Rings(folder, run)) as rings:

        def after(*times):
            for now in times:
                rings.read(now)
            return names(folder)

        assert after(0, 1, 590) == everything
        kept = after(611)
        assert kept == ["folder", *(name for name in everything if name.startswith("held-")), "off"]
        writer.kill()
        writer.wait()
        assert after(622, 1200) == kept
        assert after(1223) == ["folder", "off"]


@as_root
def test_an_unprivileged_agent_reads_a_ring_once_it_may_and_leaves_what_it_cannot_remove(folder, monkeypatch, caplog):
    folder.chmod(0o1777)
    monkeypatch.chdir(folder)
    copy_ring(folder / "own.ring", ALICE)
    copy_ring(folder / "private.ring", MALLORY).chmod(0o600)

    with contextlib.closing(Rings(folder.relative_to(folder))) as rings:

        def owners(now):
            os.seteuid(ALICE)
            try:
                return [rank.ring.owner for rank in rings.read(now)]
            finally:
                os.seteuid(0)

        assert owners(0) == owners(1) == [ALICE]
        (folder / "private.ring").chmod(0o644)
        assert owners(2) == [ALICE, MALLORY]
        assert [owners(now) for now in (700, 1400, 2100)] == [[], [], []]
    assert names(folder) == ["private"] and len(caplog.messages) == 1
    assert "only its owner and root can read a ring. Run `ccld agent` as root" in caplog.text
