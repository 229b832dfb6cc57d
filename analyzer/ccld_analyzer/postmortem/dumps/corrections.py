"""Corrects the evidence where dumps mislead: the job may still have run, or a failed operation may look finished.

A dump has no time of its own. A file's time can show that it was written early, but not late, because copies are later.
"""

from typing import NamedTuple

import numpy as np

from ...diagnosis.connectivity import components
from ..collectives import ROOTED, UNKNOWN
from ..evidence import WORLD, Evidence
from .dump import Dump
from .group_history import SHARE_OF_TIMEOUT, GroupHistory
from .merging import histories_by_group

# An operation that was younger than this when its dump was written was running normally.
_IN_FLIGHT_S, _CLOCK_SLACK_S = 0.75, 0.25
# A dump that a timeout triggers is written within this share of the timeout after the call, plus these seconds.
_MAX_SHARE_OF_TIMEOUT, _WRITING_S = 1.1, 5.0
# No rank has more collectives than this in flight when one fails.
_MAX_IN_FLIGHT = 64
_ROUTINE_CALLS = 3  # a group with this many collectives is in regular use
_STILL_RUNNING = (
    "The job was still running when the dumps were taken, so they cannot show a hang. If it hung later, dump every "
    "rank again."
)
_UNPROVEN = (
    "gloo's dumps do not show whether an operation failed or finished. ccld assumes that an operation failed if a "
    "member never entered it. That is wrong if the member's dump was taken before the other dumps."
)
_MIXED_TIMES = "The dumps are not all from the time of the failure."
_NO_TRANSFERS = "gloo's dumps show no sends or receives, no roots, and no groups that are still being created."
_Groups = dict[str, dict[int, GroupHistory]]  # by group name and rank


class _Unmatched(NamedTuple):
    """A collective that has ended on a rank, though another member has not entered it."""

    rank: int
    dump: Dump
    history: GroupHistory
    row: int
    final: bool  # the rank made no call after it

    @property
    def lasted_s(self) -> float | None:
        """An upper bound on the duration of the collective."""
        times = self.history.created_at
        until = times.item(self.row + 1) if self.row + 1 < len(times) else self.dump.written_at
        return until and until - times.item(self.row)

    @property
    def timed_out(self) -> bool:
        timeout_s, written_s = self.history.timeout_s, (self.dump.written_at or 0) - self.history.created_at[self.row]
        spans_s = (self.lasted_s or 0, written_s if len(self.history.numbers) - self.row <= _MAX_IN_FLIGHT else 0)
        return any(
            SHARE_OF_TIMEOUT * timeout_s <= span_s <= _MAX_SHARE_OF_TIMEOUT * timeout_s + _WRITING_S
            for span_s in spans_s
        )


def correct_evidence(dumps: dict[int, Dump], evidence: Evidence) -> None:
    """Reopen failed operations, and detect a job that was still running. Call this after the logs are added."""
    groups = {
        name: histories
        for name, histories in histories_by_group(dumps).items()
        if all(t.numbered for t in histories.values())
    }
    _reopen_aborted(groups)
    failing = evidence.failed_ranks()
    since = {
        rank: min(t.waiting_since for t in dump.histories.values()) for rank, dump in dumps.items() if dump.histories
    }
    ages_s = [(dumps[rank].written_at or np.inf) - at for rank, at in since.items() if at < np.inf]
    unmatched = [
        one for name, histories in groups.items() for one in _unmatched(dumps, evidence, name, histories, bool(ages_s))
    ]
    if ages_s and not failing and all(-_CLOCK_SLACK_S < age_s < _IN_FLIGHT_S for age_s in ages_s):
        evidence.still_running = True
    elif _has_overtaken(evidence, groups) or (unmatched and not _mark_failed(unmatched, dumps, evidence, failing)):
        evidence.still_running, evidence.unsure = not failing, True
    if evidence.still_running or (evidence.unsure and failing):
        evidence.caveats.append(_STILL_RUNNING if evidence.still_running else _MIXED_TIMES)
    if any("" in dump.tables or not all(t.on_gpu for t in dump.histories.values()) for dump in dumps.values()):
        _allow_for_gloo(dumps, evidence, groups)


def _reopen_aborted(groups: _Groups) -> None:
    """Mark as failed the collectives that the watchdog aborted. They look complete, but ran until their timeout."""
    unmatched = [
        (history, lowest)
        for histories in groups.values()
        for lowest in [min(history.position.enqueued or 0 for history in histories.values())]
        for history in histories.values()
        if history.on_gpu and len(history.numbers) and (history.position.completed or 0) > lowest
    ]
    aborted = any(
        history.overdue and (history.position.completed or 0) - lowest <= _MAX_IN_FLIGHT
        for history, lowest in unmatched
    )
    for history, lowest in unmatched if aborted else ():
        _reopen(history, row := history.numbers.searchsorted(lowest, "right").clip(max=len(history.numbers) - 1).item())
        history.position.failed = history.numbers.item(row)


def _has_overtaken(evidence: Evidence, groups: _Groups) -> bool:
    """Return whether a rank has finished a collective that needs a member whose dump shows no such call."""
    for name, histories in groups.items():
        group = evidence.groups[name]
        dumped = {rank: at for rank, at in group.positions.items() if evidence.process(rank).dumped}
        lowest = min(at.enqueued or 0 for at in dumped.values())
        for rank, at in dumped.items() if group.on_gpu else ():
            beyond = range(lowest + 1, min(at.completed or 0, lowest + _MAX_IN_FLIGHT) + 1)
            calls = [histories[rank].call(number) if rank in histories else None for number in beyond]
            # A single unknown call may have had a root, which can finish alone.
            if calls.count(None) > 1 or any(call and call.function not in (*ROOTED, UNKNOWN) for call in calls):
                return True
    return False


def _unmatched(
    dumps: dict[int, Dump], evidence: Evidence, name: str, histories: dict[int, GroupHistory], stuck: bool
) -> list[_Unmatched]:
    group, unmatched = evidence.groups[name], []
    lowest = min(at.enqueued or 0 for rank, at in group.positions.items() if rank in dumps)
    for rank, history in histories.items() if not group.on_gpu else ():
        first, end = history.numbers.searchsorted((lowest, history.position.completed or 0), "right").tolist()
        # A root can run ahead. But if nothing is unfinished anywhere, the last call may have failed without its root.
        rows = (at for at in range(first, end) if history.calls[history.kinds[at]].function not in ROOTED)
        last = len(history.numbers) - 1 if dumps[rank].last_group == name else -1
        if (row := next(rows, last if first <= last < end and not stuck else None)) is not None:
            unmatched.append(_Unmatched(rank, dumps[rank], history, row, row == last))
    return unmatched


def _mark_failed(unmatched: list[_Unmatched], dumps: dict[int, Dump], evidence: Evidence, failing: set[int]) -> bool:
    """Mark the unmatched collectives as failed. Return False instead if their ranks went on normally."""
    near = (one for one in unmatched if len(one.history.numbers) - one.row <= _MAX_IN_FLIGHT)
    proven = any(one.timed_out for one in unmatched) or any(one.rank in failing for one in near)
    if not (proven or all(one.final for one in unmatched)):
        return False
    for one in unmatched:
        _reopen(one.history, one.row)
        one.history.position.failed = one.history.numbers.item(one.row) if proven else None
    if not proven:
        evidence.caveats.append(_UNPROVEN)
        may_have_timed_out = any(
            (one.lasted_s or np.inf) >= SHARE_OF_TIMEOUT * one.history.timeout_s for one in unmatched
        )
        evidence.unsure |= not may_have_timed_out or 2 * len(unmatched) < len(dumps)
    return True


def _reopen(history: GroupHistory, row: int) -> None:
    number = history.numbers.item(row)
    history.position.completed = min(history.position.completed or 0, number - 1)
    history.position.calls[number] = history.calls[history.kinds[row]]


def _allow_for_gloo(dumps: dict[int, Dump], evidence: Evidence, groups: _Groups) -> None:
    """Reopen last calls that may have failed, and mark the ranks if they may wait in unrecorded transfers."""
    evidence.caveats.append(_NO_TRANSFERS)
    missing = max(evidence.world_size or 0, max(dumps) + 1) > len(dumps)
    for name, histories in groups.items():
        group = evidence.groups[name]
        latest = max(history.position.enqueued or 0 for history in histories.values())
        lacks_one = len(histories) < (group.size or 0) if name != WORLD else missing
        odd = len({history.position.calls.get(latest) for history in histories.values()} - {None}) > 1
        for rank, history in histories.items() if (lacks_one or odd) and not group.on_gpu else ():
            # Nothing shows that this rank's last call succeeded.
            if history.position.enqueued == latest and dumps[rank].last_group == name and len(history.numbers):
                _reopen(history, len(history.numbers) - 1)
    subgroups = groups.keys() - {WORLD}
    if _may_use_transfers(dumps, groups) or (missing and subgroups):
        for rank in dumps:
            evidence.process(rank).may_wait_unseen = True


def _may_use_transfers(dumps: dict[int, Dump], groups: _Groups) -> bool:
    """Return whether the job seems to use sends and receives, as a pipeline does. gloo does not record them."""
    if any(history.has_transfers for histories in groups.values() for history in histories.values()):
        return True
    # Other signs are a group with no collectives, and ranks that no group in regular use connects.
    if any(len(dump.statuses.keys() - {0}) < max(dump.statuses, default=0) for dump in dumps.values()):
        return True
    if not (subgroups := groups.keys() - {WORLD}):
        return False
    # Names count up over the whole job, so a gap is a group with no collectives, or one with no dumps.
    if max((int(name) for name in subgroups if name.isdecimal() and len(name) < 8), default=0) > len(subgroups):
        return True
    routine = [
        list(histories)
        for histories in groups.values()
        if max(len(t.numbers) for t in histories.values()) >= _ROUTINE_CALLS
    ]
    edges = np.array([(ranks[0], rank) for ranks in routine for rank in ranks], int).reshape(-1, 2)
    return len(set(components(max(dumps) + 1, *edges.T)[list(dumps)].tolist())) > 1
