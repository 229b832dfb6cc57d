"""The finding for files that prove no culprit: what they do show, the suspects, and what to collect next."""

from collections.abc import Iterator
from functools import partial

from ...diagnosis.finding import Finding
from ...diagnosis.hang.waits.builder import wait_graph
from ...diagnosis.wording import MAX_EVIDENCE_LINES
from ...schema.verdicts import Remedy, Severity, Verdict
from ..evidence import LinkTrouble
from .hardware_events import log_says
from .rebuilt_job import NOW, UNNAMED, RebuiltJob

# If most of a job's ranks are suspects, they are listed only if there are at most this many.
_FEW_RANKS = 8

undetermined_finding = partial(
    Finding, verdict=Verdict.INSUFFICIENT_EVIDENCE, severity=Severity.WARNING, remedy=Remedy.INVESTIGATE, since=NOW
)


def undetermined(state: RebuiltJob, doubted: set[int]) -> Finding | None:
    """Return an undetermined finding, or None if nothing is wrong. `doubted` are ranks named by unproven findings."""
    missing = _missing_evidence(state)
    if not (missing or shows_trouble(state)):
        return None
    graph, symptoms = wait_graph(state.job, NOW), list(dict.fromkeys(_symptoms(state)))
    # Describe the wait with the most ranks in it. A wait that lacks a member counts double.
    weights = graph.waits.holders * (1 + (graph.waits.lacking > 0))
    wait = graph.wait(int(weights.argmax())) if len(graph.waits) else None
    suspects, why = _suspects(state, doubted)
    label = wait.communicator.label if wait and wait.communicator and wait.communicator.label != UNNAMED else None
    if state.waiting:
        where = wait.title if wait and label and len(wait.holders) == len(state.waiting) else ""
        verb, generic = ("was", "an operation") if len(state.waiting) == 1 else ("were", "operations")
        what = f"{state.listed(state.waiting).capitalize()} {verb} waiting in {where or generic}"
    else:
        what = "The job shows signs of a fault" if symptoms else missing or "Some operations have not started"
    unproven = f"{state.listed(suspects)} may be why, but the files do not prove it"
    return undetermined_finding(
        anchor=wait.anchor if wait else "",
        suspects=tuple(sorted(suspects)),
        waiting=tuple(sorted(state.waiting - suspects)),
        communicator=label,
        summary=f"{what}; {unproven if suspects else 'the files single out no rank'}.",
        evidence=(*why, *symptoms[:MAX_EVIDENCE_LINES]),
        path=(
            f"Does the evidence show an unfinished operation? {'Yes' if state.waiting else 'No'}.",
            "Do the ranks disagree on a call? Not as far as the evidence shows.",
            f"Do the files prove a culprit? No{f': they only point to {state.listed(suspects)}' * bool(suspects)}.",
        ),
        action=advice(state, suspects),
    )


def shows_trouble(state: RebuiltJob) -> bool:
    return bool(state.waiting or any(_symptoms(state)) or state.job.rank_table.unstarted.any())


def _missing_evidence(state: RebuiltJob) -> str:
    """Return why the files cannot show that the job was healthy, or "" if they can."""
    dumped = state.evidence.dumped_ranks()
    if dumped and not state.evidence.operations:
        return "The dumps hold no operation"
    if dumped and len(dumped) < state.size:
        return f"There is no dump of {state.listed(set(range(state.size)) - dumped)}"
    if state.evidence.unread:
        return f"The files that were read show no fault, but {state.evidence.unread}"
    return "The logs show a GPU's error, and no job" if state.evidence.xids and not state.evidence.processes else ""


def _symptoms(state: RebuiltJob) -> Iterator[str]:
    evidence = state.evidence
    yield from evidence.symptoms
    ended = ((one.rank, one.death) for one in evidence.processes.values() if one.death and one.death.exit_code != 0)
    for rank, death in sorted(ended, key=lambda pair: (pair[1].secondary, pair[1].order, pair[0])):
        if not (death.secondary and rank in state.waiting):
            yield f"Rank {rank} ended{f': {death.line.strip()}' if death.line else '.'}"
    if silent := [process.rank for process in evidence.processes.values() if process.unresponsive]:
        yield f"NCCL's RAS could not reach {state.listed(silent)}."
    # Connections also close when a healthy job ends.
    yield from (log_says(one.line) for one in evidence.link_errors if one.trouble is not LinkTrouble.CLOSED_BY_PEER)


def _suspects(state: RebuiltJob, doubted: set[int]) -> tuple[set[int], list[str]]:
    """Return the ranks that the files point to, and sentences that explain why."""
    evidence, processes = state.evidence, state.evidence.processes
    if evidence.has_link_error(LinkTrouble.SIZE_MISMATCH):
        return set(), ["Ranks passed different sizes to one operation. The rank that noticed may not be the wrong one."]
    marked = {rank for rank, one in processes.items() if one.unresponsive or (one.death and one.death.unsure)}
    marked |= state.dead.keys()
    lacked = {rank for process in processes.values() for rank in process.joining or ()} - state.waiting
    if (ranks := marked or lacked) and (len(ranks) == 1 or len(ranks) < state.size):
        return ranks, [] if marked else [f"Others gave up waiting for {state.listed(lacked)} to connect."]
    if not state.waiting:
        return set(), []
    free = set(range(state.size)) - state.waiting
    dumped = free & evidence.dumped_ranks()
    # A rank whose dump shows all that it did, and for which nobody waits, is cleared.
    cleared = {rank for rank in dumped - doubted if not processes[rank].may_wait_unseen}
    free -= cleared if doubted or free - cleared else set()
    free |= doubted - state.unknown_ranks.keys()
    absent, seen = free - processes.keys(), free & processes.keys()
    why = [f"No file mentions {state.listed(absent)}. That alone does not prove a fault there."] * bool(absent)
    if seen:
        who = state.listed(seen)
        what = f"{who.capitalize()} had not made that call" if seen <= doubted else f"No file shows {who} waiting"
        why.append(f"{what}, but the files do not show every wait.")
    if not free:
        causes = "a rank with no file, a link, a GPU, or a collective whose members passed different root ranks"
        return set(), [f"Every rank in the files was waiting. The cause may be {causes}."]
    hidden = all(rank in dumped and processes[rank].may_wait_unseen for rank in free)
    if 2 * len(free) > state.size and not (hidden and len(free) <= _FEW_RANKS):
        extra_call = f"They may all have stopped, or {state.listed(state.waiting)} may have made an extra call."
        why += [extra_call] * (not absent)
        return set(), [*why, "That is most of the job, so no rank is listed as a suspect."]
    return free, why


def advice(state: RebuiltJob, suspects: set[int]) -> str:
    """Return the action for an operator when there is no culprit: which files to add, and what to set next time."""
    known = suspects - state.unknown_ranks.keys()
    whose, hosts = state.listed(known) if known else "every rank", "its host" if len(known) == 1 else "each host"
    parts = [f"Drain nothing yet. Give `ccld diagnose` the output of {whose}, and `dmesg -T` from {hosts}."]
    if not state.evidence.dumped_ranks():
        parts.append("To get dumps next time, set TORCH_NCCL_DUMP_ON_TIMEOUT=1 and TORCH_NCCL_TRACE_BUFFER_SIZE=2000.")
    return " ".join([*parts, "`ccld run` can also see a rank that writes nothing."])
