"""An attempt's ranks as readers see them: where each stands, and how each has fared. Any thread may read a Roster."""

import math
from collections import deque
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ._plan_sheet import PlanSheet, plan_sheet
from .state.columns import Column
from .state.compute_ratios import recent_ratios
from .state.hardware import Gpu
from .state.job import Job
from .state.pause import is_paused

MOMENT_S = 2.0
# A timeline has so many columns: of one moment each, or of 15.
COLUMNS, MOMENTS_MERGED = 120, 15
# A ratio is kept in a byte.
RATIO_STEPS, NO_RATIO = 250, 255
# Ranks rest for a shorter time in any job.
_STILL_AFTER_S = 2.0


class RankState(IntEnum):
    """Where ranks or moments share a cell of the timeline, the highest tells the most."""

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
    """Each column has a state and a ratio for each rank that was known then, by its row in the job's table."""

    column_s: float
    ends_at: float  # in Unix seconds
    columns: tuple[bytes, ...]


@dataclass(frozen=True, eq=False)
class Roster:
    """In the order of the ranks' numbers."""

    row: Column
    number: Column
    places: list[Place]
    state: Column
    operations: Column
    steps: Column
    dropped_records: Column
    quiet_s: Column
    step_s: Column  # NaN where unknown, as is the next
    compute_ratio: Column
    minutes: Timeline
    hour: Timeline
    sheet: PlanSheet | None  # for a job whose trainer reports plans

    @property
    def weight(self) -> int:
        """In ranks, as which each kilobyte of plans counts too."""
        return len(self.row) + (self.sheet.plans.nbytes >> 10 if self.sheet else 0)


class Recorder:
    def __init__(self) -> None:
        self.roster: Roster | None = None
        self._moment, self._ended = 0, False
        self._moments: deque[bytes] = deque(maxlen=COLUMNS)
        self._merged: deque[bytes] = deque(maxlen=COLUMNS)

    def note(self, job: Job, now: float, unix_s: float, *, ended: bool, deaf: bool) -> None:
        """When `deaf`, ranks may only seem silent. So do those of a job that is paused with its own agents."""
        moment, earlier = math.floor(now / MOMENT_S), self.roster
        if not job.ranks or (ended == self._ended and (ended or moment <= self._moment)):
            return
        ranks, states = job.rank_table, _states(job, now)
        if deaf or is_paused(ranks, now):
            states[states == RankState.SILENT] = RankState.UNHEARD
        step_s, ratios = recent_ratios(job, now)
        ratios[states != RankState.RUNNING] = np.nan
        levels = np.where(np.isnan(ratios), NO_RATIO, np.rint(ratios * RATIO_STEPS))
        moment = max(moment, self._moment + 1)  # its end has a column of its own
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
    """States and ratios' levels, by column and by row of the job's table."""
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
    still = ranks.resting & (ranks.quiet_s >= _STILL_AFTER_S)
    inside = (ranks.running > 0) | ranks.joining | ranks.calling | ranks.unconfirmed
    by_precedence = {
        RankState.EXITED: ranks.dead,
        RankState.SILENT: ranks.silent(now),
        RankState.STOPPED: ranks.stopped,
        RankState.WAITING: still & inside,
        RankState.IDLE: still,
    }
    return np.select(list(by_precedence.values()), list(by_precedence), RankState.RUNNING).astype(np.uint8)
