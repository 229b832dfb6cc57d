"""The latest step plans that ccld's trainer wrote to a rank's ring, each with the step's setup time."""

import itertools
from typing import Any

import numpy as np

from ccld_proto import codes, tables

from ..ring import layout
from ..ring.layout import Rows
from .durations import growth

# The trainer opens a step with a tiny all-reduce, and a script may make a few more for logging just before.
_MAX_OPENING_BYTES = 256
_OPENINGS_KEPT = 2 * layout.PLAN_COUNT


class StepPlans:
    def __init__(self) -> None:
        self.rows: Rows = np.empty(0, tables.PLAN)  # oldest first
        self._openings_s: dict[int, float] = {}  # setup times, by the number of earlier optimizer steps
        self._last: Rows = np.empty(0, layout.RECORD)
        self._step, self._opening = -1, False  # the latest step, and whether it has had only tiny all-reduces

    def read(self, header: Any, records: Rows, communicators: Rows, *, after_loss: bool) -> None:
        """Update `rows` from the header and new records. `after_loss` says that some before them were dropped."""
        if not header["plans"]:
            return
        if after_loss:
            self._last, self._step, self._opening = self._last[:0], -1, False
        if len(finished := records.compress(records["kind"] == layout.RECORD_FINISH)):
            self._add_openings(layout.joined(self._last, finished), communicators)
        indices, plans = layout.valid_plans(header)
        self.rows = layout.converted(plans, tables.PLAN)
        self.rows["sequence"] = indices
        self.rows["opening_s"] = [self._openings_s.get(made, np.nan) for made in plans["optimizer_steps"].tolist()]

    def _add_openings(self, records: Rows, communicators: Rows) -> None:
        """Add up each step's setup time: the gaps before the tiny all-reduces that open the step."""
        self._last = records[-1:]  # the next call gets it as its first record, only to start a gap
        on_gpu = layout.in_communicators(records, communicators["number"][communicators["clock"] != 0])
        timed = records["flags"] & codes.UNTIMED == 0
        known = timed[:-1] & timed[1:] & (on_gpu[:-1] == on_gpu[1:])
        gaps_s = np.where(known, growth(records["end_ns"][:-1], records["start_ns"][1:]) / 1e9, np.nan)
        small = (records["function"] == codes.ALL_REDUCE) & (records["bytes"] <= _MAX_OPENING_BYTES)
        steps = np.maximum.accumulate(records["step"])
        self._step, steps, small = max(self._step, int(steps[0])), steps[1:], small[1:]
        bounds = [*layout.run_starts(steps)[-_OPENINGS_KEPT:].tolist(), len(steps)]
        for first, end in itertools.pairwise(bounds):
            if (step := int(steps[first])) > self._step:
                self._step, self._opening = step, True
            count = int(np.append(small[first:end], False).argmin()) * self._opening
            if count:
                self._openings_s[step] = self._openings_s.get(step, 0.0) + float(gaps_s[first : first + count].sum())
            self._opening = count == end - first
        self._openings_s = dict(list(self._openings_s.items())[-_OPENINGS_KEPT:])
