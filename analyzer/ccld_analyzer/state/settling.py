"""Takes in members' timings and hashes, and draws the consequences of each point that all members have reported."""

import numpy as np

from .agreement import diverge
from .columns import Column, run_starts
from .history import Cohort
from .job import Job
from .members import NO_CALL, Condition
from .points import Points, growth
from .ranks import STEPPING_S


def add_timings(job: Job, members: Column, sequences: Column, timings: Column) -> None:
    """`members` are rows. `timings` has a row for each field of Timing."""
    job.timings.add(job.member_table.communicator[members], job.member_table.local_rank[members], sequences, timings)


def add_marks(job: Job, members: Column, calls: Column, hashes: Column) -> None:
    table, communicators = job.member_table, job.member_table.communicator[members]
    news = (calls > job.communicator_table.compared[communicators]) & (hashes != 0)  # an older agent sends none
    news &= table.condition[members] & int(Condition.CAPTURED) == 0
    job.marks.add(communicators[news], table.local_rank[members[news]], calls[news], hashes[None, news])


def settle(job: Job, now: float) -> None:
    job.sweep()
    job.pause.note(job.rank_table, now)
    if spoiled := job.pause.distorts_timing(now):
        _forget_times_under_way(job)
    job.plans.settle(job.rank_table, now)
    table = job.communicator_table
    _note_leads(job, now)
    before = table.compared.copy()
    for points in job.marks.complete(table.compared, table.size, table.present):
        _compare(job, points, before, now)
    np.maximum.at(table.contested, *job.first_seen.contested(table.compared))
    for points in job.timings.complete(table.sampled, table.size, table.present):
        # Of the members, only one may still be stepping. Row -1 stands for a member that is not known.
        by_rank = np.append(now - job.rank_table.stepped_at < STEPPING_S, False)
        stepping = table.over(np.logical_or, by_rank.take(job.member_table.rank))
        if not spoiled:
            add_points(job, points, now, stepping[points.communicators])
    for points in job.accounts.samples.complete(table.accounted, table.size, table.present):
        kinds, durations_s, exposed_s = points.values
        job.accounts.add_least(points.communicators, kinds[0].astype(int), durations_s.min(0), exposed_s.min(0))


def _forget_times_under_way(job: Job) -> None:
    """Keeps a pause out of every comparison of times. Closed stretches stay, and running totals start afresh."""
    for cohort in job.communicator_table.cohorts.values():
        cohort.abandon_stretches()
    for series in (job.rank_table.paces, job.rank_table.usage, job.flow_table.readings):
        series.count[:] = 0
    job.plans.pass_over_steps()


def _note_leads(job: Job, now: float) -> None:
    table, members, ranks = job.communicator_table, job.member_table, job.rank_table
    followed, resting = table.conditions_seen & int(Condition.FOLLOWED) != 0, ranks.resting & ~ranks.gone
    if not (followed.any() and resting.any()):
        table.led_since[:] = np.inf
        return
    counted = np.append(resting, False).take(members.rank) & ~members.has(Condition.CLOSED | Condition.CAPTURED)
    fewest = table.over(np.minimum, np.where(counted, members.calls, NO_CALL))
    led = followed & (fewest < table.over(np.maximum, members.calls))
    since = np.where(fewest == table.led_from, np.minimum(table.led_since, now), now)
    table.led_from[:], table.led_since[:] = fewest, np.where(led, since, np.inf)


def add_points(job: Job, points: Points, now: float, stepping: Column | bool) -> None:
    """`stepping`: whether each point's communicator has a member that steps an optimizer."""
    table, size, communicators = job.communicator_table, points.values.shape[1], points.communicators
    if size not in table.cohorts:
        table.cohorts[size] = Cohort(size)
    cohort = table.cohorts[size]
    if len(new := communicators[run_starts(communicators) & (table.history[communicators] < 0)]):
        table.history[new] = cohort.admit(new)
    cohort.add(table.history[communicators], points, np.broadcast_to(stepping, len(communicators)), now)


def _compare(job: Job, points: Points, before: Column, now: float) -> None:
    table, (hashes,), starts = job.communicator_table, points.values, run_starts(points.communicators)
    firsts = np.flatnonzero(starts)
    members = table.first[points.communicators[firsts]] + np.arange(len(hashes))[:, None]
    grown = growth(hashes, firsts, job.member_table.hash[members])
    job.member_table.hash[members] = hashes[:, np.append(firsts[1:], len(starts)) - 1]
    for place in np.flatnonzero((grown != grown[0]).any(axis=0)).tolist():
        communicator = table.views[points.communicators[place]]
        after = before.item(communicator.row) if starts[place] else points.numbers.item(place - 1)
        table.diverged[communicator.row] = True
        if found := diverge(communicator.divergences, after, points.numbers.item(place), grown[:, place], now):
            for side in found.sides:
                if speaker := communicator.members.get(side[0]):
                    found.learn(side[0], speaker.last_calls.values(), answer=False)
