"""The C writer against the agent's reader."""

import os
import random
import re
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from ccld.environment import PROBE
from ccld_probe.agent.ranks.rings import DEAD_RING_KEPT_S, Rings
from ccld_probe.agent.ring import layout
from ccld_probe.agent.ring.reader import Ring
from ccld_probe.agent.uplink.encoder import Encoder
from ccld_proto.v1 import telemetry_pb2 as wire
from support.analyzers import AnalyzerWithoutDatabase
from support.batches import rows
from support.lab import wait_for
from support.native import build
from support.ring_files import WRITER, write


@pytest.fixture(scope="module")
def writers(tmp_path_factory):
    return build("ring_writers.c", tmp_path_factory.mktemp("writers"))


@pytest.mark.parametrize("killed", [False, True])
def test_racing_writers_give_whole_records_and_every_other_one_is_counted(lab, writers, killed):
    turns = 10**9 if killed else 100_000
    environment = {"CCLD_RING_DIR": str(lab.rings), "CCLD_RUN": "test"}
    with subprocess.Popen([writers, str(turns)], env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        ring, parts, slots = Ring(next(lab.rings.iterdir())), [], []
        job.stdin.close()
        while job.poll() is None:
            parts.append(ring.new_records(ring.header()))
            slots.append(ring.unfinished())
            if killed and ring.next_record > 500_000 and any(map(len, slots)):
                job.kill()
    parts.append(ring.new_records(ring.header(), last_time=True))
    records = np.concatenate(parts)
    assert len(records) >= layout.RECORD_COUNT - 8
    assert len(records) + ring.dropped == ring.header()["records"]
    assert killed or ring.header()["records"] == 2 * 4 * turns
    assert (records["bytes"] % 4 == records["peer"]).all()
    finished = records[records["kind"] == layout.RECORD_FINISH]
    assert (finished["end_ns"] == 2 * finished["bytes"]).all()
    assert len(np.unique(finished["sequence"])) == len(finished)
    unfinished = np.concatenate(slots)
    assert (unfinished["bytes"] % 4 == unfinished["peer"]).all()


def test_a_record_is_dropped_whichever_word_its_writer_was_killed_at(lab):
    """The file is put together from two real ones: before a record was written, and after."""
    job = write(
        lab, "all_reduce(9000)\nprint('in', flush=True)\nwhile not os.path.exists('go'): time.sleep(0.01)\nall_reduce()"
    )
    job.until("in")
    (path,) = lab.rings.iterdir()
    before = path.read_bytes()
    (lab.folder / "go").touch()
    job.finish()
    after, size = path.read_bytes(), layout.RECORD.itemsize
    last = layout.RECORDS_AT + 18_001 % layout.RECORD_COUNT * size
    for written in range(0, size + 1, 8):
        torn = after[: last + written] + before[last + written : last + size] + after[last + size :]
        path.write_bytes(torn)
        ring = Ring(path)
        records = ring.new_records(ring.header(), last_time=True)
        ring.close()
        assert (ring.dropped, records["kind"][-1]) == (
            (0, layout.RECORD_FINISH) if torn == after else (1, layout.RECORD_CALL)
        )
    assert torn == after != before


def test_overwritten_records_reach_the_report_once_however_many_agents_read(lab):
    write(lab, "all_reduce(10_000)").finish()
    analyzer = AnalyzerWithoutDatabase()
    for _ in range(2):
        for batch in Encoder("node").batches(Rings(lab.rings).read(time.monotonic()), {}):
            assert 12 <= len(rows(batch, "timings")) <= 24
            analyzer.take(batch)
    analyzer.review()
    ((job, _),) = analyzer.summaries()
    assert (job.operations, job.dropped_records) == (10_000, 20_000 - layout.RECORD_COUNT)


def test_the_file_has_the_size_and_fields_that_the_reader_expects(lab):
    job = write(lab, "all_reduce(3); ring.step(); ring.exception(b'Oops', 0)", SECRET="hunter2", CCLD_JOB="j").finish()
    (path,) = lab.rings.iterdir()
    assert path.stat().st_size == layout.SIZE < 4 << 20
    assert path.stat().st_blocks * 512 >= layout.SIZE
    assert b"hunter2" not in path.read_bytes()
    rank = lab.read_rings()[0]
    assert (rank.pid, rank.identity.job, rank.header["steps"], rank.header["exception"]) == (job.pid, "j", 1, b"Oops")
    assert rank.communicators[["id", "calls", "completed", "bytes", "name"]].tolist() == [(7, 3, 3, 192, b"world")]


def test_liveness_follows_the_process(lab):
    job = write(lab, "ring.begin(world, 1, 8, 0, -1, 64); print('in', flush=True); time.sleep(600)")
    job.until("in")
    rings = Rings(lab.rings)
    for number, liveness in (
        (signal.SIGSTOP, wire.LIVENESS_STOPPED),
        (signal.SIGCONT, wire.LIVENESS_ALIVE),
        (signal.SIGKILL, wire.LIVENESS_DEAD),
    ):
        job.send_signal(number)
        wait_for(lambda: rings.read(time.monotonic())[0].liveness == liveness)  # noqa: B023
    (rank,) = rings.read(time.monotonic())
    assert rank.pid == job.pid
    assert [(operation.sequence, operation.started) for operation in rank.pending()] == [(1, True)]
    assert rings.read(time.monotonic() + DEAD_RING_KEPT_S + 1) == list(lab.rings.iterdir()) == []


def test_a_forked_child_writes_nothing_and_leaves_the_parent_alive(lab):
    job = write(
        lab,
        """
        all_reduce()
        if not os.fork():
            all_reduce(5)
            sys.exit(ring.open_ring(0, 1, b"child"))
        print("child", os.wait()[1], flush=True)
        time.sleep(600)
        """,
    )
    job.until("child 0")
    (rank,) = lab.read_rings().values()
    assert (rank.header["operations"], rank.header["ending"], rank.liveness) == (1, 0, wire.LIVENESS_ALIVE)


def test_full_tables_lose_detail_and_say_so(lab):
    write(
        lab,
        """
        for number in range(2000):
            group = ring.group_open(100 + number, 0, 2, b"short-lived")
            ring.end(ring.begin(group, 10, 8, 0, 1, 64), 0)
            ring.group_close(group)
        assert [bool(ring.begin(world, 1, 8, 0, -1, 64)) for _ in range(2100)].count(True) == 2048
        assert [bool(ring.group_open(number, 0, 1, b"")) for number in range(600)].count(True) == 511
        """,
    ).finish()
    rank = lab.read_rings()[0]
    assert rank.header["communicators_lost"] == 89
    (world,) = rank.communicators[rank.communicators["name"] == b"world"]
    assert (world["started"], world["untimed"]) == (2100, 52)


def test_a_limit_on_file_size_does_not_kill_the_job(lab):
    limited = ["sh", "-c", 'ulimit -f 100; exec "$@"', "sh", sys.executable, lab.script(WRITER, "all_reduce()")]
    job = lab.probed(limited, EXPECT="no ring").finish()
    assert len(job.said) == 1 and "File too large" in job.said[0]


def test_files_that_are_not_rings_are_passed_over_with_a_reason(lab, caplog):
    write(lab, "all_reduce()").finish()
    (good,) = lab.rings.iterdir()
    data = good.read_bytes()
    (lab.rings / "newer.ring").write_bytes(data[:8] + b"\x63" + data[9:])
    (lab.rings / "cut.ring").write_bytes(data[:9000])
    (lab.rings / "text.ring").write_text("hello" * 10_000)
    (lab.rings / "unpublished.ring").touch()
    (lab.rings / "link.ring").symlink_to(good)
    (lab.rings / "folder.ring").mkdir()
    os.mkfifo(lab.rings / "pipe.ring")
    rings = Rings(lab.rings)
    assert len(rings.read(1)) == len(rings.read(2)) == 1
    assert len(caplog.messages) == 6
    assert any("version 99" in message and "upgrade" in message for message in caplog.messages)


def test_a_ring_that_is_cut_under_the_agent_is_withdrawn(lab):
    write(lab, "all_reduce(); print('in', flush=True); time.sleep(600)").until("in")
    rings, encoder = Rings(lab.rings), Encoder("node")
    list(encoder.batches(rings.read(1), {}))
    os.truncate(next(lab.rings.iterdir()), 100)
    (batch,) = encoder.batches(rings.read(2), {})
    assert [update.withdrawn for update in batch.ranks] == [True]


def test_damaged_rings_never_raise_in_the_agent_or_the_analyzer(lab, caplog):
    write(lab, "all_reduce(40); ring.begin(world, 10, 8, 0, 0, 64); ring.begin(world, 1, 8, 0, -1, 64)").finish()
    (path,) = lab.rings.iterdir()
    original, chance, taken = path.read_bytes(), random.Random(2), 0
    used = [word for word in range(0, layout.RECORDS_AT + 800, 4) if word < 512 or any(original[word : word + 4])]
    for _ in range(300):
        damaged = bytearray(original)
        for word in chance.sample(used, 6):
            damaged[word : word + 4] = chance.choice([b"\xff" * 4, b"\0" * 4, chance.randbytes(4)])
        path.write_bytes(damaged)
        rings, analyzer = Rings(lab.rings), AnalyzerWithoutDatabase()
        for batch in Encoder("node").batches(rings.read(time.monotonic()), {}):
            analyzer.take(batch)
        analyzer.review()
        taken += len(analyzer.summaries())
        rings.close()
    assert taken > 200
    assert not [record for record in caplog.records if record.exc_info]


def test_a_ring_says_which_process_wrote_it(lab):
    writer = write(lab, "print(open('/proc/self/stat').read().rpartition(')')[2].split()[19])").finish()
    header = lab.read_rings()[0].header
    namespaces = [os.stat(f"/proc/self/ns/{kind}").st_ino for kind in ("pid", "net")]
    described = [header[field] for field in ("pid", "start_ticks", "pid_namespace", "net_namespace")]
    assert described == [writer.pid, int(writer.out), *namespaces]


def test_the_library_asks_no_more_of_a_container_than_glibc_2_17():
    assert max(map(int, re.findall(rb"GLIBC_2\.(\d+)", (PROBE / "libccld.so").read_bytes()))) <= 17


def test_time_in_which_the_agent_was_suspended_is_no_wait(lab):
    write(lab, "print('in', flush=True); time.sleep(600)").until("in")
    rings = Rings(lab.rings)
    quiet_s = [rank.read_at - rank.moved_at for now in (0, 1, 1001, 1002) for rank in rings.read(now)]
    assert quiet_s == [0, 1, 3, 4]
