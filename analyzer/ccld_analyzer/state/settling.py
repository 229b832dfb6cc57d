"""Queues members' timings and hashes, and updates a job once all members have reported the same operation."""

import numpy as np

from .agreement import diverge
from .columns import Column, run_starts
from .history import Cohort
from .job import Job
from .members import NO_CALL, Condition
from .points import Points, growth
from .ranks import STEPPING_S


def add_timings(job: Job, members: Column, sequences: Column, timings: Column) -> None:
    """Queue timings until `settle`. `members` has members' rows, and `timings` a row for each field of Timing."""
    job.timings.add(job.member_table.communicator[members], job.member_table.local_rank[members], sequences, timings)


def add_marks(job: Job, members: Column, calls: Column, hashes: Column) -> None:
    table, communicators = job.member_table, job.member_table.communicator[members]
    new = (calls > job.communicator_table.compared[communicators]) & (hashes != 0)  # a hash of 0 is unknown
    new &= table.condition[members] & int(Condition.CAPTURED) == 0
    job.marks.add(communicators[new], table.local_rank[members[new]], calls[new], hashes[None, new])


def settle(job: Job, now: float) -> None:
    """Process everything queued since the last call: compare hashes, and extend the histories and time accounts."""
    job.sweep()
    job.pause.note(job.rank_table, now)
    if distorted := job.pause.distorts_timing(now):
        _discard_open_timings(job)
    job.plans.settle(job.rank_table, now)
    table = job.communicator_table
    _note_leads(job, now)
    before = table.compared.copy()
    for points in job.marks.complete(table.compared, table.size, table.present):
        _compare(job, points, before, now)
    np.maximum.at(table.contested, *job.first_seen.contested(table.compared))
    for points in job.timings.complete(table.sampled, table.size, table.present):
        # One stepping member is enough, because the others may have stopped. Row -1 stands for an unknown member.
        by_rank = np.append(now - job.rank_table.stepped_at < STEPPING_S, False)
        stepping = table.over(np.logical_or, by_rank.take(job.member_table.rank))
        if not distorted:
            add_points(job, points, now, stepping[points.communicators])
    for points in job.accounts.samples.complete(table.accounted, table.size, table.present):
        kinds, durations_s, exposed_s = points.values
        job.accounts.add_least(points.communicators, kinds[0].astype(int), durations_s.min(0), exposed_s.min(0))


def _discard_open_timings(job: Job) -> None:
    """Keep a pause out of every comparison of times. Closed windows stay, and running totals restart."""
    for cohort in job.communicator_table.cohorts.values():
        cohort.abandon_windows()
    for series in (job.rank_table.paces, job.rank_table.usage, job.flow_table.readings):
        series.count[:] = 0
    job.plans.skip_planned_steps()


def _note_leads(job: Job, now: float) -> None:
    """Record since when some member has been ahead of a quiet one, in each communicator that the hook tracks."""
    table, members, ranks = job.communicator_table, job.member_table, job.rank_table
    followed, quiet = table.conditions_seen & int(Condition.FOLLOWED) != 0, ranks.is_quiet & ~ranks.gone
    if not (followed.any() and quiet.any()):
        table.led_since[:] = np.inf
        return
    counted = np.append(quiet, False).take(members.rank)
    counted &= ~members.has(Condition.CLOSED | Condition.CAPTURED | Condition.BACKGROUND)
    fewest = table.over(np.minimum, np.where(counted, members.calls, NO_CALL))
    led = followed & (fewest < table.over(np.maximum, members.calls))
    since = np.where(fewest == table.led_from, np.minimum(table.led_since, now), now)
    table.led_from[:], table.led_since[:] = fewest, np.where(led, since, np.inf)


def add_points(job: Job, points: Points, now: float, stepping: Column | bool) -> None:
    """Add points to their communicators' histories. `stepping` says whether some member steps an optimizer."""
    table, size, communicators = job.communicator_table, points.values.shape[1], points.communicators
    if size not in table.cohorts:
        table.cohorts[size] = Cohort(size)
    cohort = table.cohorts[size]
    if len(new := communicators[run_starts(communicators) & (table.history[communicators] < 0)]):
        table.history[new] = cohort.admit(new)
    cohort.add(table.history[communicators], points, np.broadcast_to(stepping, len(communicators)), now)


def _compare(job: Job, points: Points, before: Column, now: float) -> None:
    """Compare members' hashes at these points, and record a divergence wherever they grew differently."""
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
                if first_member := communicator.members.get(side[0]):
                    found.learn(side[0], first_member.last_calls.values(), answer=False)
