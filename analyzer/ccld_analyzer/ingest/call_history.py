"""Applies reported calls and their hashes, from which the state finds members that disagree.

In this module, `members` holds each row's index in the job's table of members.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ccld_proto import tables as layout
from ccld_proto.rows import from_messages
from ccld_proto.tables import Rows
from ccld_proto.v1 import telemetry_pb2 as wire

from ..state.agreement import agreed_part
from ..state.columns import Column
from ..state.job import Job
from ..state.operations import CALL, operations
from ..state.past import CALLS_RECALLED, Past, PastCall
from ..state.ranks import Member
from ..state.settling import add_marks
from ..state.standstills import CALLS_KEPT, note_calls
from .progress import counts


def narrowed(reported: Rows, kind: np.dtype[Any]) -> Column:
    """Convert operations from their layout on the wire to a smaller one for storage: CALL or PENDING."""
    rows = np.empty(len(reported), kind)
    for name in kind.names or ():
        rows[name] = counts(reported[name]) if kind[name].itemsize == 8 else reported[name]
    return rows


def apply_marks(job: Job, members: Column, reported: Rows) -> None:
    add_marks(job, members, counts(reported["call"]), reported["hash"].astype(np.int64))


def apply_calls(job: Job, members: Column, reported: Rows) -> None:
    note_calls(job, members, narrowed(reported, CALL))
    apply_marks(job, members, reported)


def apply_answers(job: Job, answers: Sequence[tuple[Member, wire.Calls]]) -> None:
    """Apply the calls that agents sent because the analyzer asked for them."""
    members, kept = [], []
    for member, reported in answers:
        for divergence in member.communicator.divergences:
            if (divergence.after, divergence.last) == (reported.after, reported.last):
                calls = narrowed(from_messages(layout.OPERATION, reported.operations), CALL)
                divergence.learn(member.local_rank, operations(calls), answer=True)
        if reported.last - reported.after == CALLS_RECALLED:
            member.past = _past(member, reported)
        if reported.last - reported.after <= CALLS_KEPT:  # a longer answer serves only to explain a divergence
            member.answered_call = reported.last % 2**63
            kept += (recent := reported.operations[:CALLS_KEPT])
            members += [member.row] * len(recent)
    if members:
        recent_calls = from_messages(layout.OPERATION, kept)
        recent_calls["communicator"] = job.member_table.number[members]
        apply_calls(job, np.array(members), recent_calls)


def _past(member: Member, reported: wire.Calls) -> Past:
    rows = from_messages(layout.OPERATION, reported.operations[: 2 * CALLS_RECALLED])
    calls = zip(rows["sequence"].tolist(), operations(narrowed(rows, CALL)), strict=True)
    return Past(reported.after, member.calls, [PastCall(order, one.call, agreed_part(one)) for order, one in calls])
