"""Where ranks disagree and no side has a majority, finds which side left its own pattern of earlier steps.

That side is the likelier one to be wrong, but it stays a suspect: the other may have missed a change that was due.
"""

from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from ...state.agreement import Call, agreed_part
from ...state.past import CALLS_RECALLED, PastCall, recalled_after
from ...state.ranks import Member, Rank
from ..finding import numbers
from ..wording import listed
from .case import Case

SIDES_SHOWN = 4
# Agents have this long, from the first sign of a disagreement, to report the calls before it.
_ANSWER_WITHIN_S = 4.0
# Calls have a pattern if the latest of them repeat a whole round of earlier ones, or this many.
_LONG_REPEAT, _SHORTEST_REPEAT = 32, 2


class Side(NamedTuple):
    ranks: Collection[Rank]
    kept: bool | None  # whether its call continues its pattern; None if it has no known pattern


class Tie:
    def __init__(self, sides: Iterable[Side]) -> None:
        self.sides = sorted(sides, key=lambda side: side.kept is not False)
        kept = {side.kept for side in self.sides}
        self._known = None not in kept
        self._left = {
            rank for side in self.sides if side.kept is False and kept == {True, False} for rank in side.ranks
        }

    def fields(self, *, voted: bool) -> dict[str, Any]:
        """Return a finding's fields. Unless a majority has `voted`, all are suspects."""
        return {
            "left_pattern": numbers(self._left),
            "suspects": () if voted else numbers(rank for side in self.sides for rank in side.ranks),
        }

    @property
    def sentence(self) -> str:
        two = len(self.sides) == 2
        if self._left:
            return f"There is no majority, but {listed(self._left)} left the pattern of earlier steps."
        if not self._known:
            return "There is no majority, and the earlier calls show no pattern that either side has left."
        if self.sides[0].kept:
            return f"There is no majority, and {'neither' if two else 'no'} side left its pattern of earlier steps."
        return f"There is no majority, and {'both' if two else 'all'} sides left the pattern of earlier steps."

    @property
    def compared(self) -> str:
        """Return a phrase such as "rank 1, which left its pattern, and on rank 0"."""
        if self._left:
            others = {rank for side in self.sides for rank in side.ranks} - self._left
            return f"{listed(self._left)}, which left the pattern, and on {listed(others)}"
        rest = {rank for side in self.sides[SIDES_SHOWN - 1 :] for rank in side.ranks}
        return " and on ".join(listed(ranks) for ranks, _ in [*self.sides[: SIDES_SHOWN - 1], (rest, None)] if ranks)


def recall(case: Case, member: Member, call: int, since: float) -> list[PastCall] | None:
    """Return a member's calls up to this one, and ask for them if need be. Return None while its agent may answer."""
    after, rank = recalled_after(call), member.rank
    answered = member.past is not None and member.past.after == after and member.past.calls_made >= call
    if not answered and rank.answers_requests and case.now - min(since, rank.received_at) < _ANSWER_WITHIN_S:
        case.requests.calls.append((rank.number, member.number, after, after + CALLS_RECALLED))
        return None
    return on_record(member, call)


def on_record(member: Member, call: int) -> list[PastCall]:
    """Return the calls up to this one that the analyzer has without asking, as far back as they have no gap."""
    if member.past and member.past.after == recalled_after(call):
        return [one for one in member.past.calls if one.number <= call]
    known, first = member.last_calls, call
    while first - 1 in known:
        first -= 1
    return [PastCall(0, number, agreed_part(known[number])) for number in range(first, call + 1) if number in known]


def continues(past: Sequence[PastCall], call: int, made: Call | None) -> bool | None:
    """Return whether a member's collective with this number continues its pattern, or None if it has none."""
    earlier = [one.made for one in past if 0 < one.number < call]
    made = next((one.made for one in past if one.number == call), made)
    if made is None:
        return None
    if expected := expected_after(earlier):
        return made in expected
    expected = expected_after([one.function for one in earlier])  # sizes may change with each batch
    return made.function in expected if expected else None


def expected_after(earlier: Sequence[Hashable]) -> set[Hashable]:
    """Return what followed the longest earlier occurrence of the latest calls, or nothing if they have no pattern."""
    latest_first = earlier[::-1]
    # The Z algorithm: `repeats[lag]` counts the latest calls that equal those `lag` calls before them.
    repeats, start, end = [0] * len(earlier), 0, 0
    for lag in range(1, len(earlier)):
        length = min(end - lag, repeats[lag - start]) if lag < end else 0
        while lag + length < len(earlier) and latest_first[length] == latest_first[lag + length]:
            length += 1
        repeats[lag] = length
        if lag + length > end:
            start, end = lag, lag + length
    if not any(length >= max(min(lag, _LONG_REPEAT), _SHORTEST_REPEAT) for lag, length in enumerate(repeats)):
        return set()
    longest = max(repeats)
    return {latest_first[lag - 1] for lag, length in enumerate(repeats) if length == longest}
