"""The rule for mismatches: ranks made different calls at the same position of a communicator. The job may go on."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest
from signal import SIGKILL

import numpy as np

from ...schema.verdicts import Remedy, Severity, Verdict
from ...state.agreement import Call, Divergence, agreed_part
from ...state.columns import Column
from ...state.members import Condition
from ...state.ranks import Communicator, Liveness, Member, Rank
from ..finding import MAX_SIMILAR, Finding, with_total
from ..wording import listed, located
from .case import Case
from .scene import Scene
from .ties import SIDES_SHOWN, Side, Tie, continues, on_record, recall
from .waits.holds import min_over_members

# By the first field of Call that differs.
_VERDICTS = (Verdict.OP_MISMATCH, Verdict.DTYPE_MISMATCH, Verdict.SIZE_MISMATCH, Verdict.ROOT_MISMATCH)
# Agents have this long to report the calls in which a mismatch lies.
_ANSWER_WITHIN_S = 3.0
# No host gets this many calls ahead of an operation that is stuck.
_MAX_CALLS_AHEAD = 4096
# If a rank dies within this many calls after a mismatch, the mismatch is the cause.
_MAX_CALLS_TO_FAILURE = 16
_CALLS_ASKED_FOR = 16
# Above this many members, ask only those that may be stuck in a call which has not been compared.
_MAX_MEMBERS_ASKED = 1024


@dataclass
class _Mismatch:
    communicator: Communicator
    call: int  # the first call that differs or, if that is unknown, the last that it could be
    latest: int  # the last call of the last window in which the sides differed
    sides: list[tuple[Call | None, list[Member]]]  # members grouped by their call, the largest group first
    since: float

    @property
    def majority(self) -> bool:
        return 2 * len(self.sides[0][1]) > self.communicator.size

    @property
    def named(self) -> set[Rank]:
        return {member.rank for _, side in self.sides[self.majority :] for member in side}

    @property
    def passed(self) -> bool:
        """Return whether every member has got past the mismatched call, so that it is not what blocks the job."""
        members = self.communicator.members.values()
        return all(max(member.settled_call, member.calls - _MAX_CALLS_AHEAD) >= self.latest for member in members)


def find_mismatches(case: Case) -> list[Finding]:
    mismatches = list(_mismatches(case)) if case.job.communicators else []
    distinct: list[_Mismatch] = []
    named: set[Rank] = set()
    # A rank that differs in one communicator soon differs in its others, where there may be no majority.
    for mismatch in sorted(mismatches, key=lambda mismatch: (not mismatch.majority, mismatch.since)):
        _explain(case, mismatch)
        if not (mismatch.named <= named if mismatch.majority else mismatch.named & named):
            distinct.append(mismatch)
            named |= mismatch.named
    ties = [(mismatch, _patterns(case, mismatch)) for mismatch in distinct[:MAX_SIMILAR]]
    findings = [_finding(case, mismatch, tie) for mismatch, tie in ties if tie]
    return with_total(findings, len(findings) + len(distinct) - len(ties))


def _mismatches(case: Case) -> Iterator[_Mismatch]:
    ranks, members, table = case.job.rank_table, case.job.member_table, case.job.communicator_table
    held = np.append(ranks.is_quiet & ~ranks.silent(case.now), False).take(members.rank)
    held &= members.calls > members.settled_call
    # One rank may capture a call that another makes at every step, and their call counts then differ.
    comparable = ~table.over(np.logical_or, members.has(Condition.CAPTURED)) & (table.present > 0)
    stuck = table.over(np.logical_or, held) & comparable
    waited_s = table.over(np.maximum, np.where(ranks.dead, 0.0, ranks.quiet_s).take(members.rank) * held)
    _ask_for_shared_calls(case, stuck & (waited_s >= 1))
    contested = stuck & (table.contested > table.compared)
    for communicator in table.at(contested | (table.diverged & comparable)):
        for divergence in communicator.divergences:
            if not divergence.void and (mismatch := _from_hashes(case, communicator, divergence)):
                yield mismatch
        row = communicator.row
        if contested[row] and (mismatch := _from_last_calls(case, communicator, waited_s.item(row))):
            yield mismatch


def _ask_for_shared_calls(case: Case, stuck: Column) -> None:
    """Request the latest calls that all members have made. Hosts run ahead unevenly, so their last calls differ."""
    members, table = case.job.member_table, case.job.communicator_table
    shared = min_over_members(case.job, members.calls)
    asked = stuck & (shared > table.compared)
    if table.present[asked].sum() > _MAX_MEMBERS_ASKED:
        untimed = table.over(np.logical_or, members.has(Condition.CALLS_ONLY | Condition.UNTRUSTED))
        asked &= untimed | (table.compared <= table.over(np.maximum, members.settled_call))
    rows = np.flatnonzero(asked[members.communicator] & (members.rank >= 0))
    lasts = shared[members.communicator[rows]]
    unknown = (members.answered_call[rows] != lasts) & ~case.job.rank_table.gone[members.rank[rows]]
    for member, last in zip(map(case.job.member_at, rows[unknown].tolist()), lasts[unknown].tolist(), strict=True):
        if member.last_call(last) is None:
            case.requests.calls.append((member.rank.number, member.number, max(last - _CALLS_ASKED_FOR, 0), last))


def _from_hashes(case: Case, communicator: Communicator, divergence: Divergence) -> _Mismatch | None:
    """Return the mismatch that differing call hashes show, once agents have had time to report the calls."""
    members = communicator.members
    unanswered = (members[local] for local in sorted(divergence.unanswered) if local in members)
    asked = [member for member in unanswered if member.rank.answers_requests]
    if asked and case.now - divergence.found_at < _ANSWER_WITHIN_S:
        case.requests.calls += [(one.rank.number, one.number, divergence.after, divergence.last) for one in asked]
        if divergence.first is None:
            case.explained.update(member.rank for member in members.values())
            return None
    call, made = divergence.first or (divergence.last, None)
    sides: dict[Call | int, list[Member]] = defaultdict(list)
    for place, side in enumerate(divergence.sides):
        sides[made[place] if made else place] += [members[local] for local in side if local in members]
    return _mismatch(communicator, call, divergence.latest, sides, divergence.found_at)


def _from_last_calls(case: Case, communicator: Communicator, waited_s: float) -> _Mismatch | None:
    """Find a mismatch among the members' last calls, which some member may not have made or reported yet."""
    members, compared = communicator.members.values(), communicator.compared
    calls: dict[int, dict[Call | int, list[Member]]] = defaultdict(lambda: defaultdict(list))
    for member in members:
        for call, operation in member.last_calls.items() if member.calls > compared else ():
            if call > compared:
                calls[call][agreed_part(operation)].append(member)
    number = min((number for number, sides in calls.items() if len(sides) > 1), default=None)
    if number is None:
        return None
    mismatch = _mismatch(communicator, number, number, calls[number], case.now - waited_s)
    all_reported = sum(map(len, calls[number].values())) == communicator.size
    over = waited_s >= case.stall_limit_s or all(member.rank.dead for member in members)
    if mismatch and not (mismatch.majority or all_reported or over):
        _explain(case, mismatch)
        return None  # the ranks still to arrive may form a majority
    return mismatch


def _mismatch(
    communicator: Communicator, call: int, latest: int, sides: dict[Call | int, list[Member]], since: float
) -> _Mismatch | None:
    known = [(made if isinstance(made, Call) else None, side) for made, side in sides.items() if side]
    known.sort(key=lambda side: -len(side[1]))
    return _Mismatch(communicator, call, latest, known, since) if len(known) > 1 else None


def _explain(case: Case, mismatch: _Mismatch) -> None:
    """Mark the ranks that stopped, aborted or exited because of a mismatch, so that later rules do not blame them."""
    passed, named = mismatch.passed, mismatch.named
    for member in mismatch.communicator.members.values():
        rank = member.rank
        reached = member.started if mismatch.communicator.gpu_clock else member.calls
        if reached < mismatch.call or rank.signal == SIGKILL or rank.liveness is Liveness.STOPPED:
            continue  # it has a fault of its own
        if rank.dead:
            follows = rank in named or reached <= mismatch.latest + _MAX_CALLS_TO_FAILURE
        else:
            follows = not passed and (rank in named or any(operation.started for operation in member.pending))
        if follows:
            case.explained.add(rank)
    case.disputed |= not passed


def _patterns(case: Case, mismatch: _Mismatch) -> Tie | None:
    """Return which sides kept to their earlier calls, or None while agents may yet report those."""
    call, shown = mismatch.call, mismatch.sides[:SIDES_SHOWN]
    pasts = [
        on_record(side[0], call) if mismatch.majority or not made else recall(case, side[0], call, mismatch.since)
        for made, side in shown
    ]
    if None in pasts:
        return None
    kept = [continues(past or (), call, made) if made else None for past, (made, _) in zip(pasts, shown, strict=True)]
    sides = zip_longest(mismatch.sides, kept)
    return Tie(Side([member.rank for member in side], own) for (_, side), own in sides)


def _finding(case: Case, mismatch: _Mismatch, tie: Tie) -> Finding:
    communicator, named = mismatch.communicator, mismatch.named
    sides = [(_spelled(case, communicator, made), [member.rank for member in side]) for made, side in mismatch.sides]
    fields = tie.fields(voted=mismatch.majority)
    (usual, most), (odd, some), *_ = sides
    if not mismatch.majority and most[0].number in fields["left_pattern"]:
        (odd, some), (usual, most), *_ = sides
    made = [made for made, _ in mismatch.sides if made]
    field = min((at for call in made for at in range(len(call)) if call[at] != made[0][at]), default=0)
    place = f"call {mismatch.call} of {communicator.label}"
    stuck = case.graph.waits.communicator == communicator.row
    scene = Scene.around(case, []) if mismatch.passed else Scene.around(case, named, stuck)
    vote = f"{len(sides[0][1])} of {communicator.size} members agree"
    went_on = " The job went on, with wrong results." if mismatch.passed else ""
    if made:
        summary = f"{located(some)} called {odd} where {listed(most)} called {usual}, at {place}."
        evidence = tuple(f"{listed(side).capitalize()}: {call}." for call, side in sides[:SIDES_SHOWN])
    else:
        summary = f"{located(some)} made different calls from {listed(most)}, at or before {place}."
        evidence = ("The hashes of their calls differ. The calls themselves are no longer on record.",)
    return replace(scene, named=named).finding(
        _VERDICTS[field],
        sure=mismatch.majority,
        severity=Severity.CRITICAL,
        remedy=Remedy.FIX_CODE,
        anchor=f"{communicator.id:x}:call:{mismatch.call}",
        since=min(mismatch.since, case.now - scene.waited_s),
        communicator=communicator.label,
        summary=summary + f" {tie.sentence}" * (not mismatch.majority) + went_on,
        evidence=evidence,
        path=(
            scene.first_question if scene.wait or not case.job.coverage.has_timing else "Is an operation stuck? No.",
            f"Do the ranks disagree on a call? Yes: on the {Call._fields[field] if made else 'hash'} of {place}.",
            f"Is there a majority? {'Yes' if mismatch.majority else 'No'}: {vote}.",
        ),
        action=mismatch_action(listed(named) if mismatch.majority else tie.compared),
        **fields,
    )


def mismatch_action(ranks: str) -> str:
    return (
        f"Look for code that runs differently on {ranks}: a branch on the rank or the data, a swallowed "
        "exception, or a data shard that ran out. Other hardware will not help."
    )


def _spelled(case: Case, communicator: Communicator, call: Call | None) -> str:
    if call is None:
        return ""
    if not case.job.coverage.has_byte_counts:  # the size counts elements, and the type may be unknown
        elements = f"{call.bytes or 0:,} element{'s' * (call.bytes != 1)}"
        data = " of ".join(filter(None, ["" if call.bytes is None else elements, call.dtype]))
        return call.function + f" ({data})" * bool(data)
    size = "" if call.bytes is None else f"{call.bytes:,} bytes of "
    data = "" if call.function == "barrier" else f" ({size}{call.dtype})"
    root = communicator.members.get(call.root)
    return call.function + data + (f" with root {root.rank.number}" if root and root.rank.has_number else "")
