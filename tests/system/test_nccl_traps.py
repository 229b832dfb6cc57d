"""What stock NCCL does that a probe would not expect. `nccl_versions.py` runs these on each release."""

import numpy as np

from ccld_probe.agent.ring import layout
from ccld_proto import codes
from nccl_versions import newest_interface, timed_by
from support.lab import verdict
from support.records import finished, spelled

CLOSED, CAPTURED = 1, 2


def run_to_its_end(lab, rig, body, **variables):
    for process in lab.nccl_job(rig, 2, body, **variables):
        process.finish()


def has_call_events():
    return newest_interface() > 4


def test_a_group_is_called_in_one_order_and_executed_in_another(lab, rig):
    body = """
        with nccl.group():
            last = [comm.all_reduce([1.0] * count) for count in (100_000, 10, 1000)][-1]
        last.wait()
        comm.destroy()
    """
    run_to_its_end(lab, rig, body)
    rank = lab.read_rings()[0]
    records = finished(lab, rank)
    called, executed = [400_000, 40, 4000], records["bytes"].tolist()
    assert sorted(executed) == sorted(called) and executed != called
    assert records["sequence"].tolist() == [1, 2, 3]
    assert records["call"].tolist() == [
        (called if has_call_events() else executed).index(size) + 1 for size in executed
    ]


def test_communicators_come_and_go_across_a_fork_and_a_reload(lab, rig):
    body = """
        comm.all_reduce([1.0])
        if not os.fork():
            sys.exit()
        assert os.wait()[1] == 0
        child = comm.split(0, rank)
        child.all_to_all([1.0] * 4)
        comm.all_reduce([1.0])  # so that no rank aborts while the other still needs it
        child.abort()
        comm.destroy()  # the last one, with which NCCL unloads the plugin
        comm = nccl.init()
        comm.all_gather([1.0])
        comm.destroy()
    """
    run_to_its_end(lab, rig, body)
    assert len(list(lab.rings.iterdir())) == 2
    ranks = lab.read_rings()
    for number, rank in ranks.items():
        assert (rank.communicators["flags"] & CLOSED).tolist() == [CLOSED] * 3
        first, *exchange, _, last = spelled(finished(lab, rank))
        assert (first, last) == (("all_reduce", "float32", 4, -1), ("all_gather", "int8", 8, -1))
        assert sorted((function, size, peer) for function, _, size, peer in exchange) == [
            (function, 8, peer) for function in ("recv", "send") for peer in (0, 1)
        ]
        assert (rank.header["operations"], rank.header["calling"], rank.identity.rank) == (7, 0, number)
    assert len({*ranks[0].communicators["id"], *ranks[1].communicators["id"]}) == 3


def test_no_time_that_follows_a_graph_is_trusted_before_nccl_2_31(lab, rig):
    body = """
        comm.all_reduce([1.0])
        with comm.capture() as graph:
            comm.all_reduce([1.0] * 2)
        comm.all_reduce([1.0] * 3)
        for _ in range(3):
            graph.replay()
        comm.all_reduce([1.0] * 4)
        graph.destroy()
        comm.destroy()
    """
    run_to_its_end(lab, rig, body, **timed_by())
    rank = lab.read_rings()[0]
    records = finished(lab, rank)
    assert (records["bytes"] // 4).tolist() == [1, 3, 2, 2, 2, 4] and rank.header["operations"] == 6
    trusted = np.flatnonzero(records["flags"] & codes.UNTIMED == 0).tolist()
    assert trusted == (list(range(6)) if newest_interface() >= 7 else [0])


def test_a_victim_whose_replay_is_reported_as_done_is_not_named(lab, cluster, rig):
    """Rank 2 skips a replay, which holds rank 1 where nothing shows it, and rank 0 waits for rank 1."""
    body = """
        pair, others = comm.split(rank // 2, rank), comm.split(min(rank, 1), rank)
        pair.all_reduce([1.0])
        others.all_reduce([1.0])
        with others.capture() as graph:
            others.all_reduce([1.0])
        others.all_reduce([1.0])
        for _ in range(1 + (rank == 1)):
            graph.replay()
        pair.all_reduce([1.0])
        time.sleep(600)
    """
    job = cluster.admit()
    lab.nccl_job(rig, 3, body, **job, **timed_by())
    (diagnosis,) = cluster.analyzer.until_diagnosed(f"job={job['CCLD_JOB']}")
    assert diagnosis["waiting"] == [0, 1]
    if newest_interface() >= 7:  # which reports the replay truly
        assert verdict(diagnosis) == ("not_entered/stalled", [2], [])
        return
    assert verdict(diagnosis) == ("not_entered/unknown", [], [2])
    (spot,) = cluster.analyzer.jobs(f"job={job['CCLD_JOB']}")[0]["blind_spots"]
    assert "CUDA graphs" in spot and spot in diagnosis["evidence"]
    assert f"Blind spot: {spot}" in lab.ccld("status", "--url", cluster.analyzer.url, job["CCLD_JOB"]).finish().out


def test_only_a_communicator_whose_graph_was_replayed_is_noted_as_captured(lab, rig):
    """NCCL 2.27 does not say so, and reports a replay only on ranks that use the network. That is no mismatch."""
    body = """
        plain = comm.split(0, rank)
        for _ in range(2):
            plain.all_reduce([1.0])
            with nccl.group():
                last = [plain.all_reduce([1.0] * count) for count in (10, 10, 1000)][-1]
            last.wait()
        comm.all_reduce([1.0])
        with comm.capture() as graph:
            comm.all_reduce([1.0] * 2)
        for _ in range(2):
            graph.replay()
        graph.destroy()
    """
    run_to_its_end(lab, rig, body)
    rank = lab.read_rings()[0]
    assert (rank.communicators["flags"] & CAPTURED).tolist() == [CAPTURED, 0]
    assert bool(rank.header["notes"] & layout.NOTE_CONNECTS_UNSEEN) != has_call_events()


def test_a_rank_that_waits_for_a_first_connection_is_not_a_culprit(lab, cluster, rig):
    """Rank 1 connects to rank 2, which has stalled, and NCCL 2.27 does not show that. Rank 0 waits for both."""
    body = """
        comm.all_reduce([1.0])
        if rank == 2:
            time.sleep(600)
        if rank == 1:
            comm.send([1.0], 2)
        comm.all_reduce([1.0])
    """
    job = cluster.admit()
    lab.nccl_job(rig, 3, body, **job, CCLD_DETAIL="links")
    (diagnosis,) = cluster.analyzer.until_diagnosed(f"job={job['CCLD_JOB']}")
    assert verdict(diagnosis)[1:] == (([2], []) if has_call_events() else ([], [1, 2]))
