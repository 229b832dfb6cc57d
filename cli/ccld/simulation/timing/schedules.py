"""Computes the waits within a step. Times count from its start, and arrays are by step, [operation,] and rank.

A collective starts on a rank when it is ready and the one before has ended. It ends on all members together, one
transfer time after the last member started it.
"""

from typing import NamedTuple

import numpy as np

from .layout import REPLICAS, STAGES, Array
from .work import FORWARD_SHARE


class Collectives(NamedTuple):
    """When each data-parallel collective was ready on each rank, and when it ended."""

    ready: Array
    end: Array
    done: Array  # when the rank finished the step's computation


class Passes(NamedTuple):
    done: Array
    waited: Array  # in sends and receives
    longest_wait: Array


def in_turn(ready: Array, transfers: Array, done: Array) -> Collectives:
    moved = transfers.cumsum(axis=1)
    held = np.maximum.accumulate(ready.max(REPLICAS, keepdims=True) - (moved - transfers), axis=1)
    return Collectives(ready, moved + held, done)


def buckets(lead: Array, compute: Array, transfers: Array) -> Collectives:
    """Schedule DDP: each bucket is reduced when the backward pass fills it, and only the step's end waits for it."""
    shares = np.linspace(FORWARD_SHARE, 1, transfers.shape[1] + 1)[1:].reshape(-1, 1, 1, 1)
    return in_turn(lead[:, None] + compute[:, None] * shares, transfers, lead + compute)


def pipeline(lead: Array, compute: Array, hop: Array, microbatches: int) -> Passes:
    """Approximate 1F1B: one microbatch goes through all stages and back, and the slowest stage sets the pace."""
    each = compute / microbatches + 2 * hop
    whole, earlier = each.sum(STAGES, keepdims=True), each.cumsum(STAGES) - each
    began = lead.max(STAGES, keepdims=True)
    done = began + whole + (microbatches - 1) * each.max(STAGES, keepdims=True) - (1 - FORWARD_SHARE) * earlier
    waited = done - lead - compute
    first_forward, first_backward = began - lead + FORWARD_SHARE * earlier, whole - earlier - each
    longest = np.maximum(np.maximum(first_forward, (1 - FORWARD_SHARE) * first_backward), waited / microbatches)
    return Passes(done, waited, np.minimum(longest, waited))
