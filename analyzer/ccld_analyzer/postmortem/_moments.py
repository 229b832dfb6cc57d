"""What dumps leave open: whether they show one moment, and whether gloo's operations ended well.

A dump has no time of its own. A file's time can show that it was written early, but not late, since copies are later.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from ..diagnosis.connectivity import components
from ._calls import ROOTED, UNKNOWN
from ._dump import Dump
from ._dumps import tracks_by_group
from ._evidence import WORLD, Evidence
from ._track import SHARE_OF_TIMEOUT, Track

# An operation that was younger than this when its dump was written was only in flight.
_IN_FLIGHT_S, _CLOCK_SLACK_S = 0.75, 0.25
# A dump that is written on a timeout comes this soon after it, in shares of the timeout and in seconds.
_LATEST, _WRITING_S = 1.1, 5.0
# No rank has more collectives than this in flight when one fails.
_MOST_IN_FLIGHT = 64
_ROUTINE_CALLS = 3
_MOVING = (
    "The job was still running when the dumps were taken, so they cannot show a hang. If it hung later, dump every "
    "rank again."
)
_UNPROVEN = (
    "gloo marks an operation that failed as it does one that finished. One that a member never entered is taken to "
    "have failed, which is wrong if that member's dump was taken before the others'."
)
_NO_TRANSFERS = "gloo's dumps show no sends or receives, no roots, and no groups that are still being created."


class _Lead(NamedTuple):
    """A collective that has ended on a rank, though another member has not entered it."""

    rank: int
    dump: Dump
    track: Track
    place: int
    final: bool  # the rank made no call after it

    @property
    def lasted_s(self) -> float | None:
        """At most."""
        times = self.track.created_at
        until = times.item(self.place + 1) if self.place + 1 < len(times) else self.dump.written_at
        return until and until - times.item(self.place)

    @property
    def timed_out(self) -> bool:
        timeout_s, written_s = self.track.timeout_s, (self.dump.written_at or 0) - self.track.created_at[self.place]
        spans_s = (self.lasted_s or 0, written_s if len(self.track.numbers) - self.place <= _MOST_IN_FLIGHT else 0)
        return any(SHARE_OF_TIMEOUT * timeout_s <= span_s <= _LATEST * timeout_s + _WRITING_S for span_s in spans_s)


def weigh(dumps: dict[int, Dump], evidence: Evidence) -> None:
    """Comes after the logs, which may say who failed."""
    groups = {
        name: tracks for name, tracks in tracks_by_group(dumps).items() if all(t.numbered for t in tracks.values())
    }
    _reopen_aborted(groups)
    failing = {rank for g in evidence.groups.values() for rank, at in g.positions.items() if at.failed is not None}
    since = {rank: min(t.waiting_since for t in dump.tracks.values()) for rank, dump in dumps.items() if dump.tracks}
    ages_s = [(dumps[rank].written_at or np.inf) - at for rank, at in since.items() if at < np.inf]
    leads = [lead for name, tracks in groups.items() for lead in _leads(dumps, evidence, name, tracks, bool(ages_s))]
    if ages_s and not failing and all(-_CLOCK_SLACK_S < age_s < _IN_FLIGHT_S for age_s in ages_s):
        evidence.moving = True
    elif _has_overtaken(evidence, groups) or (leads and not _fail(leads, dumps, evidence, failing)):
        evidence.moving, evidence.unsure = not failing, True
    if evidence.moving or (evidence.unsure and failing):
        evidence.caveats += [_MOVING] if evidence.moving else ["The dumps are not all from the time of the failure."]
    if any("" in dump.tables or not all(t.on_gpu for t in dump.tracks.values()) for dump in dumps.values()):
        _allow_for_gloo(dumps, evidence, groups)


def _reopen_aborted(groups: dict[str, dict[int, Track]]) -> None:
    """A kernel that the watchdog has aborted looks complete. But it lacked a member, and took until its timeout."""
    leads = [
        (track, least)
        for tracks in groups.values()
        for least in [min(track.position.enqueued or 0 for track in tracks.values())]
        for track in tracks.values()
        if track.on_gpu and len(track.numbers) and (track.position.completed or 0) > least
    ]
    aborted = any(
        track.overdue and (track.position.completed or 0) - least <= _MOST_IN_FLIGHT for track, least in leads
    )
    for track, least in leads if aborted else ():
        _reopen(track, place := track.numbers.searchsorted(least, "right").clip(max=len(track.numbers) - 1).item())
        track.position.failed = track.numbers.item(place)


def _has_overtaken(evidence: Evidence, groups: dict[str, dict[int, Track]]) -> bool:
    """A GPU has finished a collective that another had not submitted, and that it could not finish alone."""
    for name, tracks in groups.items():
        group = evidence.groups[name]
        dumped = {rank: at for rank, at in group.positions.items() if evidence.process(rank).dumped}
        least = min(at.enqueued or 0 for at in dumped.values())
        for rank, at in dumped.items() if group.on_gpu else ():
            beyond = range(least + 1, min(at.completed or 0, least + _MOST_IN_FLIGHT) + 1)
            calls = [tracks[rank].call(number) if rank in tracks else None for number in beyond]
            # One call of which nothing is known may have had a root.
            if calls.count(None) > 1 or any(call and call.function not in (*ROOTED, UNKNOWN) for call in calls):
                return True
    return False


def _leads(dumps: dict[int, Dump], evidence: Evidence, name: str, tracks: dict[int, Track], stuck: bool) -> list[_Lead]:
    group, leads = evidence.groups[name], []
    least = min(at.enqueued or 0 for rank, at in group.positions.items() if rank in dumps)
    for rank, track in tracks.items() if not group.on_gpu else ():
        first, end = track.numbers.searchsorted((least, track.position.completed or 0), "right").tolist()
        # A root runs ahead. But with no operation unfinished anywhere, the last may be one that lacked its root.
        places = (at for at in range(first, end) if track.calls[track.kinds[at]].function not in ROOTED)
        last = len(track.numbers) - 1 if dumps[rank].last_group == name else -1
        if (place := next(places, last if first <= last < end and not stuck else None)) is not None:
            leads.append(_Lead(rank, dumps[rank], track, place, place == last))
    return leads


def _fail(leads: list[_Lead], dumps: dict[int, Dump], evidence: Evidence, failing: set[int]) -> bool:
    """Takes those operations to have failed, unless the ranks went on as if they had not."""
    near = (lead for lead in leads if len(lead.track.numbers) - lead.place <= _MOST_IN_FLIGHT)
    proven = any(lead.timed_out for lead in leads) or any(lead.rank in failing for lead in near)
    if not (proven or all(lead.final for lead in leads)):
        return False
    for lead in leads:
        _reopen(lead.track, lead.place)
        lead.track.position.failed = lead.track.numbers.item(lead.place) if proven else None
    if not proven:
        evidence.caveats.append(_UNPROVEN)
        may_have_timed_out = any((lead.lasted_s or np.inf) >= SHARE_OF_TIMEOUT * lead.track.timeout_s for lead in leads)
        evidence.unsure |= not may_have_timed_out or 2 * len(leads) < len(dumps)
    return True


def _reopen(track: Track, place: int) -> None:
    number = track.numbers.item(place)
    track.position.completed = min(track.position.completed or 0, number - 1)
    track.position.calls[number] = track.calls[track.kinds[place]]


def _allow_for_gloo(dumps: dict[int, Dump], evidence: Evidence, groups: dict[str, dict[int, Track]]) -> None:
    evidence.caveats.append(_NO_TRANSFERS)
    missing = max(evidence.world_size or 0, max(dumps) + 1) > len(dumps)
    for name, tracks in groups.items():
        group = evidence.groups[name]
        latest = max(track.position.enqueued or 0 for track in tracks.values())
        lacks_one = len(tracks) < (group.size or 0) if name != WORLD else missing
        odd = len({track.position.calls.get(latest) for track in tracks.values()} - {None}) > 1
        for rank, track in tracks.items() if (lacks_one or odd) and not group.on_gpu else ():
            # Nothing shows that its last call ended well.
            if track.position.enqueued == latest and dumps[rank].last_group == name and len(track.numbers):
                _reopen(track, len(track.numbers) - 1)
    subgroups = groups.keys() - {WORLD}
    if _may_exchange(dumps, groups) or (missing and subgroups):
        for rank in dumps:
            evidence.process(rank).hides_waits = True


def _may_exchange(dumps: dict[int, Dump], groups: dict[str, dict[int, Track]]) -> bool:
    """Whether the job looks like one that sends and receives, as a pipeline does."""
    if any(track.exchanges for tracks in groups.values() for track in tracks.values()):
        return True
    # A group in which no collective is made, or ranks that no routine collective connects.
    if any(len(dump.statuses.keys() - {0}) < max(dump.statuses, default=0) for dump in dumps.values()):
        return True
    if not (subgroups := groups.keys() - {WORLD}):
        return False
    # Names count up over the whole job, so a gap is such a group, or one whose members left no dump.
    if max((int(name) for name in subgroups if name.isdecimal() and len(name) < 8), default=0) > len(subgroups):
        return True
    routine = [
        list(tracks) for tracks in groups.values() if max(len(t.numbers) for t in tracks.values()) >= _ROUTINE_CALLS
    ]
    edges = np.array([(ranks[0], rank) for ranks in routine for rank in ranks], int).reshape(-1, 2)
    return len(Counter(components(max(dumps) + 1, *edges.T)[list(dumps)].tolist())) > 1
