"""The runs that the tree is fitted on, and others, with no job in common, that score it."""

import itertools
import random
from collections.abc import Iterator

from support.slowdowns.catalogue import (
    CLEAR_FACTOR,
    capped_link,
    collections_in_turn,
    healthy,
    heavy_stage,
    mixed,
    straggler,
    too_few_cores,
    uneven_lengths,
)
from support.slowdowns.jobs import Job, ddp, flat, fsdp, grid
from support.slowdowns.trial import Case

FITTING_SEED, SCORING_SEED = 5, 2
# Every so many cases of a kind, one has its fault from the start.
FROM_THE_START_EVERY = 3


class _Draw:
    """The jobs and the ways of a cap take turns, in a drawn order. The faulty ranks are drawn, but first comes 0."""

    def __init__(self, seed: int) -> None:
        self._chance = random.Random(seed)
        self._ways = itertools.cycle(("out", "in", "both", "out"))

    def stragglers(self, jobs: list[Job], factors: list[float], *, count: int = 1, loader: bool = False) -> list[Case]:
        return [
            # A faint straggler is a fault only if it has an onset.
            Case(straggler(factor, *ranks[:count], loader=loader), job, late or factor < CLEAR_FACTOR)
            for factor, (job, ranks, late) in zip(factors, self._turns(jobs), strict=False)
        ]

    def links(self, jobs: list[Job], rates: list[int]) -> list[Case]:
        return [
            Case(capped_link(ranks[0], rate, next(self._ways), in_a_pair=len(ranks) == 2), job, late)
            for rate, (job, ranks, late) in zip(rates, self._turns(jobs), strict=False)
        ]

    def mixtures(self, jobs: list[Job], faults: list[tuple[float, int]]) -> list[Case]:
        """Every second one has its two faults on different ranks."""
        return [
            Case(mixed(straggler(factor, ranks[0]), capped_link(ranks[turn % 2], rate, next(self._ways))), job, late)
            for turn, ((factor, rate), (job, ranks, late)) in enumerate(zip(faults, self._turns(jobs), strict=False))
        ]

    def _turns(self, jobs: list[Job]) -> Iterator[tuple[Job, list[int], bool]]:
        for turn, job in enumerate(itertools.cycle(self._chance.sample(jobs, len(jobs)))):
            ranks = self._chance.sample(range(job.layout.size), job.layout.size)
            if turn == 0 and len(jobs) > 1:
                ranks.sort(key=bool)
            yield job, ranks, (turn + 1) % FROM_THE_START_EVERY > 0


def _heavy(job: Job, stage: int, factor: float) -> Case:
    return Case(heavy_stage(job, stage, factor), job, late=False)


def fitting() -> list[Case]:
    draw = _Draw(FITTING_SEED)
    large = [flat(4, 2), ddp(3, 2), ddp(4, 1), flat(5, 1), ddp(3, 3, buckets=4), fsdp(3, 1)]
    small = [flat(4), ddp(3), ddp(4, buckets=4), fsdp(3), grid(2, 2), grid(1, 2, 2), ddp(6), grid(2, 2, 2)]
    return [
        *draw.links(large, [200, 100, 400, 150, 300, 100]),
        *draw.mixtures(large, [(1.5, 200), (2, 100), (1.3, 300), (3, 150), (1.6, 120)]),
        *draw.links([flat(2, 2)], [200]),
        *draw.stragglers(small, [1.05, 1.1, 1.1, 1.2, 1.3, 1.5, 2, 5]),
        *draw.stragglers([ddp(4, 1)], [1.4], loader=True),
        *draw.stragglers([flat(6)], [1.5], count=2),
        Case(collections_in_turn(80, 4), ddp(4)),
        Case(uneven_lengths("uniform"), ddp(4), late=False),
        Case(uneven_lengths("long_tailed"), flat(4)),
        _heavy(grid(1, 2, 2), 1, 1.5),
        Case(healthy(), ddp(4, buckets=4), late=False),
        Case(healthy(), grid(2, 2, 2), late=False),
        Case(healthy(network=True), flat(4, 2), late=False),
        Case(too_few_cores(2, 3), flat(4)),
    ]


def scoring() -> list[Case]:
    draw = _Draw(SCORING_SEED)
    large = [flat(3, 4), flat(6, 1), ddp(5, 1.5), ddp(4, 2.5), ddp(4, 2, buckets=5), fsdp(4, 1.5), grid(2, 3, 1, 2)]
    small = [flat(3), flat(8), ddp(5), ddp(2), ddp(3, buckets=8), ddp(5, buckets=6), fsdp(4, layers=3), fsdp(5)]
    grids = [grid(2, 3), grid(3, 2), grid(1, 3, 2, microbatches=3), grid(2, 2, 2, microbatches=2), grid(1, 2, 3)]
    return [
        *draw.links(large, [250, 80, 160, 500, 120, 60, 350, 220]),
        *draw.links([ddp(2, 3)], [250]),
        *draw.mixtures(large, [(1.4, 250), (2.5, 80), (1.8, 160), (4, 130), (1.7, 350), (2.2, 180), (1.35, 220)]),
        *draw.stragglers(small, [1.05] * 5 + [1.1] * 5 + [1.15, 1.25, 1.7, 4]),
        *draw.stragglers(grids, [1.05, 1.1, 1.1, 1.25, 1.6, 3]),
        *draw.stragglers(small, [1.1, 1.35, 2.5], loader=True),
        *draw.stragglers([flat(8), ddp(5), grid(2, 3)], [1.25, 1.8], count=2),
        Case(collections_in_turn(40, 2), flat(3)),
        Case(collections_in_turn(150, 6), ddp(5), late=False),
        Case(collections_in_turn(100, 5), ddp(3, buckets=8)),
        Case(collections_in_turn(60, 3), grid(2, 3)),
        Case(uneven_lengths("lognormal"), ddp(5), late=False),
        Case(uneven_lengths("two_sizes"), flat(8), late=False),
        Case(uneven_lengths("uniform"), fsdp(4, layers=3)),
        Case(uneven_lengths("long_tailed"), ddp(5, buckets=6), late=False),
        Case(uneven_lengths("lognormal"), grid(2, 3), late=False),
        _heavy(grid(1, 2, 3), 0, 1.8),
        _heavy(grid(2, 2, 2, microbatches=2), 1, 1.4),
        _heavy(grid(1, 3, 2, microbatches=3), 0, 1.3),
        Case(healthy(), ddp(5, buckets=6), late=False),
        Case(healthy(), fsdp(4, layers=3), late=False),
        Case(healthy(), grid(1, 3, 2, microbatches=3), late=False),
        Case(healthy(network=True), ddp(4, 2.5), late=False),
        Case(too_few_cores(0, 1, on_cpu=0.5), ddp(5)),
        Case(too_few_cores(1, 2, on_cpu=0.3, hog=True), flat(3), late=False),
    ]
