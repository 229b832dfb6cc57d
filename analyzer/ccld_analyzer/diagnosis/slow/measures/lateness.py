"""The record of a late rank, which every rule for late ranks returns."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from ....state.ranks import Communicator, Rank
from .excess import Excess
from .statistics import Shares, median
from .view import Start, View, rows_of

# A rank must be this much slower than its peers. Healthy GPUs of one model differ by up to about 3%.
MIN_SLOWER = 0.033


class Overrun(NamedTuple):
    """How a rank is late against a trainer's plans."""

    in_setup: bool  # the rank is slow to start its steps, not slow in their passes
    steps: int
    setup_s: float  # its total setup time beyond its peers'
    factor: float  # measured over planned time, for all ranks together


class Reason(Enum):
    """Why a rank's lateness is a fault, and not only a difference between ranks."""

    ONSET = auto()  # it has become slower than it was
    RECURRING = auto()  # it has begun to be late in some steps
    SIZE = auto()  # it is far slower than its peers
    HARDWARE = auto()  # its GPU says so


class Grounds(NamedTuple):
    reason: Reason
    answer: str  # to the question "Is it a fault?"
    # The lateness as it was first judged. The fault lasts while the same comparison stays above `floor`.
    basis: "Lateness | None" = None
    by_gap: bool = False
    floor: float = 0.0
    before: tuple[float, float] | None = None  # the seconds of a step before the onset, and its peers' work in it
    start: Start | None = None  # of the onset, if the rank was a little late before it too


@dataclass(frozen=True, kw_only=True)
class Lateness:
    rank: Rank
    communicator: Communicator | None = None  # None if the rank was compared with its own past, or with its plans
    peers: list[Rank]  # a few of the ranks that it was compared with
    excess: Excess
    cost: float  # as a share of step time
    start: Start
    assessed_at: float
    idle: tuple[float, float]  # shares of time outside any operation: its own, and its peers'
    overlapped: bool = False
    by_gap: bool = False  # `idle` covers only the longest gap of each step
    certain: bool = True  # it cannot have been waiting where ccld does not see
    outlier: bool = True  # fewer than half of the ranks in its stage are about as late
    grounds: Grounds | None = None  # None if it is only a difference, or has not been judged yet
    baseline: Shares | None = None  # the past times of its pipeline's stages, if it was compared with them
    plan: Overrun | None = None  # if set, `idle` is its compute time, and its planned time at its peers' speed

    @property
    def key(self) -> tuple[str, int]:
        return "late", self.rank.number

    @property
    def recurs(self) -> bool:
        return bool(self.grounds and self.grounds.reason is Reason.RECURRING)

    def extra_delays(self, view: View) -> tuple[float, float]:
        """Return the rank's shares of time in garbage collection and waiting for a core, beyond its peers' shares."""
        delays = view.delays(rows_of([self.rank, *self.peers]), self.excess.span_s)
        collecting, queueing = (max(float(shares[0] - median(shares[1:])), 0.0) for shares in delays)
        return collecting, queueing


def open_lateness(view: View, rank: Rank) -> Lateness | None:
    """Return the rank's lateness as of the last review, if it is part of an open finding."""
    return view.memory.get(("late", rank.number))


def open_grounds(view: View, rank: Rank) -> Grounds | None:
    """Return the grounds on which an open finding names the rank as a straggler."""
    known = open_lateness(view, rank)
    return known.grounds if known else None


def earliest(start: Start, known: Lateness | None) -> Start:
    """Return the earlier of two starts, with the open finding's anchor so that its id does not change."""
    return Start(min(start.since, known.start.since), known.start.anchor) if known else start


def start_by_steps(rank: Rank, span_s: float, step_s: float) -> Start:
    return Start(rank.paces[-1].at - span_s, f"step:{rank.steps - int(span_s / step_s)}:late")
