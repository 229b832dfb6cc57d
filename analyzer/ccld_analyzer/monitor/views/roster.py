"""The roster: a read-only copy of each rank's current state and recent history, for REST and the heat map."""

import math
from collections import deque
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ...state.columns import Column
from ...state.hardware import Gpu
from ...state.job import Job
from ...state.pause import is_paused
from .compute_ratios import recent_ratios
from .plan_sheet import PlanSheet, plan_sheet

MOMENT_S = 2.0  # ranks are sampled this often, and one sample is called a moment
# A timeline has 120 columns. A column is one moment in the 4-minute timeline, and 15 in the hour's.
COLUMNS, MOMENTS_MERGED = 120, 15
# A compute ratio is stored in one byte, as a level from 0 to 250.
RATIO_STEPS, NO_RATIO = 250, 255
# Shorter pauses between calls happen in every healthy job.
_STILL_AFTER_S = 2.0


class RankState(IntEnum):
    """What a rank is doing. A timeline cell that covers several ranks or moments shows the highest value."""

    UNHEARD = 0
    RUNNING = 1
    WAITING = 2
    IDLE = 3
    SILENT = 4
    STOPPED = 5
    EXITED = 6


class Place(NamedTuple):
    host: str | None
    pid: int | None
    gpu: Gpu | None


class Timeline(NamedTuple):
    """The ranks' history. A column packs a state and a compute ratio for each rank known then, in table order."""

    column_s: float
    ends_at: float  # in Unix seconds
    columns: tuple[bytes, ...]


@dataclass(frozen=True, eq=False)
class Roster:
    """One attempt's ranks at one moment, as arrays in rank order. Any thread may read it."""

    row: Column
    number: Column
    places: list[Place]
    state: Column
    operations: Column
    steps: Column
    dropped_records: Column
    quiet_s: Column
    step_s: Column  # NaN where unknown
    compute_ratio: Column  # NaN where unknown
    minutes: Timeline
    hour: Timeline
    sheet: PlanSheet | None  # for a job whose trainer reports plans

    @property
    def weight(self) -> int:
        """Estimate the roster's memory in kilobytes: one for each rank, plus its plans."""
        return len(self.row) + (self.sheet.plans.nbytes >> 10 if self.sheet else 0)


class Recorder:
    """Samples one attempt's ranks every 2 s, and keeps their timelines and the latest `Roster`."""

    def __init__(self) -> None:
        self.roster: Roster | None = None
        self._moment, self._ended = 0, False
        self._moments: deque[bytes] = deque(maxlen=COLUMNS)
        self._merged: deque[bytes] = deque(maxlen=COLUMNS)

    def note(self, job: Job, now: float, unix_s: float, *, ended: bool, lagging: bool) -> None:
        """Take a sample if one is due. No rank shows as silent if the analyzer is `lagging` or the job is paused."""
        moment, earlier = math.floor(now / MOMENT_S), self.roster
        if not job.ranks or (ended == self._ended and (ended or moment <= self._moment)):
            return
        ranks, states = job.rank_table, _states(job, now)
        if lagging or is_paused(ranks, now):
            states[states == RankState.SILENT] = RankState.UNHEARD
        step_s, ratios = recent_ratios(job, now)
        ratios[states != RankState.RUNNING] = np.nan
        levels = np.where(np.isnan(ratios), NO_RATIO, np.rint(ratios * RATIO_STEPS))
        moment = max(moment, self._moment + 1)  # the job's end has a column of its own
        self._add(moment, np.array([states, levels], np.uint8).tobytes())
        self._ended = ended
        # A rank's GPU may become known later than the rank.
        if earlier and len(earlier.row) == len(ranks) and moment % MOMENTS_MERGED and len(self._moments) > 5:
            rows, places = earlier.row, earlier.places
        else:
            rows = ranks.number.argsort()
            places = [Place(rank.host, rank.pid, rank.gpu) for rank in ranks.at(rows)]
        ends_at = unix_s + (moment + 1) * MOMENT_S - now
        hour_ends_at = ends_at + (MOMENTS_MERGED - 1 - moment % MOMENTS_MERGED) * MOMENT_S
        self.roster = Roster(
            row=rows,
            number=ranks.number[rows],
            places=places,
            state=states[rows],
            operations=ranks.operations[rows],
            steps=ranks.steps[rows],
            dropped_records=ranks.dropped_records[rows],
            quiet_s=ranks.quiet_s[rows],
            step_s=step_s[rows],
            compute_ratio=ratios[rows],
            minutes=Timeline(MOMENT_S, ends_at, tuple(self._moments)),
            hour=Timeline(MOMENT_S * MOMENTS_MERGED, hour_ends_at, tuple(self._merged)),
            sheet=plan_sheet(job.plans, rows),
        )

    def _add(self, moment: int, column: bytes) -> None:
        last, self._moment = self._moment if self._moments else moment - 1, moment
        self._moments.extend([b""] * min(moment - last - 1, COLUMNS) + [column])
        begun = moment // MOMENTS_MERGED - last // MOMENTS_MERGED if self._merged else 1
        self._merged.extend([b""] * min(begun, COLUMNS))
        self._merged[-1] = _merge(list(self._moments)[-1 - moment % MOMENTS_MERGED :])


def unpack(columns: list[bytes] | tuple[bytes, ...], ranks: int) -> tuple[Column, Column]:
    """Return a timeline's states and compute ratio levels, each indexed by column and then by rank table row."""
    states, levels = np.zeros((len(columns), ranks), np.uint8), np.full((len(columns), ranks), NO_RATIO, np.uint8)
    for place, column in enumerate(columns):
        known = len(column) // 2
        states[place, :known], levels[place, :known] = np.frombuffer(column, np.uint8).reshape(2, known)
    return states, levels


def _merge(columns: list[bytes]) -> bytes:
    states, levels = unpack(columns, len(columns[-1]) // 2)
    counts = (known := levels != NO_RATIO).sum(axis=0)
    means = np.rint((levels * known).sum(axis=0) / np.maximum(counts, 1))
    return np.array([states.max(axis=0), np.where(counts > 0, means, NO_RATIO)], np.uint8).tobytes()


def _states(job: Job, now: float) -> Column:
    ranks = job.rank_table
    still = ranks.is_quiet & (ranks.quiet_s >= _STILL_AFTER_S)
    inside = (ranks.running > 0) | ranks.joining | ranks.calling | ranks.unconfirmed
    by_precedence = {
        RankState.EXITED: ranks.dead,
        RankState.SILENT: ranks.silent(now),
        RankState.STOPPED: ranks.stopped,
        RankState.WAITING: still & inside,
        RankState.IDLE: still,
    }
    return np.select(list(by_precedence.values()), list(by_precedence), RankState.RUNNING).astype(np.uint8)
