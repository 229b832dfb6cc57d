"""Finds a forward pass of a replicated model that no backward pass followed, as when a rank skips a bad batch."""

from __future__ import annotations

import functools
import traceback
import weakref
from collections import deque
from typing import Any, NamedTuple

import torch
from torch.utils.data.dataloader import _BaseDataLoaderIter

from . import _dispatch
from ._slips import DROPPED_PASS, ODD_PASS, Slips

# A rank has a routine once this many gradient reductions in a row have followed the same number of passes.
_ROUTINE = 3
# More passes than this before one backward pass are an evaluation or a generation, and no skipped batches.
_MOST_PASSES = 16
_MOST_OUTPUTS = _MOST_SITES = 32
_loaders: deque[weakref.ref[Any]] = deque(maxlen=8)


class _Mark:
    """Lives as long as the autograd graph that holds it. Holding the graph itself would keep its activations."""


class _Pass(NamedTuple):
    mark: weakref.ref[_Mark] | None  # None if its graph is unknown, or the model was not training
    drew: bool  # a DataLoader has given a batch since the pass before
    common_calls: int
    site: int  # a hash of the stack that ran it


class Passes:
    """The forward passes since the last gradient reduction."""

    def __init__(self, slips: Slips) -> None:
        self._slips = slips
        self._open: list[_Pass] = []
        self._drawn: list[int] = []
        self._sites: set[int] = set()  # of the routine's passes that led to a backward pass
        self._fewest, self._streak, self._fed, self._finished = 0, 0, False, False

    def note_forward(self, output: Any, frame: Any, common_calls: int, *, training: bool) -> None:
        """Note a pass. `common_calls` counts the calls so far in which all replicas took part."""
        if self._finished:
            self.forget()
        drawn = batches_drawn()
        if len(self._open) <= _MOST_PASSES:
            site = hash(tuple((one.f_code.co_filename, line) for one, line in traceback.walk_stack(frame)))
            self._open.append(_Pass(_mark(output) if training else None, drawn != self._drawn, common_calls, site))
        self._drawn = drawn

    def note_backward(self) -> None:
        """Note a backward pass, which may reduce no gradients."""
        self._finished = True

    def forget(self) -> None:
        self._open, self._finished = [], False

    def note_reduction(self) -> bool:
        """Judge the passes that this reduction follows, and return whether there were any."""
        passes = self._open
        if not passes:
            return False
        self.forget()
        if not self._fewest:
            self._slips.watch_passes()
        if 0 < self._fewest < len(passes):
            sure = self._streak >= _ROUTINE and len(passes) <= _MOST_PASSES
            dropped = sure and any(map(self._was_dropped, passes, passes[1:]))
            self._slips.add(DROPPED_PASS if dropped else ODD_PASS, self._slips.reached, self._slips.steps + 1)
            self._streak = 0
        else:
            self._streak = self._streak + 1 if len(passes) == self._fewest else 1
            self._fewest, self._fed = len(passes), passes[0].drew
            if self._streak == 1 or len(self._sites) > _MOST_SITES:
                self._sites.clear()
            self._sites.update(one.site for one in passes if one.mark and one.mark())
        return True

    def _was_dropped(self, one: _Pass, following: _Pass) -> bool:
        if one.mark is None or one.mark() is not None:
            return False  # its output may be part of the loss
        if one.site not in self._sites:
            return False  # other code ran it, as for a sample or an evaluation
        if one.common_calls != following.common_calls:
            return False  # the replicas may have agreed to skip it
        return not self._fed or (one.drew and following.drew)  # a retry has no batch of its own


def batches_drawn() -> list[int]:
    """Return a value that changes whenever a DataLoader gives a batch."""
    loaders = (reference() for reference in tuple(_loaders))
    return [id(one) + getattr(one, "_num_yielded", 0) for one in loaders if one is not None]


def watch_loaders() -> None:
    """Keep track of DataLoaders' iterators, which count their own batches."""
    original = _BaseDataLoaderIter.__init__

    @functools.wraps(original)
    def initialize(iterator: Any, *arguments: Any, **keywords: Any) -> None:
        original(iterator, *arguments, **keywords)
        if not torch.compiler.is_compiling():
            _loaders.append(weakref.ref(iterator))

    _dispatch.hide_from_dynamo(initialize)
    _BaseDataLoaderIter.__init__ = initialize  # type: ignore[method-assign, assignment]


def _mark(output: Any) -> weakref.ref[_Mark] | None:
    """Put one mark on the graph of each tensor in a model's output. Return None if it may have others."""
    mark, parts, marked = _Mark(), [output], False
    for part in parts:
        if isinstance(part, torch.Tensor):
            # Changing a view in place replaces the view's node, but not that of its base.
            node: Any = (part if part._base is None else part._base).grad_fn
            if node is not None:
                node.metadata["ccld"], marked = mark, True
        elif isinstance(part, (dict, list, tuple)):
            if len(parts) + len(part) > _MOST_OUTPUTS:
                return None
            parts.extend(part.values() if isinstance(part, dict) else part)
        elif not isinstance(part, (int, float, str, type(None))):
            return None
    return weakref.ref(mark) if marked else None
