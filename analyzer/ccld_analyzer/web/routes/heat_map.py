"""The heat map's data. Ranks share rows, and a row keeps their extremes, so one slow rank in thousands still shows."""

from datetime import datetime

import numpy as np
from pydantic import BaseModel, Field

from ...monitor.views.roster import NO_RATIO, RATIO_STEPS, Roster, Timeline, unpack
from ...schema.report import moment
from ...state.columns import Column

_LETTERS = np.frombuffer(b".rwiqsx", np.uint8)  # by RankState
_RATIOS = np.array([level / RATIO_STEPS if level != NO_RATIO else None for level in range(256)], object)


class HeatRow(BaseModel):
    first: int
    last: int
    host: str | None = Field(description="null unless all of the row's ranks are on one host")
    highest: list[float | None] = Field(description="the highest compute_ratio in the row, for each column")
    lowest: list[float | None]
    states: str = Field(description="r running, w waiting, i idle, q silent, s stopped, x exited, . no data")


class HeatMap(BaseModel):
    start: datetime
    column_seconds: float
    columns: int
    median: list[float | None] = Field(description="the median compute_ratio of all ranks, for each column")
    rows: list[HeatRow]


def heat_map(roster: Roster, timeline: Timeline, shown: range, max_rows: int) -> HeatMap:
    states, levels = unpack(timeline.columns, len(roster.row))
    # A power of two, so that rows mostly hold whole hosts.
    height = 1 << max(-(-len(shown) // max_rows) - 1, 0).bit_length()
    rows = []
    for first in shown[::height]:
        last = min(first + height - 1, shown[-1])
        begin, end = roster.number.searchsorted((first, last + 1)).tolist()
        own, hosts = roster.row[begin:end], {place.host for place in roster.places[begin:end]}
        ours = levels[:, own]
        rows.append(
            HeatRow(
                first=first,
                last=last,
                host=hosts.pop() if len(hosts) == 1 else None,
                # NO_RATIO is the highest byte, and wraps round to the lowest.
                highest=_RATIOS[(ours + 1).max(axis=1, initial=0) - 1].tolist(),
                lowest=_RATIOS[ours.min(axis=1, initial=NO_RATIO)].tolist(),
                states=_LETTERS[states[:, own].max(axis=1, initial=0)].tobytes().decode(),
            )
        )
    return HeatMap(
        start=moment(max(timeline.ends_at - len(levels) * timeline.column_s, 0)),
        column_seconds=timeline.column_s,
        columns=len(levels),
        median=list(map(_median, levels)),
        rows=rows,
    )


def _median(levels: Column) -> float | None:
    """Return the lower median of the ranks' compute ratios, so that the slower of two ranks stands out."""
    below = np.bincount(levels, minlength=256)[:NO_RATIO].cumsum()
    return int(below.searchsorted(below[-1] / 2)) / RATIO_STEPS if below[-1] else None
