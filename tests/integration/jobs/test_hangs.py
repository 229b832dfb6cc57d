"""Each kind of hang, on real processes, through a real agent and analyzer."""

import re
from itertools import takewhile

import psutil
import pytest

from support.faults.catalogue import FAULTS
from support.faults.dumped import check_dumps
from support.faults.layouts import ddp, flat, grid
from support.faults.trial import PATIENCE_S, SETTLE_S, Case, Trial
from support.faults.watch import Watch, ranks
from support.lab import verdict, wait_for
from support.system import network

CASES = [
    Case("stalls", ddp(4), 0),
    Case("stalls_among_groups", grid(2, 2, 2), 5),
    Case("two_stall", grid(2, 3), 1),
    Case("two_stall", grid(2, 2, 2), 0),
    Case("spins", ddp(3), 1),
    Case("holds_the_gil", grid(2, 2), 3),
    Case("holds_the_gil", flat(2), 0, launched=True),
    Case("is_stopped", grid(2, 2), 0),
    Case("is_stopped", flat(2), 1, launched=True),
    Case("is_killed", ddp(4), 0),
    Case("is_killed", grid(2, 2, 2), 6),
    Case("is_killed", flat(3), 2, launched=True),
    Case("raises", grid(2, 3), 3),
    Case("raises", flat(3), 0, launched=True),
    Case("raises_in_a_ring", flat(3), 1),
    Case("is_terminated", ddp(3), 1),
    Case("raises_and_blocks", ddp(3), 2),
    Case("raises_destroys_and_blocks", ddp(3), 0),
    Case("raises_destroys_and_blocks", flat(4), 1),
    Case("is_late_for_init", flat(3), 0),
    Case("is_late_for_init", flat(2), 1, launched=True),
    Case("is_late_for_a_group", ddp(4), 2),
    Case("runs_out_of_data", ddp(4), 3),
    Case("evaluates_alone", ddp(3), 0),
    Case("saves_shards_alone", ddp(4), 0),
    Case("has_another_size", flat(3), 0),
    Case("has_another_size", grid(2, 3), 3),
    Case("has_another_dtype", ddp(4), 2),
    Case("has_another_root", flat(4), 1),
    Case("half_branch", ddp(4), 0),
    Case("swaps_two_groups", flat(4), 0),
    Case("both_send", grid(1, 1, 4), 2),
    Case("both_receive", grid(2, 2, 2), 1),
    Case("posts_a_receive_and_stalls", flat(3), 1),
    Case("posts_a_receive_and_stalls", grid(1, 1, 4), 2),
    Case("loses_its_link", ddp(4), 2),
    Case("loses_one_path", flat(4), 3),
    Case("loses_its_host", grid(2, 2), 2),
]


def in_lane(case):
    """Ranks that import torch for themselves keep both cores busy."""
    afresh = case.launched or case.fault.needs == "fresh"
    marks = [pytest.mark.xdist_group("imports")] * afresh + [pytest.mark.system] * (case.fault.needs == "network")
    return pytest.param(case, id=str(case), marks=marks)


@pytest.fixture
def diagnose(lab, cluster):
    """Runs a case, and checks all that the catalogue says of its verdict."""

    def run(case, **variables):
        fault = case.fault
        if fault.needs == "network" and (reason := network.unavailable()):
            pytest.skip(reason)
        trial = Trial(case, lab, cluster, recorded=not case.launched, **variables).run()
        assert trial.right and not trial.innocent, f"{trial}\n{lab.logs()}"
        for diagnosis in trial.watch.latest:
            assert fault.severity in (None, diagnosis["severity"]), str(trial)
            assert fault.remedy in (None, diagnosis["remedy"]), diagnosis
            assert (diagnosis["remedy"] == "drain_host") <= (diagnosis["class"] == "hardware_fault"), diagnosis
            assert not set(diagnosis["waiting"]) & set(case.culprits), diagnosis
        if fault.in_evidence:
            assert trial.watch.until(lambda found: fault.in_evidence in str(found[0]["evidence"]), PATIENCE_S), (
                trial.watch.latest
            )
        if fault.in_stack:
            assert trial.watch.until(lambda found: all(named["stack"] for named in culprits(found)), PATIENCE_S), (
                trial.watch.latest
            )
        for named in culprits(trial.watch.latest):
            if fault.in_stack:
                check_stack(named["stack"], fault.in_stack)
            if not case.launched:
                assert named["pid"] == trial.processes[named["rank"]].pid
            elif fault.in_stack:
                assert psutil.Process(named["pid"]).environ()["RANK"] == str(named["rank"])
        return trial

    return run


def culprits(diagnoses):
    return [named for diagnosis in diagnoses for named in diagnosis["culprits"]]


def check_stack(stack, function):
    # Only the training thread's frames. Another thread writes the dump, and a child may save.
    stack = list(takewhile(lambda line: not line.startswith(("Thread ", "Waits for ")), stack))
    assert all(re.fullmatch(r"\S+ \(.+:\d+\)", frame) for frame in stack), stack
    functions = [frame.split()[0] for frame in stack]
    assert function in functions and functions.index(function) <= functions.index("<module>"), stack


def goes_on(lab, cluster, trial):
    def operations():
        return cluster.analyzer.jobs(trial.query)[0]["operations"]

    before = operations()
    return wait_for(lambda: operations() > before, lab.logs)


@pytest.mark.parametrize("case", [in_lane(case) for case in CASES])
def test_the_verdict_is_right_for_a_rank_that(diagnose, case):
    trial = diagnose(case)
    if not case.launched:
        check_dumps(trial)


@pytest.mark.parametrize(
    "case",
    [Case("saves_by_writing", ddp(4), 0), Case("saves_in_a_child", grid(2, 2), 0), Case("saves_in_memory", flat(3), 2)],
    ids=str,
)
def test_a_checkpoint_is_busy_and_then_recovered(diagnose, case):
    trial = diagnose(case)
    trial.release()
    assert trial.watch.until(lambda found: found[0]["resolution"] == "recovered", PATIENCE_S), str(trial)
    seen = {(diagnosis["id"], diagnosis["cause"], diagnosis["severity"]) for diagnosis in trial.watch.ever}
    assert seen == {(trial.watch.latest[0]["id"], "busy", "info")}, str(trial)


def test_a_rank_that_raised_and_is_slow_to_exit_is_stalled_only_until_it_has(lab, cluster):
    body = """
        import atexit
        @atexit.register
        def linger():
            while rank == 1 and not os.path.exists("go"): time.sleep(0.05)
        try:
            for step in range(20):
                if (rank, step) == (1, 10):
                    raise KeyError("bad sample")
                dist.all_reduce(torch.ones(4))
        finally:
            dist.destroy_process_group()
    """
    lab.gloo_job(3, body, **(variables := cluster.admit()))
    watch = Watch(lambda: cluster.analyzer.diagnoses(f"job={variables['CCLD_JOB']}"))
    assert watch.until(bool, PATIENCE_S) and verdict(watch.latest[0]) == ("not_entered/stalled", [1], []), str(watch)
    (lab.folder / "go").touch()
    assert watch.until(lambda found: "Rank 1 died of KeyError." in found[0]["evidence"], PATIENCE_S), str(watch)
    assert verdict(watch.latest[0]) == ("not_entered/exited", [1], [])
    assert len({diagnosis["id"] for diagnosis in watch.ever}) == 1


def test_a_skipped_backward_pass_is_found_at_the_first_operation_that_differs(diagnose):
    trial = diagnose(Case("skips_a_backward_pass", flat(4), 2))
    # Three rounds of 8 all-reduces and a barrier are 27 calls, and the culprit comes to the last a call early.
    for (diagnosis,) in (trial.watch.latest, check_dumps(trial)):
        assert re.search(r"\b26\b", diagnosis["summary"]) and diagnosis["communicator"] == "default_pg", diagnosis


def test_one_wrong_dtype_is_found_in_a_job_that_goes_on(diagnose, lab, cluster):
    trial = diagnose(Case("has_int32_once", ddp(4), 1))
    assert goes_on(lab, cluster, trial)
    check_dumps(trial)


def test_a_silent_agent_blames_nobody_while_the_job_goes_on(diagnose, lab, cluster):
    trial = diagnose(Case("loses_its_agent", ddp(4), 3))
    assert goes_on(lab, cluster, trial) and not ranks(trial.watch.ever, "suspects"), str(trial)


def test_a_job_whose_ranks_all_stop_is_called_only_after_hang_after(diagnose):
    hang_after_s = 9
    trial = diagnose(Case("all_stall", grid(2, 2), 0), CCLD_HANG_AFTER=hang_after_s)
    # ccld times the rest from the last operation, which came up to a step before the onset.
    assert trial.watch.first(bool) - trial.onset > hang_after_s - 1, str(trial)


def test_every_fault_of_the_catalogue_has_a_test():
    own_tests = {"skips_a_backward_pass", "has_int32_once", "loses_its_agent", "all_stall"}
    own_tests |= {"saves_by_writing", "saves_in_a_child", "saves_in_memory"}
    assert {case.name for case in CASES} | own_tests == set(FAULTS)


@pytest.mark.parametrize(
    ("backend", "call"),
    [
        ("gloo", "dist.all_reduce(torch.ones(1), group=group)"),
        ("gloo", "dist.recv(torch.ones(1), 0, group) if rank else dist.send(torch.ones(1), 1, group)"),
        ("device", "dist.recv(torch.ones(1), 0, group) if rank else dist.send(torch.ones(1), 1, group)"),
    ],
    ids=["collective", "transfer", "transfer on another backend"],
)
def test_a_rank_that_is_late_for_a_lazy_connection_is_named_and_not_one_that_waits_in_it(lab, cluster, backend, call):
    body = f"""
        dist.Backend.register_backend("device", lambda *given: dist.ProcessGroupGloo(*given), devices=["cpu"])
        group = dist.new_group(backend="{backend}")
        if rank == 1: time.sleep(600)
        {call}
    """
    variables = cluster.admit()
    lab.gloo_job(3, body, TORCH_GLOO_LAZY_INIT=1, **variables)
    (diagnosis,) = cluster.analyzer.until_diagnosed(f"job={variables['CCLD_JOB']}")
    # Which end of a pair blocks while it connects depends on their ports. The other end waits in its transfer.
    causes = ["never_joined", *["stalled"] * ("send" in call)]
    assert verdict(diagnosis) in [(f"not_entered/{cause}", [1], []) for cause in causes], diagnosis


ON_NCCL = {
    "stalls": (
        """
        for step in range(20):
            if (rank, step) == (0, 10): time.sleep(600)
            comm.all_reduce([1.0])
        """,
        ("not_entered/stalled", [0], []),
    ),
    "calls_another_collective": (
        """
        comm.all_reduce([1.0])
        (comm.all_gather if rank == 0 else comm.all_reduce)([1.0] * 64)
        """,
        ("inconsistent/op_mismatch", [0], []),
    ),
    "receives_while_its_neighbour_does": (
        """
        if rank:
            with nccl.group():
                comm.send([1.0], 3 - rank)
                connected = comm.recv(1, 3 - rank)
            connected.wait()
            comm.recv(1, 3 - rank)
        comm.all_reduce([1.0])
        """,
        ("inconsistent/deadlock", [], [1, 2]),
    ),
    # NCCL connects two ranks at their first transfer, and the sender blocks there before it has any operation.
    "is_late_for_a_lazy_connection": (
        """
        comm.all_reduce([1.0])
        if rank == 0: comm.send([1.0], 1)
        if rank == 1: time.sleep(600)
        comm.all_reduce([1.0])
        """,
        ("not_entered/never_joined", [1], []),
    ),
    "has_a_kernel_that_never_returns": (
        """
        comm.all_reduce([1.0])
        if rank == 1: comm.occupy_stream(600)
        queued = [comm.all_reduce([1.0], wait=False) for _ in range(3)]
        """,
        ("not_entered/device_stalled", [1], []),
    ),
}


def check_verdict(lab, cluster, variables, expected):
    watch = Watch(lambda: cluster.analyzer.diagnoses(f"job={variables['CCLD_JOB']}"))
    if watch.until(lambda found: expected in map(verdict, found), PATIENCE_S):
        watch.keep_on(SETTLE_S)
    assert [verdict(diagnosis) for diagnosis in watch.latest] == [expected], f"{watch}\n{lab.logs()}"
    assert ranks(watch.ever, "culprits") == expected[1], str(watch)


@pytest.mark.parametrize("fault", ON_NCCL)
def test_with_nccls_kernel_events_the_verdict_is_right_for_a_rank_that(lab, cluster, rig, fault):
    (body, expected), variables = ON_NCCL[fault], cluster.admit()
    lab.nccl_job(rig, 3, body + "time.sleep(600)", CCLD_DETAIL="links", **variables)
    check_verdict(lab, cluster, variables, expected)


def test_on_nccl_a_dead_link_is_laid_to_the_rank_that_its_stuck_connections_share(lab, cluster, rig, hosts):
    body = """
        comm.all_reduce([1.0] * 1024)
        print("connected", flush=True)
        while not os.path.exists("go"): time.sleep(0.01)
        comm.all_reduce([1.0] * 1024)
    """
    variables = cluster.admit()
    for process in lab.nccl_job(rig, 3, body, network=hosts, **variables):
        process.until("connected")
    hosts.cut(1)
    (lab.folder / "go").touch()
    check_verdict(lab, cluster, variables, ("hardware_fault/link", [1], []))
