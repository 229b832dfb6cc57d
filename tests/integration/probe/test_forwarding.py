"""Another profiler plugin beside ccld's: which one is found, and that it gets what it gets alone."""

import re
import sys
from collections import Counter

import pytest

from nccl_versions import newest_interface
from support.native import logging_profiler

COLLECTIVE, P2P, PROXY_OPERATION, PROXY_STEP, KERNEL_CHANNEL, LAUNCH = (1 << bit for bit in (1, 2, 3, 4, 6, 11))
JOB = """
half = comm.split(0, -rank)
for count in (1, 2, 100_000, 4):
    comm.all_reduce([1.0] * count)
half.all_gather([1.0] * 8)
comm.send([1.0] * 8, 1) if rank == 0 else comm.recv(8, 0)
with half.capture() as graph:
    half.all_reduce([1.0] * 5)
graph.replay()
graph.replay()
half.destroy()
comm.destroy()
"""
# How often these come depends on timing: a step's start, when a receive cannot be posted, and a wait for the peer.
REPEATED = re.compile(r"start type 16 |state 20 ")


def logged(lab, rank=0):
    path = lab.folder / f"events-{rank}"
    lines = path.read_text().splitlines() if path.exists() else []
    path.unlink(missing_ok=True)
    return lines


def events_of_job(lab, rig, **variables):
    for process in lab.nccl_job(rig, 2, JOB, **variables):
        process.finish()
    counts = Counter((rank, line) for rank in (0, 1) for line in logged(lab, rank))
    return {event: 1 if REPEATED.match(event[1]) else count for event, count in counts.items()}


@pytest.mark.parametrize("version", [4, 5, 6, 7])
@pytest.mark.parametrize(
    ("first", "later", "declines"),
    [
        (COLLECTIVE | KERNEL_CHANNEL | LAUNCH, P2P | PROXY_STEP | KERNEL_CHANNEL | LAUNCH, 0),
        (PROXY_STEP, COLLECTIVE, PROXY_OPERATION),
    ],
    ids=["with kernels", "declines some"],
)
def test_it_gets_the_events_that_it_gets_alone(lab, rig, version, first, later, declines):
    if version > newest_interface():
        pytest.skip("this NCCL is older than that interface")
    theirs = logging_profiler(lab.folder / "theirs.so", version)
    requests = {"LOGGED_MASKS": f"{first},{later}", "LOGGED_DECLINES": declines, "NCCL_ALLGATHERV_ENABLE": 0}
    alone = events_of_job(lab, rig, NCCL_PROFILER_PLUGIN=theirs, **requests)
    assert not lab.rings.exists() and len(alone) > 30
    assert events_of_job(lab, rig, CCLD_NEXT_PROFILER=theirs, **requests) == alone
    for rank in lab.read_rings().values():
        assert rank.communicators["calls"][0] == 4 and rank.ring.links()["bytes"].sum() > 400_000
        # ccld takes no times from the kernel events that only the other one wants.
        assert bool(rank.communicators["timed"].any()) == (version > 4 and newest_interface() < 7)


@pytest.fixture
def feed(lab):
    def run(body="print(name)", before="", **variables):
        script = lab.script(before, "from support.scripts.fed_rank import *", body)
        defaults = {"HOME": lab.folder, "LD_LIBRARY_PATH": lab.folder, "CCLD_RUN": "test", "LOGGED_MASKS": "2,2"}
        return lab.probed([sys.executable, script], RANK=0, WORLD_SIZE=2, **(defaults | variables)).finish()

    return run


def test_the_profiler_is_the_one_that_nccl_would_have_loaded(lab, feed):
    def found(**options):
        job = feed(**options)
        assert (job.out, job.said) == ("ccld\n", [])
        return "".join(re.findall(r"init context 1 of (\S+):", "\n".join(logged(lab))))

    for name in ("net-cloud", "profiler-home", "profiler-file"):
        logging_profiler(lab.folder / f"libnccl-{name}.so", 5)
    loaded = "import ctypes; ctypes.CDLL('libnccl-net-cloud.so', ctypes.RTLD_GLOBAL)"
    assert found() == found(NCCL_NET_PLUGIN="cloud") == ""
    assert found(before=loaded, NCCL_NET_PLUGIN="absent,cloud") == "libnccl-net-cloud.so"
    assert found(before=loaded, CCLD_NEXT_PROFILER="STATIC_PLUGIN") == "libnccl-net-cloud.so"
    logging_profiler(lab.folder / "libnccl-profiler.so", 4)
    assert found(before=loaded, NCCL_NET_PLUGIN="cloud") == "libnccl-profiler.so"
    (lab.folder / ".nccl.conf").write_text("#NCCL_PROFILER_PLUGIN=a\nNCCL_PROFILER_PLUGIN=home\nNCCL_PROFILER_PLUGIN=b")
    assert found() == found(CCLD_NEXT_PROFILER="/elsewhere/libccld.so") == "libnccl-profiler-home.so"
    (lab.folder / "site.conf").write_text("NCCL_PROFILER_PLUGIN=libnccl-profiler-file.so\r\n")
    assert found(NCCL_CONF_FILE="site.conf") == found(CCLD_NEXT_PROFILER="file") == "libnccl-profiler-file.so"
    assert found(CCLD_NEXT_PROFILER="none") == ""


def test_a_profiler_that_cannot_be_loaded_is_warned_of(feed):
    job = feed(CCLD_NEXT_PROFILER="absent")
    assert job.out == "ccld\n" and ["cannot load the profiler absent" in line for line in job.said] == [True]


@pytest.mark.parametrize(
    ("version", "variables", "warns"),
    [(6, {"CCLD_DETAIL": "off"}, False), (3, {}, True), (3, {"FED_INTERFACE": 3}, False)],
    ids=["off", "an old profiler", "an old NCCL"],
)
def test_where_ccld_takes_no_events_nccl_is_given_the_other_profiler_itself(lab, feed, version, variables, warns):
    job = feed(CCLD_NEXT_PROFILER=logging_profiler(lab.folder / "theirs.so", version), **variables)
    assert job.out == "theirs.so\n" and ["only interface v3" in line for line in job.said] == [True] * warns


def test_it_is_served_with_the_off_file_with_no_ring_and_in_a_forked_child(lab, feed):
    theirs = logging_profiler(lab.folder / "theirs.so", 6)
    (lab.folder / "off").touch()
    alone = feed("submit()", NCCL_PROFILER_PLUGIN=theirs) and logged(lab)
    assert len(alone) == 3
    for body, variables in (
        ("submit()", {"CCLD_RING_DIR": lab.folder}),
        ("submit()", {"CCLD_RING_DIR": "/proc/rings"}),
        ("os.wait() if os.fork() else submit()", {}),
    ):
        feed(body, CCLD_NEXT_PROFILER=theirs, **variables)
        assert logged(lab) == alone, variables


def test_one_whose_init_fails_gets_nothing_more_and_ccld_goes_on(lab, feed):
    feed("submit(); finalize()", CCLD_NEXT_PROFILER=logging_profiler(lab.folder / "theirs.so", 6), LOGGED_FAILS=1)
    assert len(logged(lab)) == 1 and lab.read_rings()[0].communicators["calls"].tolist() == [1]


def test_it_gets_the_steps_that_this_process_carries_for_another(lab, feed):
    body = "context.value ^= 1 << 40; send_around(12345, 100, 0, pid=os.getpid() + 1)"
    feed(body, CCLD_NEXT_PROFILER=logging_profiler(lab.folder / "theirs.so", 6), LOGGED_MASKS=f"{PROXY_STEP},0")
    assert logged(lab)[-1] == "stop type 16 (0) of context 1 under [type 8 (0 1 1) of context 1 under [foreign]]"
    assert not len(lab.read_rings()[0].ring.links())
