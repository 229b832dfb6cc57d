"""What other users of a node can learn from a ring, and who can still read it."""

import contextlib
import hashlib
import os
import re
import stat
import sys
import time

import pytest

from ccld_analyzer.service.watchers import Watchers
from ccld_probe.agent.ranks.rings import Rings
from ccld_probe.agent.ring.location import is_served
from ccld_probe.agent.uplink.encoder import Encoder
from ccld_proto.v1 import telemetry_pb2 as wire
from support.analyzers import AnalyzerWithoutDatabase
from support.paths import ROOT
from support.ring_files import ALICE, MALLORY, WRITER, copy_ring, lock

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can start processes of other users")
TOKEN = "0123456789abcdef" * 2


def write_ring(lab, token=TOKEN):
    job = lab.probed([sys.executable, lab.script(WRITER)], CCLD_RUN=token).finish()
    (path,) = lab.rings.glob(f"{job.pid}-*.ring")
    return path


def cat_as(lab, user, path):
    """Start in the ring's directory, since the folders above it are closed."""
    script = 'cd "$1" && exec setpriv --reuid "$2" --regid "$2" --clear-groups head -c 8 "$3"'
    reader = lab.start(["sh", "-c", script, "-", path.parent, user, path.name], LC_ALL="C")
    reader.wait()
    return reader.out + reader.err


@as_root
def test_another_user_cannot_read_a_ring(lab):
    path = write_ring(lab)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert "Permission denied" in cat_as(lab, MALLORY, path)


@as_root
def test_roots_ring_in_a_users_private_directory_is_open_to_that_user_alone(lab):
    def ring_in(name):
        lab.rings = lab.folder / name
        lab.rings.mkdir(0o700)
        os.chown(lab.rings, ALICE, ALICE)
        return write_ring(lab)

    assert "Permission denied" in cat_as(lab, ALICE, ring_in("ccld"))
    path = ring_in("ccld-run-abc")
    assert cat_as(lab, ALICE, path) == "CCLDRING" and "Permission denied" in cat_as(lab, MALLORY, path)


@as_root
def test_the_capabilities_of_the_systemd_unit_suffice_to_read_and_remove_a_users_ring(lab):
    unit = (ROOT / "deploy/systemd/ccld-agent.service").read_text()
    names = re.search(r"^CapabilityBoundingSet=(.*)", unit, re.MULTILINE)[1].lower().replace("cap_", "+").split()
    os.chown(write_ring(lab), ALICE, ALICE)
    script = lab.script("""
        import pathlib
        from ccld_probe.agent.ranks.rings import Rings
        rings = Rings(pathlib.Path("rings"))
        (rank,) = rings.read(0)
        rings.remove_clean({rank.process}, 60)
    """)
    lab.start(["setpriv", "--bounding-set", ",".join(["-all", *names]), sys.executable, script]).finish()
    assert not list(lab.rings.iterdir())


@as_root
def test_another_users_agent_does_not_count_as_serving_a_directory(lab):
    lab.rings.mkdir()
    lock(lab, lab.rings, user=MALLORY, kind="directory")
    assert not is_served(lab.rings)


@pytest.mark.parametrize("length", [32, 55, 56, 64, 300])  # SHA-256 pads differently on each side of 56
def test_a_ring_holds_only_the_digest_of_its_runs_token(lab, length):
    token = (TOKEN * 10)[:length].encode()
    data = write_ring(lab, token.decode()).read_bytes()
    assert token[:16] not in data
    assert b"\0CCLD_RUN=sha256:%s\0" % hashlib.sha256(token).hexdigest().encode() in data


def test_the_token_reads_the_report_and_what_a_ring_holds_does_not(lab):
    in_ring = re.search(rb"CCLD_RUN=([^\0]+)", write_ring(lab).read_bytes())[1].decode()
    copy_ring(lab.rings / "released.ring", variables={"CCLD_RUN": "released", "CCLD_JOB": "old"})
    analyzer = AnalyzerWithoutDatabase()
    for token in (TOKEN, "released"):
        with contextlib.closing(Rings(lab.rings, token)) as rings:
            (rank,) = rings.read(time.monotonic())
            if token == "released":
                rank.identity.run = token  # as a released agent sends it
            for batch in Encoder("node").batches([rank], {}):
                analyzer.take(batch)
    analyzer.review()
    watchers = Watchers(analyzer)
    reports = [watchers.open(wire.WatchRequest(run=run)).news.report for run in (TOKEN, "released", in_ring)]
    assert [report and report.job for report in reports] == ["test", "old", None]
