"""Adds to a hang's finding where in the code its ranks are, and what they wait for there."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from ...schema.verdicts import Verdict
from ...state.job import Job
from ...state.ranks import STALE_AFTER_S, Rank
from ..finding import MAX_PLACES, MAX_RANKS_OF_A_PLACE, Finding, Where, numbers
from ..places import place_of
from ..wording import listed

# The ranks' own code keeps them from their next call.
_HELD_UP = (Verdict.STALLED, Verdict.BUSY, Verdict.NEVER_JOINED, Verdict.ALL_STALLED)
# The ranks are still at the place that the verdict is about. After a mismatch or a death they need not be.
_STILL_THERE = (*_HELD_UP, Verdict.FROZEN, Verdict.DEVICE_STALLED, Verdict.LATE_UNKNOWN, Verdict.DEADLOCK)
_WAITS_NAMED = 2


def with_whereabouts(job: Job, finding: Finding, named: list[Rank]) -> Finding:
    """Fill in a finding's `where` from the stacks of its named ranks, or of all ranks if all have stalled."""
    if finding.verdict not in _STILL_THERE:
        return finding
    ranks: Iterable[Rank] = named
    if finding.verdict is Verdict.ALL_STALLED:
        ranks = (job.latecomers | job.ranks).values()
    stuck, waiting, awaited = (defaultdict[str, list[Rank]](list) for _ in range(3))
    for rank in ranks:
        if place := place_of(rank.examination):
            stuck[place.frame].append(rank)
            waiting[place.chain[0]].append(rank)
            if place.waits_for and finding.verdict in _HELD_UP:
                awaited[place.waits_for].append(rank)
    # A worker's frame tells more than the frame in which its rank waits for it.
    places = _by_size(stuck) + [(frame, there) for frame, there in _by_size(waiting) if frame not in stuck]
    where = tuple(
        Where(frame, numbers(there)[:MAX_RANKS_OF_A_PLACE], on_cpu=all(map(_burns_a_core, there)) or None)
        for frame, there in places[:MAX_PLACES]
    )
    waits = "".join(_wait_in_words(what, there) for what, there in _by_size(awaited)[:_WAITS_NAMED])
    return replace(finding, where=finding.where or where, summary=finding.summary + waits)


def _burns_a_core(rank: Rank) -> bool:
    """Return whether the training thread is known to run. Agents do not report that a thread sleeps."""
    found, place = rank.examination, place_of(rank.examination)
    running = found and (found.polls or (found.computing and found.computed_s_ago <= STALE_AFTER_S))
    return bool(running and place and not place.awaited)


def _by_size(groups: dict[str, list[Rank]]) -> list[tuple[str, list[Rank]]]:
    return sorted(groups.items(), key=lambda group: (-len(group[1]), group[0]))


def _wait_in_words(what: str, ranks: list[Rank]) -> str:
    who = f"Each of {listed(ranks)}" if len(ranks) > 1 else listed(ranks).capitalize()
    return f" {who} is waiting for {what}."
