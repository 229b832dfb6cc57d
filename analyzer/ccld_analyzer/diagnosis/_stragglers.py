"""A rank that is clearly late, again and again.

Over the same stretch of operations, the late rank waits least and spends longest outside any operation. The second
half clears a rank that is late only because it was kept waiting in another communicator.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..state._history import Timing
from ..state._job import STALE_AFTER_S, Communicator, Job, Member
from . import _peers
from ._finding import Finding, listed, located, numbers, stack_command

# The share of the job's time that makes a straggler clear, and under which a stretch does not count as late.
CLEAR_SHARE = 0.15
LATE_SHARE = 0.08
# The least length of a stretch. The longer evens out noise, and longer still would take checkpoints for slowness.
_STRETCHES_S = (0.5, 2.0)
# Stretches, how many may be on time, and the least mean lateness in standard errors. Ranks that draw uneven work at
# random pass each row less than once in 10,000 tries.
_TESTS = ((5, 0, 25.0), (8, 0, 9.0), (16, 1, 7.0), (32, 3, 7.0))
_LASTING_S = 4.0  # anything shorter is a hiccup
_STRETCHES_TO_STAY_LATE = 6
# A job that stepped its optimizer this lately is judged over whole steps: within one, uneven work looks just the same.
_STEPPING_S = 600.0


@dataclass(frozen=True)
class _Lateness:
    member: Member
    share: float
    late: int  # stretches, of those tested
    tested: int
    span_s: float
    own: tuple[float, float]  # seconds inside this communicator's operations, and outside all
    usual: tuple[float, float]
    onset: int
    since: float


def find_stragglers(job: Job, now: float, known: frozenset[int]) -> list[Finding]:
    """A rank in `known` stays a straggler on weaker evidence than it took to become one."""
    pipeline_of = _peers.pipelines(job, now)
    worst: dict[tuple[int, bool], _Lateness] = {}
    for communicator in job.communicators.values():
        if not _peers.do_the_same_work(communicator, pipeline_of):
            continue
        for lateness in _late_members(communicator, now, known):
            since = now - lateness.span_s / 2
            if not _peers.waits_on_other_clock(lateness.member, now - lateness.span_s):
                key = lateness.member.rank.number, not _peers.may_wait_unseen(lateness.member, since)
                worst[key] = max(worst.get(key, lateness), lateness, key=lambda lateness: lateness.share)
    certain = [lateness for (_, seen), lateness in worst.items() if seen]
    return [_finding(certain or list(worst.values()), convicted=bool(certain))] if worst else []


def _late_members(communicator: Communicator, now: float, known: frozenset[int]) -> list[_Lateness]:
    members = list(communicator.members.values())
    shared = set(members[0].timings).intersection(*(member.timings for member in members[1:]))
    points = [members[0].timings[sequence] for sequence in sorted(shared, reverse=True)]
    stepping = now - members[0].rank.stepped_at < _STEPPING_S
    for least_s in _STRETCHES_S:
        bounds = list(_bounds(points, least_s, stepping))[: _TESTS[-1][0] + 1]
        if len(bounds) <= _TESTS[0][0]:
            break
        longest_s = max(np.diff([-bound.clock_ns / 1e9 for bound in bounds]))
        if now - bounds[0].heard_at > STALE_AFTER_S + longest_s:
            break
        # Only the shortest stretches keep a straggler: longer ones would remember it long after it has recovered.
        late = list(_test(members, bounds, known if least_s == _STRETCHES_S[0] else frozenset()))
        # Where half of the ranks are slow, the others are fast.
        if late and (2 * len(late) < len(members) or len(members) == 2):
            return late
    return []


def _bounds(points: list[Timing], least_s: float, stepping: bool) -> Iterator[Timing]:
    """The ends of stretches, newest first."""
    last = None
    for point in points:
        if last is None or (
            last.clock_ns - point.clock_ns >= least_s * 1e9 and (point.step != last.step or not stepping)
        ):
            last = point
            yield point


def _test(members: list[Member], bounds: list[Timing], known: frozenset[int]) -> Iterator[_Lateness]:
    # A GPU's clock is too large for a float to keep its nanoseconds, so subtract first.
    totals = np.array([[member.timings[bound.sequence][1:4] for bound in bounds] for member in members], np.uint64)
    elapsed, busy, idle = (totals[:, :-1] - totals[:, 1:]).astype(np.int64).transpose(2, 0, 1) / 1e9
    middle = (len(members) - 1) // 2
    usual_busy, usual_idle = np.sort(busy, axis=0)[-1 - middle], np.sort(idle, axis=0)[middle]
    shares = np.minimum(usual_busy - busy, idle - usual_idle) / np.maximum(elapsed.max(axis=0), 1e-9)
    # Ranks that have run out of data, as under DDP's join, only wait. Those that still train are not late.
    stepped = np.diff([[member.timings[bound.sequence].step for bound in bounds] for member in members]) != 0
    shares[:, ~np.sort(stepped, axis=0)[middle] & stepped.any(axis=0)] = 0
    for index in np.flatnonzero((shares[:, :3] >= LATE_SHARE).any(axis=1)):
        member, share = members[index], shares[index]
        count = _stretches_proving_late(share, elapsed[index])
        if not count and member.rank.number in known and np.median(share[:_STRETCHES_TO_STAY_LATE]) >= LATE_SHARE:
            count = min(_STRETCHES_TO_STAY_LATE, len(share))
        if not count:
            continue
        on_time = np.flatnonzero((share[:-1] < LATE_SHARE) & (share[1:] < LATE_SHARE))
        onset = bounds[on_time[0] if len(on_time) else len(share) - int(share[-1] < LATE_SHARE)]
        yield _Lateness(
            member=member,
            share=min(float(np.median(share[:count])), 1.0),
            late=int((share[:count] >= LATE_SHARE).sum()),
            tested=count,
            span_s=float(elapsed[index, :count].sum()),
            own=(float(busy[index, :count].sum()), float(idle[index, :count].sum())),
            usual=(float(usual_busy[:count].sum()), float(usual_idle[:count].sum())),
            onset=onset.sequence + 1,
            since=bounds[0].heard_at - (bounds[0].clock_ns - onset.clock_ns) / 1e9,
        )


def _stretches_proving_late(share: NDArray[Any], elapsed: NDArray[Any]) -> int:
    for count, excused, errors in _TESTS:
        tested = share[:count]
        if len(tested) == count and elapsed[:count].sum() >= _LASTING_S and (tested < LATE_SHARE).sum() <= excused:
            mean = tested.mean()
            if mean >= CLEAR_SHARE and mean >= errors * tested.std(ddof=1) / count**0.5:
                return count
    return 0


def _finding(late: list[_Lateness], *, convicted: bool) -> Finding:
    worst = max(late, key=lambda lateness: lateness.share)
    first = min(late, key=lambda lateness: lateness.since)
    ranks = [lateness.member.rank for lateness in late]
    rank, communicator = worst.member.rank, worst.member.communicator
    waiting = {other.rank for lateness in late for other in lateness.member.communicator.members.values()} - set(ranks)
    own_busy, own_idle = worst.own
    usual_busy, usual_idle = worst.usual
    doubt = "Perhaps: it also runs operations whose time ccld cannot see"
    return Finding(
        kind="computation_slow",
        cause="straggler",
        severity="warning",
        remedy="investigate",
        anchor=f"{first.member.communicator.id:x}:late:{first.onset}",
        since=first.since,
        culprits=numbers(ranks) if convicted else (),
        suspects=() if convicted else numbers(ranks),
        waiting=numbers(waiting),
        communicator=communicator.label,
        slowdown=round(worst.share, 3),
        summary=f"{located(ranks)} {'is' if len(ranks) == 1 else 'are'} late for the operations of "
        f"{communicator.label}, which costs {worst.share:.0%} of step time.",
        evidence=(
            f"In the last {worst.span_s:.1f} s, rank {rank.number} spent {own_idle:.1f} s outside communication, "
            f"and its peers {usual_idle:.1f} s.",
            f"It spent {own_busy:.1f} s in {communicator.label}, where its peers waited {usual_busy:.1f} s.",
        ),
        path=(
            f"Does a rank wait less than its peers? Yes: {listed(ranks)}, by {worst.share:.0%} of the time "
            f"(clear from {CLEAR_SHARE:.0%}).",
            f"Is that lasting? Yes: in {worst.late} of the last {worst.tested} stretches.",
            f"Was it kept waiting in another communicator? {'No' if convicted else doubt}.",
        ),
        action=f"See where its time goes: {stack_command([rank], 'top')}. Check its input pipeline, its GPU's clocks "
        "and what else runs on the host.",
    )
