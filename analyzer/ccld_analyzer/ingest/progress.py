"""Applies the table of ranks: each rank's progress, and whether it is alive."""

import math

import numpy as np

from ccld_proto import tables as layout
from ccld_proto.tables import Rows
from ccld_proto.v1 import telemetry_pb2 as wire

from ..state.columns import Column
from ..state.ranks import STALE_AFTER_S, Ending, Liveness, Rank, Ranks
from .attempts import Attempt

_READINGS_KEPT = 64
_LARGEST_COUNT = 2**62
_IN_TRANSIT_S = 1.0  # the previous batch may have taken this long to arrive
LIVENESS = np.full(256, int(Liveness.ALIVE), np.int8)
LIVENESS[[wire.LIVENESS_STOPPED, wire.LIVENESS_DEAD]] = Liveness.STOPPED, Liveness.DEAD
_ENDINGS = {wire.Ending.Value(f"ENDING_{ending.name}"): ending for ending in Ending if ending is not Ending.ABRUPT}


def counts(reported: Rows) -> Column:
    """Return counters as signed integers, capped so that two can be added. Only a forged ring reaches the cap."""
    return np.asarray(np.minimum(reported, _LARGEST_COUNT).view(np.int64))


def is_latest(ranks: Ranks, rows: Column, reported: Rows) -> Column:
    """Return a mask of the rows that are the latest report on their rank. Of two agents on one ring, one may lag."""
    progress, dead = counts(reported["progress"]), reported["liveness"] == wire.LIVENESS_DEAD
    valid = np.flatnonzero((progress >= ranks.progress[rows]) & (dead | ~ranks.dead[rows]))
    valid = valid[np.lexsort((progress[valid], dead[valid]))]
    latest = np.full(len(ranks), -1)
    latest[rows[valid]] = valid
    return np.asarray(latest[rows] == np.arange(len(rows)))


def apply_progress(attempt: Attempt, rows: Column, reported: Rows, at: Column, sent_at: Column) -> None:
    """Apply one report for each rank in `rows`. `at` and `sent_at` say when each was received and sent."""
    ranks, flags = attempt.job.rank_table, reported["flags"].copy()
    attempt.received_at = max(attempt.received_at, at.max().item())
    progress, liveness = counts(reported["progress"]), LIVENESS[reported["liveness"]]
    quiet_s, liveness_s = reported["quiet_ns"] / 1e9, reported["liveness_ns"] / 1e9
    report_gap_s = at - ranks.received_at[rows]
    moved, dead = progress != ranks.progress[rows], liveness == int(Liveness.DEAD)
    _end_standstills(ranks, rows[moved], dead[moved])
    # The rank's agent may have been paused too, and then reports the pause only after it has ended.
    resumed = (flags & layout.RESUMED != 0) & (liveness_s <= report_gap_s + _IN_TRANSIT_S)
    resumed &= ~dead | (~ranks.dead[rows] & (report_gap_s > STALE_AFTER_S))  # or it died as it resumed
    resumed = (resumed | ranks.stopped[rows]) & (liveness != int(Liveness.STOPPED))
    ranks.resumed_at[rows[resumed]], ranks.own_agent[rows] = at[resumed], flags & layout.OWN_AGENT
    # A restarted agent counts the quiet time from zero again.
    is_fresh = moved | resumed | ranks.stopped[rows]
    ranks.quiet_s[rows] = np.where(is_fresh, quiet_s, np.maximum(quiet_s, ranks.quiet_s[rows]))
    # Date a death again once its exit status is known: an agent that did not see it may have reported first.
    has_status = (reported["signal"] > 0) | (flags & layout.HAS_EXIT_CODE > 0)
    dated = (liveness != ranks.liveness[rows]) | (dead & has_status)
    ranks.liveness_at[rows[dated]] = (sent_at - liveness_s)[dated]
    steps = counts(reported["steps"])
    stepped = steps != ranks.steps[rows]
    ranks.stepped_at[rows[stepped]] = at[stepped]
    ranks.progress[rows], ranks.steps[rows] = progress, steps
    ranks.liveness[rows], ranks.received_at[rows] = liveness, at
    ranks.operations[rows], ranks.joins[rows] = counts(reported["operations"]), counts(reported["joins"])
    ranks.joining[rows], ranks.calling[rows] = flags & layout.JOINING, flags & layout.CALLING
    ranks.finished[rows], ranks.transport_failed[rows] = flags & layout.FINISHED, flags & layout.TRANSPORT_FAILED
    ranks.bypasses[rows], ranks.timed_out[rows] = flags & layout.BYPASSES, flags & layout.TIMED_OUT
    ranks.connects_unseen[rows] = flags & layout.CONNECTS_UNSEEN
    ranks.incomplete[rows] = (flags & layout.INCOMPLETE) | ranks.overflowed[rows]
    for place in np.flatnonzero(dead | (reported["ending"] != ranks.ending[rows])).tolist():
        _apply_ending(ranks.views[rows[place]], reported[place])
    if dead.any():
        attempt.first_death_at = min(attempt.first_death_at or math.inf, ranks.liveness_at[rows[dead]].min().item())
    _apply_readings(ranks, rows, np.array([counts(reported[name]) for name in ("first", "end", "dropped")]).T)


def _end_standstills(ranks: Ranks, rows: Column, dead: Column) -> None:
    """For ranks that have just made progress: record how long they paused, and drop their pending operations."""
    paused = rows[(ranks.progress[rows] >= 0) & ~ranks.joining[rows] & ~ranks.stopped[rows]]
    ranks.pauses.append(paused, np.array([ranks.quiet_s[paused] + 1, ranks.steps[paused]]).T)
    was_quiet = ranks.is_quiet[rows]
    for rank, died in zip(ranks.at(rows[was_quiet]), dead[was_quiet].tolist(), strict=True):
        rank.pending_rows = rank.active_rows = b""
        rank.survey, rank.examination = None, rank.examination if died else None
    ranks.is_quiet[rows] = False


def _apply_ending(rank: Rank, reported: Rows) -> None:
    rank.table.ending[rank.row] = reported["ending"]
    rank.ending = _ENDINGS.get(int(reported["ending"]), Ending.ABRUPT)
    if rank.dead and (reported["signal"] or reported["flags"] & layout.HAS_EXIT_CODE):
        rank.signal = int(reported["signal"])
        rank.exit_code = None if rank.signal else int(reported["exit_code"])
    if rank.dead and rank.exception and rank.ending is not Ending.SIGNAL and rank.exit_code != 0:
        rank.ending = Ending.EXCEPTION  # it was caught to set an exit status, or was still in flight
    elif rank.ending is Ending.ABRUPT and rank.exit_code == 0:
        rank.ending = Ending.EXIT


def _apply_readings(ranks: Ranks, rows: Column, reported: Column) -> None:
    """Count the ring records of each rank that no agent read. Each agent reports its first, end and dropped count."""
    known = ranks.reading[rows]
    same_agent, grown = reported[:, 0] == known[:, 0], np.maximum(reported, known)
    another = ~same_agent & (known[:, 1] > 0)
    ranks.dropped_records[rows] += np.where(
        same_agent, grown[:, 2] - known[:, 2], reported[:, 0] + reported[:, 2] - known[:, 0]
    )
    ranks.reading[rows] = np.where(same_agent[:, None], grown, reported)
    for rank, earlier, (first, *latest) in zip(
        ranks.at(rows[another]), known[another].tolist(), reported[another].tolist(), strict=True
    ):
        if len(rank.readings) < _READINGS_KEPT:
            rank.readings[earlier[0]] = earlier[1], earlier[2]
        end, lost = map(max, rank.readings.pop(first, (0, 0)), latest)
        ranks.reading[rank.row], dropped, covered = (first, end, lost), 0, 0
        for begins, (ends, missed) in sorted({**rank.readings, first: (end, lost)}.items()):
            dropped, covered = dropped + missed + max(begins - covered, 0), max(covered, ends)
        rank.dropped_records = min(dropped, _LARGEST_COUNT)
