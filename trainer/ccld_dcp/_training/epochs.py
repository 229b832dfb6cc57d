"""One epoch of a data set: which steps it has, and how they are loaded from any step on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from .._data.examples import Examples
from .._data.loading import IndexedSteps, LoadedStep, StepLoader
from .._planning.planner import check_fit
from .._profiling.profiler import Demands
from .._profiling.profiles import Profile
from .._runtime.model import Model
from .progress import Progress

# Checks and profiles the model, on all ranks together.
Fit = Callable[[Examples, Demands], tuple[Profile, StepLoader]]


class Epoch(Protocol):
    fresh: Progress  # at the epoch's start, with no earlier steps counted
    fitted: tuple[Profile, StepLoader] | None

    def prepare(self, saved: Progress) -> tuple[Profile, StepLoader]:
        """Check and profile the model, and set `fitted`. `saved` is the position that may be resumed."""

    def loads(self, start: Progress) -> Iterator[tuple[LoadedStep, Progress, Profile]]:
        """Yield each step from `start` on, with the position after it and the profile that it was planned with."""


@dataclass
class IndexedEpoch:
    """An epoch of a data set that is indexed by number, whose lengths are all known at the start."""

    model: Model
    fit: Fit
    steps: IndexedSteps
    kinds: list[int]  # a sample of each kind
    workers: int
    fresh: Progress
    fitted: tuple[Profile, StepLoader] | None = None

    def prepare(self, saved: Progress) -> tuple[Profile, StepLoader]:
        grids = self.steps.grids
        tokens = grids.prod(axis=1)
        self.model.hugging_face.check_length(int(tokens.argmax()), int(tokens.max()))
        examples = self.steps.source.examples([int(tokens.argmax()), *self.kinds])
        profile, loader = self.fit(examples, Demands.of(grids, self.fresh.tokens_per_step))
        check_fit(grids, profile.costs, self.model.world.size)
        self.fitted = profile, loader
        return self.fitted

    def loads(self, start: Progress) -> Iterator[tuple[LoadedStep, Progress, Profile]]:
        profile, loader = self.fitted or self.prepare(start)
        loads = self.steps.read(loader, start.done, self.workers, self.model.copy_stream is not None)
        for done, load in enumerate(loads, start.done + 1):
            yield load, start.at(done), profile
