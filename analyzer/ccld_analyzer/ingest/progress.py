"""Applies the table of ranks: how far each has come, and whether it lives."""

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
_IN_TRANSIT_S = 1.0  # the previous batch may have taken so long to come
LIVENESS = np.full(256, int(Liveness.ALIVE), np.int8)
LIVENESS[[wire.LIVENESS_STOPPED, wire.LIVENESS_DEAD]] = Liveness.STOPPED, Liveness.DEAD
_ENDINGS: dict[int, Ending] = {
    wire.ENDING_EXIT: Ending.EXIT,
    wire.ENDING_EXCEPTION: Ending.EXCEPTION,
    wire.ENDING_SIGNAL: Ending.SIGNAL,
    wire.ENDING_EXIT_WITH_HANDLER: Ending.EXIT_WITH_HANDLER,
}


def counts(told: Rows) -> Column:
    """Signed, with room to add two. Only a forged ring has larger ones."""
    return np.asarray(np.minimum(told, _LARGEST_COUNT).view(np.int64))


def believed(ranks: Ranks, rows: Column, told: Rows) -> Column:
    """Whether each row is the latest word on its rank. Of two agents that read one ring, one may be behind."""
    progress, dead = counts(told["progress"]), told["liveness"] == wire.LIVENESS_DEAD
    sound = np.flatnonzero((progress >= ranks.progress[rows]) & (dead | ~ranks.dead[rows]))
    sound = sound[np.lexsort((progress[sound], dead[sound]))]
    latest = np.full(len(ranks), -1)
    latest[rows[sound]] = sound
    return np.asarray(latest[rows] == np.arange(len(rows)))


def apply_progress(attempt: Attempt, rows: Column, told: Rows, at: Column, sent_at: Column) -> None:
    """`rows` are the ranks' own, each once, and `at` is when each was heard."""
    ranks, flags = attempt.job.rank_table, told["flags"].copy()
    attempt.received_at = max(attempt.received_at, at.max().item())
    progress, liveness, quiet_s = counts(told["progress"]), LIVENESS[told["liveness"]], told["quiet_ns"] / 1e9
    moved, dead = progress != ranks.progress[rows], liveness == int(Liveness.DEAD)
    _set_off(ranks, rows[moved], dead[moved])
    # Its agent may have been paused too, and then tells of the pause only once it is over.
    resumed = (flags & layout.RESUMED != 0) & (
        told["liveness_ns"] / 1e9 <= at - ranks.received_at[rows] + _IN_TRANSIT_S
    )
    resumed &= ~dead | (~ranks.dead[rows] & (at - ranks.received_at[rows] > STALE_AFTER_S))  # it died as it went on
    resumed = (resumed | ranks.stopped[rows]) & (liveness != int(Liveness.STOPPED))
    ranks.resumed_at[rows[resumed]], ranks.own_agent[rows] = at[resumed], flags & layout.OWN_AGENT
    # A restarted agent counts from nothing again.
    ranks.quiet_s[rows] = np.where(
        moved | resumed | ranks.stopped[rows], quiet_s, np.maximum(quiet_s, ranks.quiet_s[rows])
    )
    # An agent that did not see it die may have spoken first.
    dated = (liveness != ranks.liveness[rows]) | (dead & ((told["signal"] > 0) | (flags & layout.HAS_EXIT_CODE > 0)))
    ranks.liveness_at[rows[dated]] = (sent_at - told["liveness_ns"] / 1e9)[dated]
    steps = counts(told["steps"])
    stepped = steps != ranks.steps[rows]
    ranks.stepped_at[rows[stepped]] = at[stepped]
    ranks.progress[rows], ranks.liveness[rows], ranks.steps[rows], ranks.received_at[rows] = (
        progress,
        liveness,
        steps,
        at,
    )
    ranks.operations[rows], ranks.joins[rows] = counts(told["operations"]), counts(told["joins"])
    ranks.joining[rows], ranks.calling[rows] = flags & layout.JOINING, flags & layout.CALLING
    ranks.finished[rows], ranks.transport_failed[rows] = flags & layout.FINISHED, flags & layout.TRANSPORT_FAILED
    ranks.bypasses[rows], ranks.timed_out[rows] = flags & layout.BYPASSES, flags & layout.TIMED_OUT
    ranks.incomplete[rows] = (flags & layout.INCOMPLETE) | ranks.overflowed[rows]
    for place in np.flatnonzero(dead | (told["ending"] != ranks.ending[rows])).tolist():
        _apply_ending(ranks.views[rows[place]], told[place])
    if dead.any():
        attempt.first_death_at = min(attempt.first_death_at or math.inf, ranks.liveness_at[rows[dead]].min().item())
    _apply_readings(ranks, rows, np.array([counts(told[name]) for name in ("first", "end", "dropped")]).T)


def _set_off(ranks: Ranks, rows: Column, dead: Column) -> None:
    paused = rows[(ranks.progress[rows] >= 0) & ~ranks.joining[rows] & ~ranks.stopped[rows]]
    ranks.pauses.append(paused, np.array([ranks.quiet_s[paused] + 1, ranks.steps[paused]]).T)
    rested = ranks.resting[rows]
    for rank, died in zip(ranks.at(rows[rested]), dead[rested].tolist(), strict=True):
        rank.pending_rows = rank.active_rows = b""
        rank.survey, rank.examination = None, rank.examination if died else None
    ranks.resting[rows] = False


def _apply_ending(rank: Rank, told: Rows) -> None:
    rank.table.ending[rank.row] = told["ending"]
    rank.ending = _ENDINGS.get(int(told["ending"]), Ending.ABRUPT)
    if rank.dead and (told["signal"] or told["flags"] & layout.HAS_EXIT_CODE):
        rank.signal, rank.exit_code = int(told["signal"]), None if told["signal"] else int(told["exit_code"])
    if rank.dead and rank.exception and rank.ending is not Ending.SIGNAL and rank.exit_code != 0:
        rank.ending = Ending.EXCEPTION  # it was caught only to be turned into a status, or never got to the top
    elif rank.ending is Ending.ABRUPT and rank.exit_code == 0:
        rank.ending = Ending.EXIT


def _apply_readings(ranks: Ranks, rows: Column, told: Column) -> None:
    """Records before an agent's stretch are lost, unless another agent has read them."""
    known = ranks.reading[rows]
    another = (told[:, 0] != known[:, 0]) & (known[:, 1] > 0)
    grown = np.maximum(told, known)
    alike = told[:, 0] == known[:, 0]
    ranks.dropped_records[rows] += np.where(alike, grown[:, 2] - known[:, 2], told[:, 0] + told[:, 2] - known[:, 0])
    ranks.reading[rows] = np.where(alike[:, None], grown, told)
    for rank, earlier, (first, *latest) in zip(
        ranks.at(rows[another]), known[another].tolist(), told[another].tolist(), strict=True
    ):
        if len(rank.readings) < _READINGS_KEPT:
            rank.readings[earlier[0]] = earlier[1], earlier[2]
        end, lost = map(max, rank.readings.pop(first, (0, 0)), latest)
        ranks.reading[rank.row], dropped, covered = (first, end, lost), 0, 0
        for begins, (ends, missed) in sorted({**rank.readings, first: (end, lost)}.items()):
            dropped, covered = dropped + missed + max(begins - covered, 0), max(covered, ends)
        rank.dropped_records = min(dropped, _LARGEST_COUNT)
