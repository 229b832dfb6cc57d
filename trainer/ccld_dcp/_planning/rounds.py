"""Plans a step in lockstep: each rank runs one pass in each round, and a round lasts as long as its slowest pass."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .prices import Pass, Price, Work

# A round that uses this fraction of the ranks' time is accepted without trying shorter rounds.
_FULL_ENOUGH = 0.98
# Greedy planning leaves the last rounds badly filled. The planner tries to merge up to this many of them into one.
_MERGED_ROUNDS = 3
# The search for the shortest last round ends after this many tries, or once it can save only this fraction of the step.
_TRIES, _CLOSE_ENOUGH = 7, 0.005
# Sums in a different order round differently, so a pass may exceed a time limit by this factor.
_ROUNDING = 1 + 1e-9

_Held = tuple[int, int, float, float]  # one pass's `Work`


class _Round(NamedTuple):
    seconds: float
    passes: list[tuple[int, list[int]]]  # each pass's parallel size and samples
    left: list[int]  # the samples that remain for later rounds


@dataclass(frozen=True)
class _Step:
    """The costs of one step's samples as plain lists, sorted from the shortest sample to the longest."""

    tokens: list[int]
    attention: list[float]
    attention_again: list[float]
    rank_seconds: list[float]  # seconds summed over ranks, at the sample's cheapest parallel size
    prices: list[Price]
    world_size: int

    def alone(self, price: Price, sample: int) -> float:
        return price.seconds_of_one(self.tokens[sample], 1, self.attention[sample], self.attention_again[sample])


def plan_rounds(work: Work, prices: dict[int, Price], world_size: int) -> list[list[Pass]]:
    """Return each round's passes. A round starts from the longest sample left, and gets its least wasteful duration."""
    order = np.lexsort((work.attention, work.tokens))
    work = work.take(order)
    spent = np.min([price.rank_seconds(work) for price in prices.values()], axis=0)
    tokens, _, attention, again = (column.tolist() for column in work)
    step = _Step(tokens, attention, again, spent.tolist(), list(prices.values()), world_size)

    def work_per_second(one: _Round) -> float:
        done = sum(step.rank_seconds[sample] for _, samples in one.passes for sample in samples)
        return done / one.seconds if one.seconds else np.inf

    rounds: list[_Round] = []
    left = list(range(len(order)))
    while left:
        tries: list[_Round] = []
        for limit in _durations(step, left):
            tries.append(_fill_round(step, left, limit))
            if work_per_second(tries[-1]) >= world_size * _FULL_ENOUGH:
                break
        rounds.append(max(tries, key=work_per_second))
        left = rounds[-1].left
    rows = order.tolist()
    return [_lay_out(one, rows) for one in _merge_last_rounds(step, rounds)]


def _durations(step: _Step, left: list[int]) -> list[float]:
    """Return round lengths to try: the longest sample's time at each size, alone or among similar samples."""
    longest = left[-1]
    tokens, attention, again = step.tokens[longest], step.attention[longest], step.attention_again[longest]
    durations = []
    for price in step.prices:
        if price.size <= tokens <= price.room[-1]:
            room = price.room[price.cheapest]
            if tokens * 2 > room:
                durations.append(step.alone(price, longest))
            if tokens <= room:
                full = (room + price.sample_room) * tokens // (tokens + price.sample_room)
                alike = full, full // tokens, attention * full / tokens, again * full / tokens
                durations.append(price.seconds_of_one(*alike))
                break  # more ranks would only add all-to-alls
    return durations


def _fill_round(step: _Step, samples: list[int], limit: float) -> _Round:
    """Build a round of at most `limit` seconds. Each pass starts with the longest sample that fits, on fewest ranks."""
    limit *= _ROUNDING
    left, passes, slowest, free = samples.copy(), [], 0.0, step.world_size
    ceilings = {price.size: _max_tokens(price, limit) for price in step.prices}
    while left and free:
        usable = [price for price in step.prices if price.size <= free]
        opener = len(left) - 1
        price = next((price for price in usable if step.alone(price, left[opener]) <= limit), None)
        if price is None:
            opener = max((_longest_to_join(step, left, one, (0, 0, 0, 0), limit) for one in usable), default=-1)
            if opener < 0:
                break
            price = next(price for price in usable if step.alone(price, left[opener]) <= limit)
        seconds, members = _fill_pass(step, left, opener, price, limit, ceilings[price.size])
        passes.append((price.size, members))
        slowest, free = max(slowest, seconds), free - price.size
    return _Round(slowest, passes, left)


def _max_tokens(price: Price, limit: float) -> int:
    """Return the max tokens of a pass that takes at most `limit` seconds, if attention cost nothing."""
    counts = range(price.size, price.room[-1] + 1)
    return price.size - 1 + bisect_right(counts, limit, key=lambda tokens: price.seconds_of_one(tokens, 1, 0, 0))


def _fill_pass(
    step: _Step, left: list[int], position: int, price: Price, limit: float, ceiling: int
) -> tuple[float, list[int]]:
    """Move samples from `left` into one pass, from index `position` downwards. Return its seconds and its samples."""
    members: list[int] = []
    tokens, count, attention, again, seconds = 0, 0, 0.0, 0.0, 0.0
    while position >= 0:
        end = position + 1
        while position >= 0:
            sample = left[position]
            more = (
                tokens + step.tokens[sample],
                count + 1,
                attention + step.attention[sample],
                again + step.attention_again[sample],
            )
            if (longer := price.seconds_of_one(*more)) > limit:
                break
            (tokens, count, attention, again), seconds = more, longer
            position -= 1
        members += left[position + 1 : end]
        del left[position + 1 : end]
        room = ceiling - tokens
        if price.token > 0:
            room = min(room, int(((limit - seconds) / price.token + 1) * price.size))
        short_enough = bisect_left(left, bisect_right(step.tokens, room), hi=position + 1)
        position = _longest_to_join(step, left, price, (tokens, count, attention, again), limit, short_enough)
    return seconds, members


def _longest_to_join(
    step: _Step, left: list[int], price: Price, held: _Held, limit: float, end: int | None = None
) -> int:
    """Return the index in `left[:end]` of the longest sample that a pass with the work `held` can add, or else -1."""
    tokens, count, attention, again = held

    def too_long(sample: int) -> bool:
        attending = attention + step.attention[sample], again + step.attention_again[sample]
        return price.seconds_of_one(tokens + step.tokens[sample], count + 1, *attending) > limit

    end = len(left) if end is None else end
    if end == 0 or not too_long(left[end - 1]):
        return end - 1
    # With several grid axes, time need not rise with tokens. Bisection still returns a sample that it tested to fit.
    return bisect_left(left, True, hi=end - 1, key=too_long) - 1


def _merge_last_rounds(step: _Step, rounds: list[_Round]) -> list[_Round]:
    best, negligible = rounds, _CLOSE_ENOUGH * sum(one.seconds for one in rounds)
    for count in range(1, min(_MERGED_ROUNDS, len(rounds)) + 1):
        kept = rounds[:-count]
        samples = kept[-1].left if kept else list(range(len(step.tokens)))
        longest = min(step.alone(price, samples[-1]) for price in step.prices)
        low = max(longest, sum(step.rank_seconds[sample] for sample in samples) / step.world_size)
        high = sum(one.seconds for one in best[len(kept) :])
        limit = high - negligible
        for attempt in range(_TRIES):
            if high - low <= negligible:
                break
            last = _fill_round(step, samples, limit)
            if not last.left:
                best, high = [*kept, last], last.seconds
            else:
                low = limit if attempt else high
            limit = (low + high) / 2
    return best


def _lay_out(one: _Round, rows: list[int]) -> list[Pass]:
    """Assign ranks to a round's passes, largest group first, which keeps groups of a power of two aligned."""
    passes, rank = [], 0
    for size, samples in sorted(one.passes, key=lambda each: -each[0]):
        passes.append(Pass(size, rank, [rows[sample] for sample in samples]))
        rank += size
    return passes
