"""Callbacks that stock NCCL makes only on hardware or by mistake, fed to the plugin as NCCL would."""

import sys

import pytest

from ccld_probe.agent import _ring_format as layout
from records import finished

UNTRUSTED_COMMUNICATOR, CALLS_ONLY = 4, 16


@pytest.fixture
def feed(lab):
    def run(body, **variables):
        script = lab.script("from fed_rank import *", body)
        return lab.probed([sys.executable, script], RANK=0, WORLD_SIZE=2, **variables).finish()

    return run


@pytest.mark.parametrize(
    ("variables", "mask", "warns"),
    [
        ({}, 0b1011110, False),
        ({"CCLD_DETAIL": "Kernels"}, 0b1000110, False),
        ({"CCLD_DETAIL": "calls"}, 0b110, False),
        ({"CCLD_DETAIL": "off"}, 0, False),
        ({"CCLD_DETAIL": "links", "NCCL_ALLGATHERV_ENABLE": ""}, 0b110, True),
    ],
    ids=str,
)
def test_the_detail_is_chosen_once(lab, feed, variables, mask, warns):
    body = """
        first = mask.value
        finalize()
        os.environ.update(CCLD_DETAIL="links", NCCL_ALLGATHERV_ENABLE="0")
        init(2)
        print(first, mask.value)
    """
    job = feed(body, CCLD_RUN="test", **{"CCLD_DETAIL": "links", **variables})
    assert job.out.split() == [str(mask)] * 2
    assert ["NCCL_ALLGATHERV_ENABLE" in line for line in job.said] == [True] * warns
    flags = [flags & CALLS_ONLY for rank in lab.read_rings().values() for flags in rank.communicators["flags"]]
    assert flags == {0: [], 0b110: [CALLS_ONLY] * 2}.get(mask, [0, 0])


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
def test_a_start_that_goes_backwards_ends_the_trust_in_completions(lab, feed, stale_ns):
    feed(f"""
        for start_ns, end_ns in ((1000, 1100), (1000, 1100), ({stale_ns}, 1200), (2000, 2100)):
            complete(start(submit(), start_ns), end_ns)
    """)
    rank = lab.read_rings()[0]
    assert finished(lab, rank)["flags"].tolist() == [0, 0, layout.UNTRUSTED, layout.UNTRUSTED]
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
