"""No single user can have a standing analyzer advise draining a host, whatever that user writes in rings."""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from ccld_analyzer.diagnosis.finding import Finding
from ccld_analyzer.monitor.witnesses import Witnesses, apply_drain_rule
from ccld_analyzer.schema.report import NamedRank
from ccld_analyzer.schema.verdicts import Remedy, Severity, Verdict
from ccld_probe.agent import proc
from ccld_probe.agent.ranks import origin as _origin
from ccld_probe.agent.ranks.rings import Rings
from ccld_probe.agent.ring import layout
from support.lab import verdict, wait_for
from support.scenes import Scene, a_diagnosis

FORGER, SUBORDINATE, OTHER = 24242, 524242, 24243
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can start other users' processes")

# Three ranks in an all-reduce. With MAPPED they are in user and pid namespaces, which the test gives that uid.
FALSE_RANKS = """
import ctypes, os, sys, time
from ccld_probe.hook import _library as ring
NEW_USERS, NEW_PIDS = 0x10000000, 0x20000000
os.setuid(int(os.environ["AS_USER"]))
if "MAPPED" in os.environ:
    assert not ctypes.CDLL(None).unshare(NEW_USERS | NEW_PIDS)
    print("unshared", flush=True)
    while not open("/proc/self/gid_map").read():
        time.sleep(0.01)
    os.setgid(0)
    os.setuid(0)
for rank in range(3):
    if not os.fork():
        assert ring.open_ring(rank, 3, b"head:1")
        ring.begin(ring.group_open(7, rank, 3, b"world"), 1, 8, 0, -1, 4096)
        print("in", flush=True)
        time.sleep(600)
os.wait()
"""
CONTAINER = ["unshare", "--pid", "--mount", "--fork", "--kill-child"]


@pytest.fixture
def shared():
    """A folder that every user can reach."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def false_job(lab, rings, name, user, *, mapped=None, inside=()):
    rings.mkdir(exist_ok=True)
    rings.chmod(0o1777)
    variables = {"CCLD_RING_DIR": rings, "CCLD_JOB": name, "AS_USER": user} | ({"MAPPED": 1} if mapped else {})
    job = lab.probed([*inside, sys.executable, lab.script(FALSE_RANKS)], **variables)
    if mapped:
        job.until("unshared")
        for kind in ("uid", "gid"):  # as newuidmap does for a user's subordinate uids
            Path(f"/proc/{job.pid}/{kind}_map").write_text(f"0 {mapped} 1")
    wait_for(lambda: job.out.count("in") == 3, lambda: job.err)
    return job


def forge_dead_link(rings):
    """Writes link counters by which nothing that is sent to rank 1 arrives."""
    for path in rings.glob("*.ring"):
        content = path.read_bytes()
        rank = np.frombuffer(content, layout.HEADER, 1)["rank"][0]
        links = np.zeros(2 if rank == 1 else 1, layout.LINK)
        links["communicator"] = np.frombuffer(content, layout.COMMUNICATOR, 2, layout.COMMUNICATORS_AT)["number"].max()
        links["route"], links["posted"] = [1 << 31, 1 << 31 | 2] if rank == 1 else 1, 9
        links["moved"] = 3 if rank == 1 else 8
        with path.open("r+b") as file:
            file.seek(layout.LINKS_AT)
            file.write(links.tobytes())


def to_drain(analyzer):
    return {host["host"] for host in analyzer.get("/v1/hosts?remedy=drain_host")["hosts"]}


@as_root
@pytest.mark.system
def test_rings_alone_drain_a_host_only_if_they_are_its_roots_or_two_users(lab, shared):
    analyzer = lab.analyzer()
    jobs = [
        false_job(lab, shared / "a", "forged", FORGER),
        false_job(lab, shared / "a", "in-namespaces", FORGER, mapped=SUBORDINATE),
        false_job(lab, shared / "b", "roots", 0),
        *(false_job(lab, shared / "c", f"container-{number}", 0, inside=CONTAINER) for number in range(2)),
    ]
    for host in "abc":
        forge_dead_link(shared / host)
        lab.agent(analyzer, shared / host, f"node-{host}")

    def convictions(count):
        wait_for(lambda: len(analyzer.diagnoses("cause=link")) == count, lab.logs)
        return {one["job"]: one for one in analyzer.diagnoses("cause=link")}

    for name, one in convictions(len(jobs)).items():
        assert verdict(one) == ("hardware_fault/link", [1], [])
        assert one["remedy"] == ("drain_host" if name == "roots" else "investigate")
        assert ("drain" in one["action"].lower()) == (name == "roots")
        assert any("own rings" in line for line in one["evidence"]) == (name != "roots")
    assert to_drain(analyzer) == {"node-b"}
    advice = [line for line in analyzer.text("/metrics").splitlines() if 'remedy="drain_host"' in line]
    assert advice and not any(word in line for line in advice for word in ("forged", "namespaces", "container"))

    # Only the database remembers the first user when the second comes.
    for job in jobs:
        job.end()
    wait_for(lambda: not analyzer.diagnoses("state=open"), lab.logs)
    analyzer.process.terminate()
    analyzer.process.wait()
    analyzer.start()
    assert to_drain(analyzer) == {"node-b"}
    false_job(lab, shared / "a", "second-user", OTHER)
    forge_dead_link(shared / "a")
    assert convictions(len(jobs) + 1)["second-user"]["remedy"] == "drain_host"
    assert to_drain(analyzer) == {"node-a", "node-b"}


@as_root
def test_a_subordinate_uid_is_its_holders_and_a_pod_is_its_namespaces(lab, shared, monkeypatch):
    def origin(rings):
        rank = Rings(rings).read(0)[0]
        return _origin.find_origin(proc.describe(rank.pid))

    monkeypatch.setattr(_origin, "_SUBORDINATE_UIDS", lab.folder / "subuid")
    (lab.folder / "subuid").write_text(f"root:100000:65536\n{FORGER}:{SUBORDINATE - 5}:65536\n")
    false_job(lab, shared / "a", "setuid", SUBORDINATE)
    assert origin(shared / "a") == (f"user:{FORGER}", False)

    pod = "0f3a6c52-7b1e-4d89-a2c4-5e6f708192a3"
    cgroup = f"0::/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{pod.replace('-', '_')}.slice/x.scope"
    monkeypatch.setattr(_origin, "_cgroups", lambda pid: "0::/" if pid == "self" else cgroup)
    monkeypatch.setattr(_origin, "_POD_LOGS", lab.folder)
    false_job(lab, shared / "b", "pod", OTHER, inside=CONTAINER)
    assert origin(shared / "b") == ("", False)
    (lab.folder / f"vision_trainer-0_{pod}").mkdir()
    assert origin(shared / "b") == ("namespace:vision", False)
    assert origin(shared / "a") == (f"user:{FORGER}", False)  # a user can name a cgroup, but makes no pod by that


def remedy(tenants, witnesses, culprits=(0,), **fields):
    """Of a conviction in a job whose four ranks, on node0 and node1, have these tenants."""
    scene = Scene(4)
    for rank, tenant in zip(scene.ranks.values(), tenants, strict=True):
        rank.tenant, rank.host_root = tenant, tenant == "r"
    words = {"anchor": "", "since": 0, "summary": "", "evidence": (), "path": (), "action": ""}
    found = Finding(
        verdict=Verdict.DEAD_LINK,
        severity=Severity.CRITICAL,
        remedy=Remedy.DRAIN_HOST,
        culprits=culprits,
        **words | fields,
    )
    return apply_drain_rule(found, scene.job, witnesses).remedy


def test_every_convicted_host_needs_evidence_and_every_rank_must_be_the_tenants():
    witnesses = Witnesses()
    assert remedy("aaaa", witnesses, seen_by_agents={"node0"}) == "drain_host"
    assert remedy("aaaa", witnesses, (0, 2), seen_by_agents={"node0"}) == "investigate"
    assert (remedy("rrrr", witnesses), remedy("rrra", witnesses)) == ("drain_host", "investigate")

    other = a_diagnosis(culprits=[NamedRank(rank=0, host="node0")], witness="b")
    witnesses.note([other], 0)
    assert (remedy("aaaa", witnesses), remedy("aaaa", witnesses, (0, 2))) == ("drain_host", "investigate")
    assert {remedy(tenants, witnesses) for tenants in ("bbbb", "aaab", ["a", "a", "a", ""], [""] * 4)} == {
        "investigate"
    }
    witnesses.note([other.model_copy(update={"resolution": "recovered"})], 1)
    assert remedy("aaaa", witnesses) == "investigate"
