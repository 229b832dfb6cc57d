"""Whether a communicator's members have made the same calls, by their rolling hashes.

A hash is a sum with one term for each call. So between two points that all members have reported, equal differences
mean equal calls, and each such stretch is judged by itself: an old slip does not hide a later one.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ._operations import Operation, Trait

# Points that some member has yet to report. Members sample by powers of two, so they soon share one.
_OPEN_POINTS = 128
_MOST_DIVERGENCES = 4


class Call(NamedTuple):
    """What members must agree on, in the order in which a difference is reported."""

    function: str
    dtype: str
    bytes: int | None
    root: int


def agreed_part(operation: Operation) -> Call:
    uneven = Trait.UNEVEN in operation.traits
    return Call(operation.function, operation.dtype, None if uneven else operation.bytes, operation.peer)


@dataclass(eq=False)
class Divergence:
    after: int  # it begins after this call, and at `last` at the latest
    last: int
    sides: list[list[int]]  # local ranks. Those of one side made the same calls, so the first speaks for them.
    found_at: float
    latest: int  # the end of the last stretch in which these sides differed
    unanswered: set[int] = field(default_factory=set)
    first: tuple[int, list[Call]] | None = None  # the first call known to differ, as each side made it
    _calls: dict[int, dict[int, Call]] = field(default_factory=dict)

    def learn(self, local_rank: int, operations: Iterable[Operation], *, answer: bool) -> None:
        if local_rank not in self.unanswered:
            return
        calls = self._calls.setdefault(local_rank, {})
        calls.update((one.call, agreed_part(one)) for one in operations if self.after < one.call <= self.last)
        if answer or len(calls) == self.last - self.after:
            self.unanswered.remove(local_rank)
        by_side = [self._calls.get(side[0], {}) for side in self.sides]
        for number in sorted(set(by_side[0]).intersection(*by_side[1:])):
            if len({calls[number] for calls in by_side}) > 1:
                self.first = number, [calls[number] for calls in by_side]
                break

    @property
    def void(self) -> bool:
        """Every call is known, and none differs. Two threads that call at once can blur one point."""
        whole = all(len(self._calls.get(side[0], ())) == self.last - self.after for side in self.sides)
        return whole and self.first is None


@dataclass(eq=False, slots=True)
class Agreement:
    compared: int = 0  # the last point that all members have reported
    divergences: list[Divergence] = field(default_factory=list)
    _hashes: dict[int, int] = field(default_factory=dict)  # there, by local rank
    _points: dict[int, dict[int, int]] = field(default_factory=dict)

    def mark(self, call: int, local_rank: int, call_hash: int, size: int, now: float) -> Divergence | None:
        """Returns a divergence if this mark brings a new one to light."""
        if call <= self.compared or size < 2:
            return None
        point = self._points.setdefault(call, {})
        point[local_rank] = call_hash
        if len(point) < size:
            if len(self._points) > _OPEN_POINTS:
                # Those stay that a member which lags will sample too.
                del self._points[min(self._points, key=lambda call: (call & -call, call))]
            return None
        by_difference = defaultdict(list)
        for member, value in sorted(point.items()):
            by_difference[(value - self._hashes.get(member, 0)) % 2**64].append(member)
        after, self.compared, self._hashes = self.compared, call, point
        self._points = {later: others for later, others in self._points.items() if later > call}
        return self._diverge(after, call, list(by_difference.values()), now) if len(by_difference) > 1 else None

    def _diverge(self, after: int, last: int, sides: list[list[int]], now: float) -> Divergence | None:
        self.divergences = [divergence for divergence in self.divergences if not divergence.void]
        for divergence in self.divergences:
            if divergence.sides == sides:
                divergence.latest = last
                return None
        if len(self.divergences) >= _MOST_DIVERGENCES:
            return None
        self.divergences.append(Divergence(after, last, sides, now, last, {side[0] for side in sides}))
        return self.divergences[-1]
