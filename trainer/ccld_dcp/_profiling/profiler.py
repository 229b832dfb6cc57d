"""Times and measures the user's model, and fits the cost model. It never runs a pass that might run out of memory."""

import math
from dataclasses import dataclass

import numpy as np

from .._data.samples import shrunk
from .._planning.costs import Costs, Exchange, Grids, Rates, share_of_heads
from .dry_run import DryRun, Pack
from .fitting import Peaks, capacities, fit_terms
from .inspection import Anatomy

_FIRST_TOKENS = 16
_MAX_GROWTH = 4  # in tokens, from one pass to the next, and from the largest measured pass to the largest planned
_MIN_GROWTH = 1.05  # a smaller increase is not worth another pass
# Passes stop growing once their fixed costs are negligible: they take this long, and their memory is this proportional.
_LONG_PASS_S, _PROPORTIONAL = 0.25, 0.95
_REPEATS = 3  # the median of 3 runs ignores the warm-up, or one disturbance
_STEADY_PASS_S = 0.5  # a pass this long is hardly affected by either, so it runs once
# The min share of the largest pass's time that is charged to tokens. Otherwise noise can make a tiny model's tokens
# cost nothing, and the planner would have nothing to balance.
_MIN_TOKEN_SHARE = 0.01
_USABLE = 0.95  # of the budget, under the tightest bound; the rest is for scratch space, which a CPU does not count
_MAX_SAMPLES = 1024  # in a synthetic pass, so that profiling a data set of tiny samples does not take too long


@dataclass(frozen=True)
class Demands:
    """The sample shapes and the largest pass that a data set needs, which the profile must cover."""

    longest: tuple[int, ...]
    typical: tuple[int, ...]  # the grid of the sample that holds the median token
    tokens: int  # max tokens in one pass, over all its ranks

    @classmethod
    def of(cls, grids: Grids, tokens_per_step: int) -> "Demands":
        tokens = grids.prod(axis=1)
        order = np.argsort(tokens, kind="stable")
        typical = order[np.searchsorted(np.cumsum(tokens[order]), tokens.sum() / 2)]
        max_tokens = max(int(tokens.max()), min(tokens_per_step, int(tokens.sum())))
        return cls(tuple(grids[order[-1]].tolist()), tuple(grids[typical].tolist()), max_tokens)


@dataclass(frozen=True)
class _Timing:
    pack: Pack
    size: int
    recomputed: bool  # True if every layer was recomputed, False if none was
    computing: float
    exchanging: float

    @property
    def held(self) -> int:
        return -(-sum(map(math.prod, self.pack)) // self.size)


class Profiler:
    """Measures a model's `Costs`. It decides only from values that all ranks share, so all run the same passes."""

    def __init__(self, dry_run: DryRun, anatomy: Anatomy, demands: Demands, budget: int) -> None:
        self._dry_run, self._anatomy, self._demands, self._budget = dry_run, anatomy, demands, budget
        self._world, self._layers = dry_run.model.world, len(dry_run.model.blocks)
        self._timings: list[_Timing] = []
        self._kept = np.ones(self._layers)  # the bytes that each block keeps for the backward pass
        self._sample_tokens = 0  # the memory of a sample's own fields, in tokens

    def measure(self, sizes: list[int]) -> Costs:
        capacity = {}
        start = _FIRST_TOKENS
        for size in sizes:
            wanted = min(self._dry_run.max_tokens, -(-self._demands.tokens // size))
            plain = recomputed = self._grow(size, False, start, wanted)
            if size == 1:
                self._weigh_samples()
                start = max(start, plain.tokens[-1] // _MAX_GROWTH)
                self._vary(False, plain.tokens[-1])
            if self._layers and plain.bound(wanted) > self._budget:
                recomputed = self._grow(size, True, plain.tokens[-1], wanted)
                if size == 1:
                    self._vary(True, recomputed.tokens[-1])
            capacity[size] = self._capacities(size, plain, recomputed)
            if size > 1:
                self._time(_filled(self._demands.typical, size * min(2, wanted)), size, False)
        exchanges = {size: self._fit_exchange(size) for size in sizes}
        heads, masks = self._anatomy.heads, self._anatomy.masks
        return Costs(self._layers, heads, masks, *self._fit_rates(), exchanges, capacity, self._sample_tokens)

    def _capacities(self, size: int, plain: Peaks, recomputed: Peaks) -> tuple[int, ...]:
        """Return the max tokens on a rank, for each number of recomputed layers."""
        shares = [0.0, *np.cumsum(self._kept) / max(1, self._kept.sum())]
        max_tokens = max(math.prod(self._demands.longest), _MAX_GROWTH * recomputed.tokens[-1])
        max_tokens = min(max_tokens, self._dry_run.max_tokens)
        found = capacities(plain, recomputed, shares, self._budget, max_tokens)
        if recomputed is plain or self._layers < 2:
            return found
        # Recomputing the last layer saves little, since the backward pass needs it at once. So the others save more
        # than their shares of full recomputation, and a pass that recomputes only them gives a tighter bound.
        shard = self._dry_run.shard(_filled(self._demands.longest, size * plain.tokens[-1]), size, self._layers - 1)
        peak = max(self._world.gather(self._dry_run.measure_memory(shard)[0]))
        shares = [share / shares[-2] for share in shares[:-1]]
        tighter = capacities(plain, Peaks(plain.tokens[-1:], (peak,)), shares, int(_USABLE * self._budget), max_tokens)
        return tuple(map(max, found, (*tighter, tighter[-1])))

    def _weigh_samples(self) -> None:
        """Measure how many tokens take as much memory as one sample's own fields, with or without recomputation."""
        dry_run = self._dry_run
        long = shrunk(self._demands.longest, min(_FIRST_TOKENS, dry_run.max_tokens))
        short = shrunk(long, max(1, math.prod(long) // 2))
        for recomputed in {0, self._layers} if dry_run.model.layout.per_sample and short != long else ():
            held = [dry_run.held_bytes(dry_run.shard(pack, 1, recomputed)) for pack in ([short], [short] * 2, [long])]
            one, two, longer = self._world.broadcast(held)
            token = max(1, longer - one) / (math.prod(long) - math.prod(short))
            self._sample_tokens = max(self._sample_tokens, math.ceil((two - one) / token) - math.prod(short))

    def _grow(self, size: int, recomputed: bool, start: int, wanted: int) -> Peaks:
        """Measure larger and larger passes. Each grows only as far as the previous one proves to fit in memory."""
        tokens, peaks = [min(start, wanted)], list[int]()
        while True:
            pack = _filled(self._demands.longest, size * tokens[-1])
            peaks.append(max(1, self._measure_memory(pack, size, recomputed), *peaks))
            seconds = self._time(pack, size, recomputed)
            growth = min(_MAX_GROWTH, self._budget / peaks[-1], wanted / tokens[-1])
            settled = len(peaks) > 1 and peaks[-1] / peaks[-2] >= _PROPORTIONAL * tokens[-1] / tokens[-2]
            following = int(growth * tokens[-1])
            if following < max(_MIN_GROWTH * tokens[-1], tokens[-1] + 1) or (settled and seconds > _LONG_PASS_S):
                return Peaks(tuple(tokens), tuple(peaks))
            tokens.append(following)

    def _vary(self, recomputed: bool, tokens: int) -> None:
        """Time the same token count in other sample shapes, to separate the cost of tokens from that of attention."""
        longest, typical = self._demands.longest, self._demands.typical
        grids = {typical, shrunk(typical, max(1, min(tokens, math.prod(typical)) // _MAX_GROWTH))}
        if len(longest) > 1:
            grids |= {shrunk(longest, max(1, tokens // 2), first=axis) for axis in range(len(longest))}
        for grid in sorted(grids):
            fitting = max(1, tokens * math.prod(grid) // (math.prod(grid) + self._sample_tokens))
            self._time(_filled(grid, min(fitting, _MAX_SAMPLES * math.prod(grid))), 1, recomputed)

    def _measure_memory(self, pack: Pack, size: int, recomputed: bool) -> int:
        peak, kept = self._dry_run.measure_memory(self._dry_run.shard(pack, size, recomputed * self._layers))
        peaks, all_kept = zip(*self._world.gather((peak, kept)), strict=True)
        if size == 1 and not recomputed:
            self._kept = np.maximum(1, all_kept[0])
        return int(max(peaks))

    def _time(self, pack: Pack, size: int, recomputed: bool) -> float:
        """Record a pass's median time over runs and ranks, so that a slow rank later stands out against its plan."""
        shard = self._dry_run.shard(pack, size, recomputed * self._layers)
        runs = [self._dry_run.time(shard)]
        if max(self._world.gather(sum(runs[0]))) < _STEADY_PASS_S:
            runs += [self._dry_run.time(shard) for _ in range(_REPEATS - 1)]
        own = np.median(runs, axis=0).tolist()
        ranks = np.array(self._world.gather(own)[: self._world.size // size * size]).reshape(-1, size, 2)
        # Ranks may get different numbers of heads. Those with the most set the pace, and wait the least.
        groups = ranks[:, : self._anatomy.heads % size or size]
        computing, exchanging = np.median(groups.reshape(-1, 2), axis=0).tolist()
        self._timings.append(_Timing(pack, size, recomputed, computing, exchanging))
        return float(computing)

    def _fit_rates(self) -> tuple[Rates, Rates]:
        rows = []
        for timing in self._timings:
            share = share_of_heads(self._anatomy.heads, timing.size)
            pairs = [share * mask.pairs(np.array(timing.pack)).sum() for mask in self._anatomy.masks]
            samples = share * len(timing.pack) * bool(self._dry_run.model.layout.per_sample)
            row = np.array([1, timing.held, *pairs, samples])
            rows.append([*row, *row * timing.recomputed])
        seconds = [timing.computing for timing in self._timings]
        terms = fit_terms(rows, seconds, seconds)
        plain, again = terms[: len(terms) // 2], terms[len(terms) // 2 :]
        largest = max(self._timings, key=lambda timing: timing.held)
        plain[1] = max(plain[1], _MIN_TOKEN_SHARE * largest.computing / largest.held)
        first, second = (Rates(each[0], each[1], tuple(each[2:-1]), each[-1]) for each in (plain, again))
        return first, second

    def _fit_exchange(self, size: int) -> Exchange:
        """Fit the communication time at one parallel size. At size 1, that is the wait for FSDP's weights."""
        timings = [timing for timing in self._timings if timing.size == size]
        rows = [np.array([1, timing.held]) * (1.5 if timing.recomputed else 1) for timing in timings]
        wholes = [timing.computing + timing.exchanging for timing in timings]
        return Exchange(*fit_terms(rows, [timing.exchanging for timing in timings], wholes))


def _filled(grid: tuple[int, ...], tokens: int) -> Pack:
    """Return sample grids that total exactly `tokens`, each as close to `grid` as possible."""
    pack: list[tuple[int, ...]] = []
    while tokens:
        grid = shrunk(grid, tokens)
        count, tokens = divmod(tokens, math.prod(grid))
        pack += [grid] * count
    return pack
