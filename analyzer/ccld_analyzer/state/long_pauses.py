"""What a job has shown of its long pauses: times when one rank kept the others waiting, and then came back."""

from collections import deque
from dataclasses import dataclass, field
from itertools import takewhile
from math import inf
from operator import eq
from typing import NamedTuple

# Two visits to one place may differ in this many of a library's innermost frames.
_LOOSE_FRAMES = 3
_MAX_PLACES, _PAUSES_KEPT = 128, 64


class Site(NamedTuple):
    """A place in the code, in a form that is the same on every rank and at every visit."""

    user: tuple[str, ...]  # the user's frames with their lines, outermost first
    # The frames that those have called, outermost first. Under a framework, they alone tell a save from a loader.
    library: tuple[str, ...]
    # Work such as generating moves among many functions. `user` then has only the outer frames that they all share.
    wanders: bool = False
    # The user's frames in the DataLoader worker that the rank waits for, if one was found. A slow start is in others.
    worker: tuple[str, ...] | None = None

    @property
    def path(self) -> tuple[str, ...]:
        return self.user + self.library

    def matches(self, other: "Site") -> bool:
        """Return whether a rank at the `other` site is at this one."""
        if self.wanders:
            return _shared(self.path, other.path) >= min(len(self.path), len(other.path) if other.wanders else inf)
        apart = max(len(self.library), len(other.library)) - _shared(self.library, other.library)
        same_worker = self.worker is None or other.worker is None or self.worker == other.worker
        return not other.wanders and self.user == other.user and apart <= _LOOSE_FRAMES and same_worker


def around(first: Site, *others: Site) -> Site:
    """Return the wandering site that contains all of these."""
    return Site(first.path[: min(_shared(first.path, other.path) for other in (first, *others))], (), wanders=True)


def _shared(one: tuple[str, ...], other: tuple[str, ...]) -> int:
    return sum(takewhile(bool, map(eq, one, other)))


@dataclass(eq=False)
class KnownPause:
    site: Site
    longest_s: float = 0.0
    times: int = 0


@dataclass
class OngoingPause:
    """A wait for one rank that has not ended yet."""

    progress: int
    began_at: float
    seen_at: float
    counts: bool = False  # it is long enough to learn
    stopped: bool = False  # a signal or a freezer has held the rank at some time
    worked: bool = False
    sites: dict[Site, float] = field(default_factory=dict)  # the seconds for which the rank was seen at each
    known: KnownPause | None = None  # the last known place that the rank was at, and when
    known_at: float = 0.0


class PastPause(NamedTuple):
    began_at: float
    ended_at: float
    ranks: frozenset[int]


class LongPauses:
    def __init__(self) -> None:
        self.known: list[KnownPause] = []  # the most recently seen is last
        self.ongoing: dict[int, OngoingPause] = {}  # by rank
        self.past: deque[PastPause] = deque(maxlen=_PAUSES_KEPT)  # they do not overlap
        # The lengths of recent pauses that ccld would not take for stalls, because of their place or their work.
        self.explained_s: deque[float] = deque(maxlen=_PAUSES_KEPT)

    def find(self, site: Site, *, working: bool = False) -> KnownPause | None:
        """Return the known pause at a site. One that wandered is too wide to excuse a rank that is not `working`."""
        possible = (known for known in reversed(self.known) if working or site.wanders or not known.site.wanders)
        return next((known for known in possible if known.site.matches(site)), None)

    def learn(self, site: Site, seconds: float) -> KnownPause:
        known = self.find(site) or KnownPause(site)
        known.site = around(known.site, site) if site.wanders else known.site
        known.longest_s, known.times = max(known.longest_s, seconds), known.times + 1
        others = [other for other in self.known if other is not known]
        if len(others) >= _MAX_PLACES:  # work that wanders leaves many places that are seen only once
            others.remove(min(others, key=lambda other: other.times > 1))
        self.known = [*others, known]
        return known

    def note_past(self, pause: PastPause) -> None:
        if self.past and pause.began_at < self.past[-1].ended_at:
            last = self.past.pop()
            pause = PastPause(min(last.began_at, pause.began_at), pause.ended_at, last.ranks | pause.ranks)
        self.past.append(pause)
