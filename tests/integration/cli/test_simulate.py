"""`ccld simulate`: its cluster by a made-up clock, and the command against a real analyzer."""

import random
import re
import time
from dataclasses import replace
from datetime import datetime
from types import SimpleNamespace

import numpy as np
import pytest

from ccld.simulation import streams
from ccld.simulation.cluster.faults import CAUSES, Injection
from ccld.simulation.cluster.groups import GROUPS, PIPELINE, USED, groups_of
from ccld.simulation.cluster.hangs import Hang
from ccld.simulation.cluster.jobs import job_for, layout_for
from ccld.simulation.cluster.links import links_of
from ccld.simulation.cluster.programs import Programs, stage_programs
from ccld.simulation.cluster.state import Cluster
from ccld.simulation.cluster.steps import steps_of
from ccld.simulation.telemetry.agents import Agents
from ccld.simulation.timing.layout import Layout
from ccld.simulation.timing.scenario import Fault
from ccld_analyzer.access import Access, AccessPolicy
from ccld_analyzer.schema.verdicts import Verdict
from ccld_proto import tables
from ccld_proto.v1 import telemetry_pb2 as wire
from support import served
from support.lab import CCLD, Analyzer, free_port, verdict, wait_for
from support.model import cluster as model
from support.model import faults as model_faults
from support.model.layout import Communicator
from support.model.programs import Launch, Wait
from support.paces.streaming import Streaming

FAULTS = [f"{kind}/{cause}" for kind, causes in CAUSES.items() for cause in causes]
# The smallest job that has all three kinds of parallelism.
RANKS = 48
FEWER_RANKS = {"all_stalled": 4, "gc": 16, "workload_imbalance": 16, "throttled": 16, "cpu_contention": 24}
NAME_NOBODY = ("all_stalled", "unknown", "gc", "workload_imbalance", "telemetry_missing")
NAME_A_HOST = ("host", "cpu_contention")
PATIENCE_S = {"all_stalled": 310, "workload_imbalance": 20}


def named(diagnosis):
    sides = ([one.rank for one in side] for side in (diagnosis.culprits, diagnosis.suspects))
    return f"{diagnosis.kind}/{diagnosis.cause}", *sides


def until_named(watch, expected, seconds):
    for diagnoses in watch.run(seconds):
        assert all(named(one)[1] in ([], expected[1]) for one in diagnoses)
        if expected in map(named, diagnoses):
            return
    pytest.fail(f"{expected} is not among {list(map(named, diagnoses))}")


def after_the_end(watch):
    watch.cluster.end(watch.now)
    *_, diagnoses = watch.run(3)
    assert watch.attempt.over
    return [(named(one), one.state) for one in diagnoses]


def check_fault(fault, ranks, culprit, seed):
    kind, cause = fault.split("/")
    injection = Injection(Verdict(f"{kind}/{cause}"), culprit, after_s=5 if kind.endswith("_slow") else 1)
    watch = Streaming(Cluster(ranks, seed, injection))
    host = list(watch.cluster.layout.host_of(culprit))
    expected = fault, [culprit] * (cause not in NAME_NOBODY + NAME_A_HOST), host * (cause in NAME_A_HOST)
    assert not any(watch.run(injection.after_s))
    until_named(watch, expected, PATIENCE_S.get(cause, 10))
    assert after_the_end(watch) == [(expected, "resolved")]


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_gets_its_verdict_and_the_end_adds_none(fault):
    seed = FAULTS.index(fault)
    ranks = FEWER_RANKS.get(fault.split("/")[1], RANKS)
    check_fault(fault, ranks, 13 * seed % ranks, seed)


@pytest.mark.parametrize("seed", range(4))
def test_a_lost_host_stays_lost_whichever_agent_reports_first_at_the_end(seed):
    check_fault("hardware_fault/host", 32, 9, seed)


@pytest.mark.parametrize("ranks", [2, 12, 29])
@pytest.mark.parametrize("fault", ["not_entered/stalled", "computation_slow/straggler"])
def test_awkward_sizes_have_the_same_verdicts(fault, ranks):
    check_fault(fault, ranks, ranks - 1, seed=ranks)


def test_a_healthy_job_keeps_its_pace_and_has_no_diagnosis():
    watch = Streaming(Cluster(RANKS, seed=1))
    assert not any(watch.run(20))
    for rank in watch.attempt.job.ranks.values():
        assert len(rank.members) >= 12
        assert rank.operations / watch.now == pytest.approx(3000, rel=0.1)
    assert after_the_end(watch) == []


def test_an_analyzer_that_starts_during_a_mismatch_is_told_enough():
    watch = Streaming(Cluster(RANKS, 2, Injection(Verdict.SIZE_MISMATCH, 30, after_s=1)))
    list(watch.run(4))
    watch.restart()
    until_named(watch, ("inconsistent/size_mismatch", [30], []), 10)


def test_every_size_has_a_layout():
    assert all(layout_for(ranks).size == ranks for ranks in range(2, 20_000))
    assert all(min(layout_for(ranks)) > 1 for ranks in (64, 1000, 1024, 4096, 16_384))


def test_a_seed_repeats_the_cluster_but_not_the_launch():
    def sent(seed):
        agents = Agents(Cluster(8, seed))
        agents.receive(0, wire.Request())
        batches = [batch for now in (1, 2) for _, batches in agents.batches(now) for batch in batches]
        timings = np.frombuffer(batches[1].tables.timings, tables.TIMING)
        assert 8 * 12 <= len(timings) <= 8 * 24  # of some 24,000
        return timings.tobytes(), batches[0].ranks[0]

    (first, one), (again, other), (another, _) = sent(1), sent(1), sent(2)
    assert first == again != another
    assert one.process != other.process and one.identity.launch != other.identity.launch


@pytest.mark.parametrize("cause", ["stalled", "device_stalled"])
@pytest.mark.parametrize("seed", range(4))
def test_ranks_come_to_rest_where_executing_their_programs_leaves_them(cause, seed):
    layout, culprit = Layout(stages=4, data=2, tensor=2), 5 * seed
    scenario = replace(job_for(layout, seed, Fault()), tensor_operations=64)
    step, groups, roles = next(steps_of(scenario)), groups_of(layout), np.arange(layout.size) // 4
    programs = Programs(stage_programs(scenario, step.run))
    limits = Hang(
        Injection(Verdict(f"not_entered/{cause}"), culprit, 0), step, programs, roles, groups, links_of(groups)
    ).limits

    def instructions(kernel):
        return Launch(min(kernel) if min(kernel) < USED else PIPELINE, tuple(kernel.values())), Wait()

    def communicators(rank):
        ranks = {group: groups.of(rank, group).tolist() for group in range(USED) if groups.local_rank[rank, group] >= 0}
        return {g: Communicator(ranks[g][0] * len(GROUPS) + g, "", tuple(ranks[g])) for g in ranks}

    job = SimpleNamespace(
        layout=SimpleNamespace(size=layout.size, gpu=True, lead=100, fused=True),
        programs=[[one for kernel in programs.kernels[role] for one in instructions(kernel)] for role in roles],
        roles=[communicators(rank) for rank in range(layout.size)],
    )
    executed = model.Cluster(
        random.Random(seed), job, [model_faults.Fault(cause, culprit, 2 * int(limits.completed[culprit]))]
    )
    executed.run()
    places = [[rank.device_at // 2, (rank.device_at + 1) // 2] for rank in executed.ranks]
    assert places == np.stack([limits.completed, limits.started], axis=1).tolist()


def test_the_command_streams_to_a_real_analyzer_and_to_its_successor(lab):
    first, began = Analyzer(lab).start(), time.time()
    arguments = ["--ranks", 20, "--fault", "inconsistent", "--culprit", 17, "--after", 1, "--job", "rehearsal"]
    command = lab.start([*CCLD, "simulate", "--analyzer", first.grpc, *arguments])
    expected = [("inconsistent/op_mismatch", [17], [])]

    def verdicts(analyzer):
        return [verdict(one) for one in analyzer.diagnoses() if one["class"] != "undetermined"]

    wait_for(lambda: verdicts(first) == expected, lab.logs)
    assert "Job rehearsal: 20 ranks on 3 hosts" in command.out
    onset = command.until(r"Onset at (\S+): inconsistent/op_mismatch on rank 17")[1]
    assert began < datetime.fromisoformat(onset).timestamp() < time.time()
    first.process.end()
    second = Analyzer(lab, f"sqlite:///{lab.folder}/second.db")
    second.grpc = first.grpc
    second.start()
    wait_for(lambda: verdicts(second) == expected, lab.logs)
    command.terminate()
    command.finish(0)
    wait_for(lambda: [(job["state"], job["ranks_seen"]) for job in second.jobs()] == [("ended", 20)], lab.logs)
    assert verdicts(second) == expected


def refusal(ccld, analyzer, **options):
    flags = {"analyzer": analyzer, "ranks": 16, "after": 1, "seconds": 5} | options
    status, _, err = ccld("simulate", *(f"--{name}={value}" for name, value in flags.items()))
    (line,) = re.findall(r"^ccld: .*", err, re.MULTILINE)  # a server in this process may log there too
    assert status == 2
    return line


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ranks": 1}, r"--ranks.* 2\b"),
        ({"fault": "hang"}, "one of not_entered, inconsistent"),
        ({"fault": "hardware_fault/"}, "one of gpu, link"),
        ({"fault": "not_entered", "culprit": 16}, "from 0 to 15"),
        ({"culprit": 3}, "Add --fault"),
        ({"fault": "not_entered", "after": 5}, "longer --seconds"),
        ({"fault": "hardware_fault/link", "ranks": 8}, "needs a second host"),
        ({}, "cannot reach the analyzer at .* Check that `ccld analyzer` runs"),
    ],
)
def test_bad_usage_names_the_cure(ccld, options, words, monkeypatch):
    monkeypatch.setattr(streams, "_STARTING_S", 0)
    assert re.search(words, refusal(ccld, f"127.0.0.1:{free_port()}", **options))


def test_a_missing_token_is_one_message(ccld):
    with served.serving(Access(agents=AccessPolicy("a" * 32))) as server:
        assert "--agent-token-file" in refusal(ccld, str(server.grpc_address))
