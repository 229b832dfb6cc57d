"""`Steps`, which `run.steps` returns. Each pass over it runs an epoch, and records in the run's state how far it is."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from .._data.loading import LoadedStep
from .._profiling.profiles import Profile
from .._runtime.model import Model
from .epochs import Epoch
from .progress import Progress
from .reporting import Reporter
from .step import Step

_log = logging.getLogger("ccld_dcp")


@dataclass
class RunState:
    """What all of a run's `Steps` share."""

    model: Model
    reporter: Reporter
    progress: Progress = dataclasses.field(default_factory=Progress)
    profile: Profile | None = None
    resuming: bool = False  # a state was loaded, and no step has been trained since
    restores: int = 0  # how many states were loaded


class Steps(Iterator[Step]):
    """A data set's steps. Each `for` loop over them runs the next epoch, or the rest of one that was left early.

    A loop under `torch.no_grad()` is an evaluation, and always runs the first epoch from its start.
    """

    def __init__(self, state: RunState, open_epoch: Callable[[int], Epoch], first: int | None) -> None:
        self._state, self._open, self._first, self._first_given = state, open_epoch, first or 0, first is not None
        self._may_train, self._restores = torch.is_grad_enabled(), state.restores
        self._pass: _Pass | None = None
        self._epoch = open_epoch(self._first)
        saved = state.progress if state.resuming and self._may_train else Progress()
        if self._first >= saved.epoch:
            self._epoch.prepare(saved)

    def __iter__(self) -> Iterator[Step]:
        current, training = self._current(), self._may_train and torch.is_grad_enabled()
        if current and current.by_next and current.training == training and not current.finished:
            current.by_next = False
        elif not training:
            current = self._begin(self._first)
        elif not current or current.outcome.evaluating:
            current = self._pass = self._begin(current.position.epoch if current else self._first)
        elif current.last is not None and not current.outcome.ran and not current.by_next:
            yield current.last  # the last loop took it and left, as `next(iter(steps))` does
        elif current.finished:
            current = self._pass = self._begin(current.position.epoch + 1)
        yield from current

    def __next__(self) -> Step:
        current = self._pass = self._current() or self._begin(self._first)
        current.by_next = True
        return next(current)

    def _current(self) -> "_Pass | None":
        """Return the latest pass, or None if there was none since a state was loaded."""
        if self._restores != self._state.restores:
            self._restores, self._pass = self._state.restores, None
            self._epoch.fitted = None  # the loaded state has its own profile
        return self._pass

    def _begin(self, number: int) -> "_Pass":
        state, training = self._state, self._may_train and torch.is_grad_enabled()
        if number != self._epoch.fresh.epoch:
            self._epoch = self._open(number)
        fresh = dataclasses.replace(self._epoch.fresh, steps=state.progress.steps)
        start = state.progress.resumed_in(fresh) if state.resuming and training else fresh
        if start is None and not number and not self._first_given and not state.model.world.rank:
            # A loop over range(saved_epoch, n) looks the same from here as one over range(n), but would end early.
            _log.warning(
                "The loaded state is in epoch %d, so that many loops over these steps yield nothing. That is right if "
                "your loop counts epochs from 0. If it starts later, pass its first epoch to run.steps as epoch=.",
                state.progress.epoch,
            )
        return _Pass(state, self._epoch, start or fresh.at(fresh.total), training)


class SizedSteps(Steps):
    def __len__(self) -> int:
        """Return the number of steps in the whole epoch that was begun last, or in the first."""
        return self._epoch.fresh.total


@dataclass
class _Outcome:
    """What the user's loop did with a step. It is apart from `_Pass`, so that a kept step keeps no worker alive."""

    ran: bool = False
    evaluating: bool = False


class _Pass(Iterator[Step]):
    """Yields an epoch's steps from `start`, and counts each as done once trained or skipped. Evaluation counts none."""

    def __init__(self, state: RunState, epoch: Epoch, start: Progress, training: bool) -> None:
        self._state, self._epoch, self.training = state, epoch, training
        self.position, self.outcome = start, _Outcome(evaluating=not training)
        self.last: Step | None = None
        self.by_next = False  # whether the user calls `next` on the steps, and has no loop over them
        self._loads: Iterator[tuple[LoadedStep, Progress, Profile]] | None = None
        self._profile: Profile | None = None

    @property
    def finished(self) -> bool:
        return self.position.done == self.position.total

    def __next__(self) -> Step:
        state = self._state
        if self.last is not None:
            _record(state, self.position, self._profile, self.outcome, not self.outcome.evaluating)
        # An error ends the generator. If the user goes on after it, a new one starts at the same step.
        loads, self._loads, self.last = self._loads, None, None
        if self.finished:
            state.reporter.flush()
            raise StopIteration
        loads = loads or self._epoch.loads(self.position)
        load, self.position, profile = next(loads)
        self._loads, self._profile = loads, profile if self.training else None
        self.outcome = _Outcome(evaluating=self.outcome.evaluating)
        done = functools.partial(_record, state, self.position, self._profile, self.outcome)
        self.last = Step(state.model, load, self.position.steps - 1, state.reporter, done)
        return self.last


def _record(state: RunState, after: Progress, profile: Profile | None, outcome: _Outcome, training: bool) -> None:
    outcome.ran, outcome.evaluating = True, not training
    if profile and training:
        state.progress, state.profile, state.resuming = after, profile, False
