"""Who belongs to which job and attempt, and what is made of an agent's totals."""

import numpy as np
import pytest

from ccld_analyzer.ingest.attempts import Attempts
from ccld_analyzer.ingest.inbox import Inbox
from ccld_analyzer.ingest.limits import BadBatch
from ccld_probe.agent.ranks.identity import identify
from ccld_probe.agent.ring import layout
from ccld_proto.runs import run_digest
from ccld_proto.v1 import telemetry_pb2 as wire
from support import served
from support.batches import BatchBuilder, apply_batch
from support.scenes import diagnose


def identity(source=layout.IDENTITY_NCCL, rank=1, size=4, rendezvous="abc", **environment):
    header = np.zeros(1, layout.HEADER)[0]
    header["identity_source"], header["rank"], header["world_size"] = source, rank, size
    header["rendezvous"] = rendezvous.encode()
    header["environment"] = "".join(f"{name}={value}\0" for name, value in environment.items()).encode()
    return identify(header, 0)[1]


@pytest.mark.parametrize(
    ("given", "rank"),
    [
        ({"source": layout.IDENTITY_TORCH, "RANK": 3}, 1),
        ({"RANK": 3, "WORLD_SIZE": 8, "SLURM_PROCID": 0, "SLURM_NTASKS": 8}, 3),
        ({"OMPI_COMM_WORLD_RANK": 2, "OMPI_COMM_WORLD_SIZE": 4}, 2),
        ({"RANK": "junk", "SLURM_PROCID": 5, "SLURM_NTASKS": 8}, 5),
        ({"SLURM_PROCID": 0, "SLURM_NTASKS": 1}, 1),
    ],
)
def test_the_rank_is_torchs_else_the_launchers_else_nccls(given, rank):
    assert identity(**given).rank == rank


@pytest.mark.parametrize(
    ("given", "job"),
    [
        ({"CCLD_JOB": "mine", "SLURM_JOB_ID": 1}, "mine"),
        ({"SLURM_JOB_ID": 8841, "SLURM_STEP_ID": 0, "MASTER_ADDR": "head"}, "slurm-8841.0"),
        ({"MASTER_ADDR": "head", "MASTER_PORT": 29500, "TORCHELASTIC_RUN_ID": "none"}, "head-29500"),
        ({"MASTER_ADDR": "head", "MASTER_PORT": 41234, "TORCHELASTIC_RUN_ID": "run7"}, "head-run7"),
        ({}, "nccl-abc"),
    ],
)
def test_the_job_is_the_users_else_the_schedulers_else_the_rendezvous(given, job):
    assert identity(**given).job == job


def announce(attempts, process, rank, now, *, launch="x", age_s=0, dead_s=None, host="node"):
    batch = BatchBuilder(host)
    batch.add_rank(
        process=process,
        liveness=wire.LIVENESS_ALIVE if dead_s is None else wire.LIVENESS_DEAD,
        liveness_ns=int((dead_s or 0) * 1e9),
        identity=wire.Identity(job="j", launch=launch, rank=rank, world_size=2, age_ns=int(age_s * 1e9)),
    )
    apply_batch(attempts, batch.build(), now)
    return attempts.find(process)[0].job.attempt


def test_two_jobs_with_one_name_stay_apart():
    attempts = Attempts()
    arrivals = [(1, 0, "x"), (2, 1, "y"), (3, 1, "x"), (4, 0, "y"), (1, 0, "x")]
    assert [announce(attempts, process, rank, 0, launch=launch) for process, rank, launch in arrivals] == [
        0,
        1,
        0,
        1,
        0,
    ]


def test_a_restarted_rank_does_not_fill_a_gap_in_the_dead_attempt():
    attempts = Attempts()
    assert announce(attempts, 1, 0, 100, age_s=50, dead_s=10) == 0
    assert (announce(attempts, 2, 1, 101), announce(attempts, 3, 0, 101)) == (1, 1)


def test_a_ring_left_from_an_earlier_attempt_does_not_join_the_living_one():
    attempts = Attempts()
    living = announce(attempts, 1, 0, 500)
    assert announce(attempts, 2, 1, 501, age_s=400, dead_s=300) != living
    assert announce(attempts, 3, 1, 501) == living


def test_names_are_cut_and_lose_their_control_characters():
    attempts = Attempts()
    announce(attempts, 1, 0, 0, host="\x1b[2J<b>" + "x" * 999)
    assert attempts.find(1)[0].job.ranks[0].host == "\N{REPLACEMENT CHARACTER}[2J<b>" + "x" * 193


def introduce(batch, rank):
    identity = wire.Identity(job="job", rank=rank, world_size=3)
    membership = wire.Membership(number=1, id=7, local_rank=rank, size=3)
    batch.add_rank(process=rank + 1, identity=identity, memberships=[membership])


def test_an_agent_that_sends_no_durations_or_vitals_still_shows_a_straggler_and_a_repeated_batch_does_no_harm():
    attempts = Attempts()
    for second in range(1, 20):
        batch = BatchBuilder()
        for rank, share in enumerate((50, 90, 50)):
            introduce(batch, rank)
            clock_ns, idle_ns = second * 10**9, second * share * 10**7
            times = {"clock_ns": clock_ns, "busy_ns": clock_ns - idle_ns, "idle_ns": idle_ns}
            batch.add_row("timings", communicator=1, sequence=second, **times)
        for _ in range(2):
            apply_batch(attempts, batch.build(), second)
    (finding,) = diagnose(next(iter(attempts)).job, second)
    assert (finding.cause, finding.culprits, finding.slowdown) == ("straggler", (1,), 0.4)


def test_totals_that_another_agent_began_afresh_start_a_new_series():
    attempts = Attempts()
    for now, (reader, total) in enumerate([(1, 10), (1, 20), (2, 30), (2, 40), (2, 5)]):
        batch = BatchBuilder()
        introduce(batch, 0)
        batch.add_row("paces", reader=reader, steps=total)
        batch.add_row("flows", communicator=1, bytes=total, clock_ns=now)
        apply_batch(attempts, batch.build(), now)
        rank = next(iter(attempts)).job.ranks[0]
        (flow,) = rank.flows.values()
        assert (len(rank.paces), len(flow.readings)) == [(1, 1), (2, 2), (1, 3), (2, 4), (1, 1)][now]


def test_ranks_without_tables_are_refused_but_answers_and_withdrawals_need_none():
    attempts, batch = Attempts(), BatchBuilder()
    introduce(batch, 0)
    with pytest.raises(BadBatch, match="predates the first release; upgrade it"):
        apply_batch(attempts, wire.Batch(ranks=batch.build().ranks), 0)
    assert not list(attempts)
    apply_batch(attempts, batch.build(), 0)
    apply_batch(attempts, wire.Batch(examinations=[wire.Examination(process=1)]), 1)  # answers that overflowed a batch
    apply_batch(attempts, wire.Batch(ranks=[wire.RankUpdate(process=1, withdrawn=True)]), 2)
    assert next(iter(attempts)).job.ranks[0].gone


def test_a_rank_that_claims_huge_communicators_gets_little_memory_and_is_marked_as_unseen():
    attempts, batch = Attempts(), served.batch("greedy")
    batch.ranks[0].memberships.extend(wire.Membership(number=n, id=n, size=100_000) for n in range(10, 500))
    apply_batch(attempts, batch, 0)
    (attempt,) = attempts
    assert len(attempt.job.member_table) < 300_000
    assert [rank.incomplete for rank in attempt.job.ranks.values()] == [True, False, False]


def test_a_job_that_copies_another_users_run_is_not_that_runs():
    attempts, copy = Attempts(), served.batch("copy")
    copy.ranks[0].identity.MergeFrom(wire.Identity(run="first-0", user="other"))
    for batch in (served.batch("first"), copy):
        apply_batch(attempts, batch, 0)
    assert [attempt.job.key for attempt in attempts if run_digest("first-0") in attempt.runs] == ["first"]


def test_unknown_tables_beside_an_answer_count_against_the_bytes_that_an_inbox_holds():
    attempts, builder = Attempts(), BatchBuilder()
    introduce(builder, 0)
    builder.add_row("paces", reader=1, steps=1)
    batch = builder.build()
    batch.examinations.add(process=1)
    batch.tables.declared["unknown"] = bytes(9 << 20)
    Inbox(attempts).take(batch, 0)
    assert next(iter(attempts)).job.ranks[0].paces, "the batch is still held"
