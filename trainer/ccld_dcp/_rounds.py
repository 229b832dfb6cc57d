"""A step in lockstep: rounds of one pass on each rank, each of which lasts as long as its slowest pass."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ccld_dcp._prices import Pass, Price, Work

# A round that puts this share of the ranks' time to use is taken without trying shorter ones.
_FULL_ENOUGH = 0.98
# Greedy rounds leave a ragged end. Up to so many of the last are tried as one.
_MERGED_ROUNDS = 3
# The most tries in the search for the shortest last round. It ends sooner once it could save less than this share of
# the step.
_TRIES, _CLOSE_ENOUGH = 7, 0.005
# Seconds are sums in varying order, so a pass may exceed its own time by this factor.
_ROUNDING = 1 + 1e-9


class _Round(NamedTuple):
    seconds: float
    passes: list[tuple[int, list[int]]]  # each one's size and samples
    left: list[int]  # the samples that it leaves to later rounds


@dataclass(frozen=True)
class _Step:
    """A step's samples, numbered from the shortest to the longest."""

    tokens: list[int]
    attention: list[float]
    attention_again: list[float]
    worth: list[float]  # rank-seconds, where the sample runs cheapest
    prices: list[Price]
    world_size: int

    def alone(self, price: Price, sample: int) -> float:
        return price.seconds_of_one(self.tokens[sample], self.attention[sample], self.attention_again[sample])


def plan_rounds(work: Work, prices: dict[int, Price], world_size: int) -> list[list[Pass]]:
    """Each round is built around the longest sample left, at the duration that wastes the least of the ranks' time."""
    order = np.lexsort((work.attention, work.tokens))
    work = work.take(order)
    worth = np.min([price.rank_seconds(work) for price in prices.values()], axis=0)
    tokens, attention, again = (column.tolist() for column in work)
    step = _Step(tokens, attention, again, worth.tolist(), list(prices.values()), world_size)

    def worth_per_second(one: _Round) -> float:
        done = sum(step.worth[sample] for _, samples in one.passes for sample in samples)
        return done / one.seconds if one.seconds else np.inf

    rounds: list[_Round] = []
    left = list(range(len(order)))
    while left:
        tries: list[_Round] = []
        for limit in _durations(step, left):
            tries.append(_fill_round(step, left, limit))
            if worth_per_second(tries[-1]) >= world_size * _FULL_ENOUGH:
                break
        rounds.append(max(tries, key=worth_per_second))
        left = rounds[-1].left
    rows = order.tolist()
    return [_lay_out(one, rows) for one in _with_level_end(step, rounds)]


def _durations(step: _Step, left: list[int]) -> list[float]:
    """The longest sample's time at each size, alone and in a pass that is full of its like."""
    longest = left[-1]
    tokens, attention, again = step.tokens[longest], step.attention[longest], step.attention_again[longest]
    durations = []
    for price in step.prices:
        if price.size <= tokens <= price.room[-1]:
            room = price.room[price.thrifty]
            if tokens * 2 > room:
                durations.append(step.alone(price, longest))
            if tokens <= room:
                durations.append(price.seconds_of_one(room, attention * room / tokens, again * room / tokens))
                break  # more ranks would only add exchanges
    return durations


def _fill_round(step: _Step, samples: list[int], limit: float) -> _Round:
    """Pass by pass: the longest sample that keeps to `limit`, on the fewest ranks, and then whatever else fits."""
    limit *= _ROUNDING
    left, passes, slowest, free = samples.copy(), [], 0.0, step.world_size
    ceilings = {price.size: _most_tokens(price, limit) for price in step.prices}
    while left and free:
        usable = [price for price in step.prices if price.size <= free]
        opener = len(left) - 1
        price = next((price for price in usable if step.alone(price, left[opener]) <= limit), None)
        if price is None:
            opener = max((_longest_to_join(step, left, one, (0, 0, 0), limit) for one in usable), default=-1)
            if opener < 0:
                break
            price = next(price for price in usable if step.alone(price, left[opener]) <= limit)
        seconds, members = _fill_pass(step, left, opener, price, limit, ceilings[price.size])
        passes.append((price.size, members))
        slowest, free = max(slowest, seconds), free - price.size
    return _Round(slowest, passes, left)


def _most_tokens(price: Price, limit: float) -> int:
    """No pass of more tokens keeps to `limit`, even if attention were free."""
    counts = range(price.size, price.room[-1] + 1)
    return price.size - 1 + bisect_right(counts, limit, key=lambda tokens: price.seconds_of_one(tokens, 0, 0))


def _fill_pass(
    step: _Step, left: list[int], position: int, price: Price, limit: float, ceiling: int
) -> tuple[float, list[int]]:
    """Takes samples out of `left`, from the one at `position` down."""
    members: list[int] = []
    tokens, attention, again, seconds = 0, 0.0, 0.0, 0.0
    while position >= 0:
        end = position + 1
        while position >= 0:
            sample = left[position]
            more = (
                tokens + step.tokens[sample],
                attention + step.attention[sample],
                again + step.attention_again[sample],
            )
            if (longer := price.seconds_of_one(*more)) > limit:
                break
            (tokens, attention, again), seconds = more, longer
            position -= 1
        members += left[position + 1 : end]
        del left[position + 1 : end]
        room = ceiling - tokens
        if price.token > 0:
            room = min(room, int(((limit - seconds) / price.token + 1) * price.size))
        short_enough = bisect_left(left, bisect_right(step.tokens, room), hi=position + 1)
        position = _longest_to_join(step, left, price, (tokens, attention, again), limit, short_enough)
    return seconds, members


def _longest_to_join(
    step: _Step, left: list[int], price: Price, held: tuple[int, float, float], limit: float, end: int | None = None
) -> int:
    """The position, before `end`, of the longest sample that a pass can take on top of `held`; -1 if there is none."""
    tokens, attention, again = held

    def too_long(sample: int) -> bool:
        more = tokens + step.tokens[sample], attention + step.attention[sample], again + step.attention_again[sample]
        return price.seconds_of_one(*more) > limit

    end = len(left) if end is None else end
    if end == 0 or not too_long(left[end - 1]):
        return end - 1
    # Time need not rise with tokens on a grid of several axes. Bisection still ends beside a sample that it has tried.
    return bisect_left(left, True, hi=end - 1, key=too_long) - 1


def _with_level_end(step: _Step, rounds: list[_Round]) -> list[_Round]:
    best, negligible = rounds, _CLOSE_ENOUGH * sum(one.seconds for one in rounds)
    for count in range(1, min(_MERGED_ROUNDS, len(rounds)) + 1):
        kept = rounds[:-count]
        samples = kept[-1].left if kept else list(range(len(step.tokens)))
        longest = min(step.alone(price, samples[-1]) for price in step.prices)
        low = max(longest, sum(step.worth[sample] for sample in samples) / step.world_size)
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
    """Falling powers of two, laid end to end, are aligned."""
    passes, rank = [], 0
    for size, samples in sorted(one.passes, key=lambda each: -each[0]):
        passes.append(Pass(size, rank, [rows[sample] for sample in samples]))
        rank += size
    return passes
