"""A rank's latest plans, each with the time that the rank took to get to the step."""

import itertools
from typing import Any

import numpy as np

from ccld_proto import tables

from . import _ring_format as layout
from ._durations import growth
from ._ring_format import Rows

# A trainer opens a step with an all-reduce of a few numbers, and a script may log a few more just before it.
_MOST_OPENING_BYTES = 256
_OPENINGS_KEPT = 2 * layout.PLAN_COUNT


class Plans:
    def __init__(self) -> None:
        self.rows: Rows = np.empty(0, tables.PLAN)  # oldest first
        self._openings_s: dict[int, float] = {}  # by the optimizer steps made before
        self._last: Rows = np.empty(0, layout.RECORD)
        self._step, self._opening = -1, False  # of the last operation, and whether only opening ones have come in it

    def read(self, header: Any, records: Rows, communicators: Rows, *, after_loss: bool) -> None:
        """`records` are those since the previous call. `after_loss`: some were dropped just before them."""
        if not header["plans"]:
            return
        if after_loss:
            self._last, self._step, self._opening = self._last[:0], -1, False
        if len(finished := records.compress(records["kind"] == layout.RECORD_FINISH)):
            self._add_openings(layout.joined(self._last, finished), communicators)
        indices, plans = layout.whole_plans(header)
        self.rows = layout.converted(plans, tables.PLAN)
        self.rows["sequence"] = indices
        self.rows["opening_s"] = [self._openings_s.get(made, np.nan) for made in plans["optimizer_steps"].tolist()]

    def _add_openings(self, records: Rows, communicators: Rows) -> None:
        """The first record is one that has been seen, or else one that nothing is known before."""
        self._last = records[-1:]
        on_gpu = layout.belong(records, communicators["number"][communicators["clock"] != 0])
        timed = records["flags"] & layout.UNTIMED == 0
        known = timed[:-1] & timed[1:] & (on_gpu[:-1] == on_gpu[1:])
        gaps_s = np.where(known, growth(records["end_ns"][:-1], records["start_ns"][1:]) / 1e9, np.nan)
        small = (records["function"] == layout.FUNCTION_ALL_REDUCE) & (records["bytes"] <= _MOST_OPENING_BYTES)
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
