"""`Plan` and `Placement`, the planner's public result: which ranks run each sample of a step."""

from dataclasses import dataclass
from functools import cached_property

# The max ranks that a printed plan lists. A larger plan shows only the busiest and the least busy.
_PRINTED_RANKS = 8


@dataclass(frozen=True)
class Placement:
    """One forward and backward pass: samples concatenated into one row, which is split evenly over `ranks`."""

    ranks: range
    sample_ids: tuple[int, ...]
    tokens: int  # over all its ranks
    recomputed_layers: int
    seconds: float  # as planned


@dataclass(frozen=True)
class Plan:
    """The forward and backward passes of one step. Each rank runs its passes in the order of `placements`.

    With `lockstep`, every rank runs the same number of passes, and all ranks run their n-th pass together. A pass with
    no samples then means that its rank has no work in that round.
    """

    world_size: int
    placements: tuple[Placement, ...]
    lockstep: bool = False

    def of_rank(self, rank: int) -> list[Placement]:
        """Return the passes that `rank` takes part in, in order."""
        return list(self._by_rank[rank]) if 0 <= rank < self.world_size else []

    @cached_property
    def rank_seconds(self) -> tuple[float, ...]:
        """The planned working time of each rank, without waits."""
        return tuple(sum((one.seconds for one in passes), 0.0) for passes in self._by_rank)

    @cached_property
    def seconds(self) -> float:
        """The planned duration of the step's passes, without gradient reduction and the optimizer."""
        if self.lockstep:
            return sum((max(one.seconds for one in passes) for passes in zip(*self._by_rank, strict=True)), 0.0)
        return max(self.rank_seconds)

    @property
    def idle_share(self) -> float:
        """The fraction of all ranks' time that the plan leaves idle, from 0 to 1."""
        return max(0.0, 1 - sum(self.rank_seconds) / (self.world_size * self.seconds)) if self.seconds else 0.0

    def __str__(self) -> str:
        samples = sum(len(one.sample_ids) for one in self.placements)
        tokens = sum(one.tokens for one in self.placements)
        lines = [
            f"samples: {samples:,}, tokens: {tokens:,}, ranks: {self.world_size:,}{' in lockstep' * self.lockstep}, "
            f"planned: {self.seconds:.3f} s, idle: {self.idle_share:.1%}",
            "rank  seconds  passes     tokens  most recomputed  parallel sizes",
        ]
        if self.world_size <= _PRINTED_RANKS:
            return "\n".join(lines + [self._row(rank) for rank in range(self.world_size)])
        ranks, half = sorted(range(self.world_size), key=lambda rank: -self.rank_seconds[rank]), _PRINTED_RANKS // 2
        between = f" ...  {self.world_size - _PRINTED_RANKS:,} more ranks, whose times lie between these"
        return "\n".join([*lines, *map(self._row, ranks[:half]), between, *map(self._row, ranks[-half:])])

    def _row(self, rank: int) -> str:
        passes = [one for one in self._by_rank[rank] if one.sample_ids]
        tokens = sum(-(-one.tokens // len(one.ranks)) for one in passes)
        recomputed = max((one.recomputed_layers for one in passes), default=0)
        sizes = ", ".join(map(str, sorted({len(one.ranks) for one in passes}, reverse=True))) or "-"
        return f"{rank:4}  {self.rank_seconds[rank]:7.3f}  {len(passes):6}  {tokens:9,}  {recomputed:15}  {sizes}"

    @cached_property
    def _by_rank(self) -> list[list[Placement]]:
        by_rank: list[list[Placement]] = [[] for _ in range(self.world_size)]
        for placement in self.placements:
            for rank in placement.ranks:
                by_rank[rank].append(placement)
        return by_rank
