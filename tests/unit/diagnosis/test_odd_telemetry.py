"""Slowed jobs whose telemetry is odd. An exception in the slow rules would blind the hang rules too."""

import random
from collections import Counter

import pytest

from ccld_analyzer.ingest.attempts import Attempts
from ccld_analyzer.monitor.ledger import Ledger
from ccld_proto.v1 import telemetry_pb2 as wire
from support.batches import BatchBuilder, apply_batch

GROUPS = ([[0, 1, 2, 3]], [[0, 1], [2, 3], [0, 2], [1, 3]], [[0, 1, 2, 3], [0, 1], [2]], [[0, 2], [1, 3]], [[0], [1]])
TIMES = ("clock_ns", "idle_ns", "longest_operation_ns", "longest_gap_ns")
TOTALS = (*TIMES, "steps", "operations", "overlapping", "gc", "queue", "bytes", "flight", "held", "busy")
MISHAPS = ("reset", "leap", "freeze", "leave", "replace", "die", "silence")


def batches(chance):
    """From second 20, rank 1 or its link is slow. Now and then a mishap befalls one rank, or all."""
    groups, gpu, staged, flows = chance.choice(GROUPS), *(chance.random() < odds for odds in (0.6, 0.3, 0.5))
    late, link, overlap = chance.choice([0, 0.1, 0.3]), chance.choice([1, 1, 8]), chance.choice([0, 80])
    gc, queue = (late * (chance.random() < 0.2) for _ in range(2))
    totals, odd = [Counter() for _ in range(4)], [set() for _ in range(4)]
    for now in range(1, 70):
        mishap, name = chance.choice(MISHAPS) if chance.random() < 0.1 else "", chance.choice(TOTALS)
        victims, batch = chance.choice([[0], [1], range(4)]), BatchBuilder()
        for rank, total in enumerate(totals):
            slow, hit = now > 20 and rank == 1, mishap * (rank in victims)
            idle, transfer = 0.4 + late * slow + chance.random() / 50, 0.03 * (link if now > 20 else 1)
            step = 0.5 + late * (now > 20) + transfer
            grown = [step, idle, step - idle, idle, 1e-8, 8e-8, overlap / 1e9, gc * slow, queue * slow, 0.01]
            grown += [0.03 * (link if slow else 1), 0, step - idle]
            total.update({key: round(by * 1e9) for key, by in zip(TOTALS, grown, strict=True) if key not in odd[rank]})
            total[name] = {"reset": 0, "leap": total[name] + 2 ** chance.choice([31, 40, 58])}.get(hit, total[name])
            odd[rank] ^= {name if hit == "freeze" else hit}
            if "silence" in odd[rank]:
                continue
            update = batch.add_rank(
                process=rank + 1,
                progress=now,
                operations=now,
                steps=total["steps"],
                identity=wire.Identity(job="j", rank=rank, world_size=4),
                liveness=wire.LIVENESS_DEAD if "die" in odd[rank] and now > 50 else wire.LIVENESS_ALIVE,
                collection_ns=total["gc"],
                run_queue_ns=total["queue"],
            )
            batch.add_row("paces", **{key: total[key] for key in TOTALS[:7]})
            sent = {"bytes": total["bytes"], "busy_ns": total["flight"], "held_ns": total["held"]}
            for number, ranks in enumerate([*groups, *[[0, 1, 2, 3]] * staged], 1):
                if "leave" in odd[rank] and number == 1:
                    update.forgotten.extend([1, 101])
                elif rank in ranks:
                    own, place = number + 100 * ("replace" in odd[rank]), ranks.index(rank)
                    update.memberships.add(number=own, id=number, local_rank=place, size=len(ranks), gpu_clock=gpu)
                    if flows:
                        batch.add_row("flows", communicator=own, peer=place ^ 1, clock_ns=total["clock_ns"], **sent)
                    if number > len(groups):
                        batch.add_row("peers", communicator=own, peer=place ^ 1, sends=now)
                        continue
                    row = {"clock_ns": total["clock_ns"], "busy_ns": total["busy"], "idle_ns": total["idle_ns"]}
                    row |= {"step": total["steps"] % 2**32, "duration_ns": int(transfer * 1e9)}
                    batch.add_row("timings", communicator=own, sequence=now, function=1, size=1 << 20, **row)
        yield now, batch.build()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(16))
def test_odd_telemetry_raises_nothing_and_costs_a_share_of_step_time(seed):
    attempts, ledgers = Attempts(), {}
    for now, batch in batches(random.Random(seed)):
        apply_batch(attempts, batch, now)
        for attempt in attempts:
            ledger = ledgers.setdefault(attempt, Ledger(attempt.job, attempt.launch))
            for diagnosis in ledger.review(now, 1e9 + now, ended=False):
                assert diagnosis.slowdown is None or 0 <= diagnosis.slowdown <= 1, diagnosis.summary
