"""Callbacks that stock NCCL makes only on hardware or by mistake, fed to the plugin as NCCL would."""

import subprocess
import sys

import pytest

from ccld_probe.agent.ring import layout
from ccld_proto import codes
from support.records import finished

CLOSED, UNTRUSTED_COMMUNICATOR, CALLS_ONLY = 1, 4, 16
CALLS, LINKS, KERNELS = 0b110, 0b11000, 0b1000000


@pytest.fixture
def feed(lab):
    def run(body, **variables):
        script = lab.script("from support.scripts.fed_rank import *", body)
        return lab.probed([sys.executable, script], RANK=0, WORLD_SIZE=2, **variables).finish()

    return run


@pytest.mark.parametrize(
    ("detail", "interface", "library", "mask", "warning"),
    [
        ("", 6, "", CALLS | LINKS | KERNELS, ""),
        ("auto", 5, "", CALLS | LINKS | KERNELS, ""),
        ("", 4, "", CALLS | LINKS, ""),
        ("", 7, "", CALLS | LINKS, ""),
        ("", 6, "libtorch_cuda.so", CALLS | LINKS, ""),
        ("", 6, "libtorch_hip.so", CALLS | LINKS, ""),
        ("", 6, "librccl.so.1", CALLS | LINKS, ""),
        ("link", 7, "", CALLS | LINKS, "must be auto"),
        ("links", 7, "libtorch_cuda.so", CALLS | LINKS | KERNELS, ""),
        ("links", 4, "", CALLS | LINKS, "NCCL 2.27"),
        ("kernels", 6, "librccl.so.1", CALLS, "RCCL"),
        ("Kernels", 6, "", CALLS | KERNELS, ""),
        ("calls", 6, "", CALLS, ""),
        ("off", 6, "", 0, ""),
    ],
)
def test_the_detail_is_chosen_once(lab, feed, detail, interface, library, mask, warning):
    if library:
        library = lab.folder / library
        subprocess.run(["cc", "-shared", "-xc", "/dev/null", "-o", library], check=True)
    body = """
        first = mask.value
        finalize()
        os.environ.update(CCLD_DETAIL="links")
        init(2)
        print(first, mask.value)
    """
    job = feed(body, CCLD_RUN="test", CCLD_DETAIL=detail, FED_INTERFACE=interface, LD_PRELOAD=library)
    assert job.out.split() == [str(mask)] * 2
    assert [warning in line for line in job.said] == [True] * bool(warning)
    flags = [flags & CALLS_ONLY for rank in lab.read_rings().values() for flags in rank.communicators["flags"]]
    assert flags == [0 if mask & KERNELS else CALLS_ONLY] * (2 if mask else 0)


@pytest.mark.parametrize(("interface", "mask"), [(5, CALLS | LINKS | KERNELS), (6, CALLS | LINKS)])
def test_the_default_has_no_kernel_events_where_broadcasts_run_as_allgatherv(feed, interface, mask):
    assert feed("print(mask.value)", FED_INTERFACE=interface, NCCL_ALLGATHERV_ENABLE=1).out == f"{mask}\n"


# What the hook tells the library, for a group of four in which this is rank 0.
HOOK = """
    finalize()
    library.ccld_following()
    group = library.ccld_followed_open(c_uint64(7), 0, 4, b"group")
    def call(peer=-1):
        library.ccld_calling(b"group")
        library.ccld_calling_on(group, peer)
"""


def links_of(rank):
    """Each link's communicator, channel and peer, and its bytes."""
    links = rank.ring.links()
    routes = links["route"].tolist()
    keys = zip(links["communicator"].tolist(), routes, links["bytes"].tolist(), strict=True)
    return sorted((number, route >> 24 & 0x7F, route & 0xFFFFFF, carried) for number, route, carried in keys)


def test_pytorchs_communicators_add_only_their_links_to_the_hooks(lab, feed):
    body = """
    for peer, ranks, carried in ((-1, 4, 100), (3, 2, 200), (2, 2, 300)):
        call(peer)
        init(ranks=ranks)
        send_around(submit(), carried, 0, peer=1)
        library.ccld_calling(None)
    finalize()
    print(mask.value)
    """
    assert feed(HOOK + body).out == f"{CALLS | LINKS}\n"
    rank = lab.read_rings()[0]
    assert rank.communicators[["number", "calls", "submitted"]].tolist() == [(1, 0, 0), (2, 0, 0)]
    assert not rank.communicators["flags"][1] & (CLOSED | CALLS_ONLY) and not rank.header["notes"]
    assert links_of(rank) == [(2, 0, 1, 100), (2, 64, 2, 300), (2, 64, 3, 200)]


def test_two_proxy_threads_never_share_a_link(lab, feed):
    body = """
    call()
    for carried in (100, 200, 300):
        init(ranks=4)
        send_around(submit(), carried, 0)
    """
    feed(HOOK + body)
    assert links_of(lab.read_rings()[0]) == [(2, 0, 1, 100), (2, 64, 1, 200)]


def test_a_communicator_is_whose_its_first_call_shows_it_to_be(lab, feed):
    body = """
    early = init(ranks=4)
    call()
    made_meanwhile = init(ranks=4)
    context.value = early
    submit()
    library.ccld_calling(None)
    submit()  # behind PyTorch's back
    context.value = made_meanwhile
    submit()
    """
    feed(HOOK + body)
    rank = lab.read_rings()[0]
    early, made_meanwhile = rank.communicators[2:]
    assert (early["flags"] & CLOSED, early["calls"]) == (CLOSED, 0)
    assert made_meanwhile[["flags", "calls"]].tolist() == (CALLS_ONLY, 1) and rank.header["notes"] == 1


def test_a_channel_that_goes_backwards_is_left_out_of_the_times(lab, feed):
    feed("""
        for stale_ns, start_ns in ((1000, 1000), (500, 2000), (1000, 3000)):
            operation = submit(channels=2)
            complete(start(operation, stale_ns, channel=0), 9000)
            complete(start(operation, start_ns, channel=1), start_ns + 100)
        submit(channels=1)
    """)
    rank = lab.read_rings()[0]
    assert finished(lab, rank)[["flags", "start_ns", "end_ns"]].tolist()[1:] == [
        (0, 2000, 2100),
        (0, 3000, 3100),
        (codes.UNOBSERVABLE, 0, 0),
    ]
    assert rank.communicators[["flags", "settled_call"]].tolist() == [(0, 3)]


def test_another_process_s_events_are_ignored_even_if_it_has_the_same_pid(lab, feed):
    """Under PXN, context and parent are the other process's values, and count from the same start as ours."""
    theirs = feed("print(context.value, submit())").out
    next(lab.rings.iterdir()).unlink()
    feed(f"""
        operation = submit()
        send_around(operation, 100, 0)
        send_around(operation, 1000, 0, pid=os.getpid() + 1)
        context.value, their_operation = map(int, {theirs!r}.split())
        assert their_operation == operation
        send_around(their_operation, 10_000, 0)
        assert not start(their_operation)
        finalize()
    """)
    rank = lab.read_rings()[0]
    assert rank.ring.links()["bytes"].tolist() == [100]
    assert rank.communicators[["flags", "submitted", "started"]].tolist() == [(0, 1, 0)]


def test_children_of_a_closed_communicator_do_not_touch_the_one_that_takes_its_place(lab, feed):
    feed("""
        waiting, kernel, old = submit(), start(submit()), context.value
        for number in range(512):
            finalize()
            init(number)
        for _ in range(2048):
            complete(start(submit()))
        running, current = submit(), context.value
        for context.value in (old, current):
            assert not start(waiting)
            complete(kernel)
        context.value = old
        finalize()
    """)
    last = lab.read_rings()[0].communicators[1]
    assert last[["number", "flags", "submitted", "started", "completed"]].tolist() == (513, 0, 2049, 2048, 2048)


@pytest.mark.parametrize("stale_ns", [999, 0])
def test_a_start_that_goes_backwards_on_the_only_channel_ends_the_trust_in_completions(lab, feed, stale_ns):
    feed(f"""
        for start_ns, end_ns in ((1000, 1100), (1000, 1100), ({stale_ns}, 1200), (2000, 2100)):
            complete(start(submit(), start_ns), end_ns)
    """)
    rank = lab.read_rings()[0]
    assert (finished(lab, rank)["flags"] & codes.UNTRUSTED).tolist() == [0, 0, codes.UNTRUSTED, codes.UNTRUSTED]
    assert rank.communicators[["flags", "settled_call"]].tolist() == [(UNTRUSTED_COMMUNICATOR, 2)]


def test_a_proxy_that_fell_behind_and_read_a_later_time_is_still_trusted(lab, feed):
    feed("""
        for number, operation in enumerate([submit() for _ in range(100)], 1):
            start_ns = 1000 * (number + 64 * (number <= 36))
            complete(start(operation, start_ns), start_ns + 1)
    """)
    assert lab.read_rings()[0].communicators[["flags", "settled_call"]].tolist() == [(0, 100)]


def test_collectives_whose_kernels_go_unreported_do_not_fill_the_table(lab, feed):
    feed("""
        for _ in range(3000):
            complete(start(submit()))
            submit()
    """)
    rank = lab.read_rings()[0]
    assert rank.communicators["timed"].tolist() == [3000] and len(rank.ring.unfinished()) <= layout.OPERATION_COUNT / 2
