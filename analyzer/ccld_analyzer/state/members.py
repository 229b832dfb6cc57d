"""The table of members: how far each rank has come in each of its communicators."""

import math
from enum import IntFlag
from typing import NamedTuple

import numpy as np

from ccld_proto import codes

from .columns import Column, Sorted, Table, column

# Enough bits for any local rank, and for one extra value that means none.
LOCAL_RANK_BITS = 21
NO_CALL = 2**63 - 1


class Condition(IntFlag):
    """The flags of a communicator, as one member sees it. ccld_proto.codes says what each one means."""

    NONE = 0
    CLOSED = codes.COMMUNICATOR_CLOSED
    CAPTURED = codes.COMMUNICATOR_CAPTURED
    UNTRUSTED = codes.COMMUNICATOR_UNTRUSTED
    PEERS_LOST = codes.COMMUNICATOR_PEERS_LOST
    CALLS_ONLY = codes.COMMUNICATOR_CALLS_ONLY
    FOLLOWED = codes.COMMUNICATOR_FOLLOWED
    REPLAYS_TIMED = codes.COMMUNICATOR_REPLAYS_TIMED
    BACKGROUND = codes.COMMUNICATOR_BACKGROUND


class Exchanges(NamedTuple):
    """A member's counts of sends to one peer, and of receives from it."""

    sends: int = 0
    receives: int = 0
    sends_started: int = 0
    receives_started: int = 0


def peer_keys(members: Column, peers: Column) -> Column:
    return np.asarray(members.astype(np.int64) << LOCAL_RANK_BITS | peers)


class Peers(Sorted):
    """Each member's counts of sends and receives with each peer. A key holds the member's row and the peer."""

    counts = column(np.int64, shape=(len(Exchanges._fields),))

    @property
    def member(self) -> Column:
        return self.key >> LOCAL_RANK_BITS

    @property
    def peer(self) -> Column:
        return self.key & ((1 << LOCAL_RANK_BITS) - 1)


class Members(Table):
    """One row for each local rank of each communicator, in the order of the table of communicators."""

    communicator = column(np.int32)
    local_rank = column(np.int32)
    rank = column(np.int32, -1)  # the rank's row; -1 if the member has not been reported
    number = column(np.uint32)  # the rank's own number for the communicator
    condition = column(np.uint8)
    calls = column(np.int64)
    settled_call = column(np.int64)  # the highest call known to have completed
    submitted = column(np.int64)
    started = column(np.int64)
    completed = column(np.int64)
    unseen = column(np.int64)  # operations whose time is missing from the totals
    timed = column(np.int64)
    answered_call = column(np.int64)  # the last call that its agent has sent on request
    unseen_at = column(np.float64, -math.inf)
    exchanged_at = column(np.float64, -math.inf)
    moved_at = column(np.float64, -math.inf)  # when a change in its counts was last reported
    may_finish_early = column(bool)  # it has made a call that had a root or was asynchronous
    hash = column(np.int64)  # its rolling hash at the last call that was compared
    # Valid while the rank is quiet: whether the member has pending operations, the lowest call among the trusted ones,
    # and whether one of them is a receive from any rank.
    has_pending = column(bool)
    first_pending_call = column(np.int64, NO_CALL)
    receives_from_any = column(bool)

    def __init__(self) -> None:
        super().__init__()
        self.peers = Peers()

    def has(self, condition: Condition) -> Column:
        return np.asarray(self.condition & int(condition) != 0)
