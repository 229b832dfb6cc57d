"""Calls and their hashes, into each communicator's agreement. `members` are rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ccld_proto import tables as layout
from ccld_proto.rows import from_messages
from ccld_proto.tables import Rows
from ccld_proto.v1 import telemetry_pb2 as wire

from ..state.columns import Column
from ..state.job import Job
from ..state.operations import CALL, operations
from ..state.ranks import Member
from ..state.settling import add_marks
from ..state.standstills import CALLS_KEPT, note_calls
from .progress import counts


def narrowed(told: Rows, kind: np.dtype[Any]) -> Column:
    """Rows of the protocol's OPERATION as rows of CALL or PENDING."""
    rows = np.empty(len(told), kind)
    for name in kind.names or ():
        rows[name] = counts(told[name]) if kind[name].itemsize == 8 else told[name]
    return rows


def apply_marks(job: Job, members: Column, told: Rows) -> None:
    add_marks(job, members, counts(told["call"]), told["hash"].astype(np.int64))


def apply_calls(job: Job, members: Column, told: Rows) -> None:
    note_calls(job, members, narrowed(told, CALL))
    apply_marks(job, members, told)


def apply_answers(job: Job, answers: Sequence[tuple[Member, wire.Calls]]) -> None:
    members, kept = [], []
    for member, told in answers:
        for divergence in member.communicator.divergences:
            if (divergence.after, divergence.last) == (told.after, told.last):
                calls = narrowed(from_messages(layout.OPERATION, told.operations), CALL)
                divergence.learn(member.local_rank, operations(calls), answer=True)
        if told.last - told.after <= CALLS_KEPT:  # a longer answer is about a divergence alone
            member.answered_call = told.last % 2**63
            kept += (recent := told.operations[:CALLS_KEPT])
            members += [member.row] * len(recent)
    if members:
        told_calls = from_messages(layout.OPERATION, kept)
        told_calls["communicator"] = job.member_table.number[members]
        apply_calls(job, np.array(members), told_calls)
