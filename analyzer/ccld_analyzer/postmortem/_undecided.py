"""What to say when the engine can convict nobody: what the files do show, whom they leave open, and what to collect."""

from collections.abc import Iterable, Iterator

from ..diagnosis.finding import Finding
from ..diagnosis.hang.waits.builder import wait_graph
from ..diagnosis.wording import MAX_EVIDENCE_LINES, listed
from ..schema.verdicts import Remedy, Severity, Verdict
from ..state.ranks import unheard
from ._hardware import log_says
from ._state import NOW, UNNAMED, State
from .evidence import LinkTrouble

# In a job that is larger than this, to suspect most of the ranks is no answer.
_FEW_RANKS = 8


def spelled(ranks: Iterable[int]) -> str:
    return listed(map(unheard, ranks))


def undecided(state: State, doubted: Iterable[int] = ()) -> Finding | None:
    """None if nothing is amiss. `doubted` are the ranks that the engine found at the ends of the waits."""
    graph = wait_graph(state.job, NOW)
    signs = list(dict.fromkeys(_signs(state)))
    wait = (
        graph.wait(int((graph.waits.holders * (1 + (graph.waits.lacking > 0))).argmax())) if len(graph.waits) else None
    )
    gap = _gap(state)
    if not (gap or shows_trouble(state)):
        return None
    suspects, why = _suspects(state, set(doubted))
    label = wait.communicator.label if wait and wait.communicator and wait.communicator.label != UNNAMED else None
    if state.waiting:
        where = wait.title if wait and label and len(wait.holders) == len(state.waiting) else ""
        verb, vague = ("was", "an operation") if len(state.waiting) == 1 else ("were", "operations")
        what = f"{spelled(state.waiting).capitalize()} {verb} waiting in {where or vague}"
    else:
        what = "The job shows signs of a fault" if signs else gap or "Some operations have not started"
    whom = (
        f"{spelled(suspects)} may be why, but the files do not prove it" if suspects else "the files single out no rank"
    )
    return Finding(
        verdict=Verdict.INSUFFICIENT_EVIDENCE,
        severity=Severity.WARNING,
        remedy=Remedy.INVESTIGATE,
        anchor=wait.anchor if wait else "",
        since=NOW,
        suspects=tuple(sorted(suspects)),
        waiting=tuple(sorted(state.waiting - suspects)),
        communicator=label,
        summary=f"{what}; {whom}.",
        evidence=(*why, *signs[:MAX_EVIDENCE_LINES]),
        path=(
            f"Do the files show an operation that did not finish? {'Yes' if state.waiting else 'No'}.",
            "Do the ranks disagree on a call? Not as far as the files show.",
            f"Do the files convict a rank? No{f': they leave {spelled(suspects)} open' if suspects else ''}.",
        ),
        action=advice(state, suspects),
    )


def shows_trouble(state: State) -> bool:
    return bool(state.waiting or any(_signs(state)) or state.job.rank_table.unstarted.any())


def _gap(state: State) -> str:
    """What keeps files that show nothing amiss from clearing the job."""
    processes = state.evidence.processes.values()
    dumped = {process.rank for process in processes if process.dumped}
    if dumped and not state.evidence.operations:
        return "The dumps hold no operation"
    if dumped and len(dumped) < state.size:
        return f"There is no dump of {spelled(set(range(state.size)) - dumped)}"
    if state.evidence.unread:
        return f"What was read shows nothing amiss, but {state.evidence.unread}"
    return "The logs show a GPU's error, and no job" if state.evidence.xids and not processes else ""


def _signs(state: State) -> Iterator[str]:
    evidence = state.evidence
    yield from evidence.symptoms
    ended = ((one.rank, one.death) for one in evidence.processes.values() if one.death and one.death.exit_code != 0)
    for rank, death in sorted(ended, key=lambda pair: (pair[1].secondary, pair[1].order, pair[0])):
        if not (death.secondary and rank in state.waiting):
            yield f"Rank {rank} ended{f': {death.line.strip()}' if death.line else '.'}"
    if silent := [process.rank for process in evidence.processes.values() if process.unresponsive]:
        yield f"NCCL's RAS could not reach {spelled(silent)}."
    # Connections also close at the end of a healthy job.
    yield from (log_says(one.line) for one in evidence.link_errors if one.trouble is not LinkTrouble.CLOSED_BY_PEER)


def _suspects(state: State, doubted: set[int]) -> tuple[set[int], list[str]]:
    evidence, processes = state.evidence, state.evidence.processes
    if any(error.trouble is LinkTrouble.SIZE_MISMATCH for error in evidence.link_errors):
        return set(), [
            "Ranks passed different sizes to one operation, and the one that noticed need not be the odd one."
        ]
    marked = {rank for rank, one in processes.items() if one.unresponsive or (one.death and one.death.unsure)}
    marked |= state.dead.keys()
    lacked = {rank for process in processes.values() for rank in process.joining or ()} - state.waiting
    if (ranks := marked or lacked) and (len(ranks) == 1 or len(ranks) < state.size):
        return ranks, [] if marked else [f"Others gave up waiting for {spelled(lacked)} to connect."]
    if not state.waiting:
        return set(), []
    free = set(range(state.size)) - state.waiting
    dumped = {rank for rank in free if rank in processes and processes[rank].dumped}
    # A rank whose dump shows all that it did, and for which nobody waits, is cleared.
    cleared = {rank for rank in dumped - doubted if not processes[rank].may_wait_unseen}
    free -= cleared if doubted or free - cleared else set()
    free |= doubted - state.strangers.keys()
    absent, seen = free - processes.keys(), free & processes.keys()
    why = [f"The files have nothing of {spelled(absent)}, which proves nothing against a rank."] * bool(absent)
    behind = f"{spelled(seen).capitalize()} had not made that call" if seen <= doubted else ""
    why += [f"{behind or f'No file shows {spelled(seen)} waiting'}, but the files do not show every wait."] * bool(seen)
    if not free:
        return set(), [
            "Every rank in the files was waiting. The job may have others; or a root, a link or a GPU may be at fault."
        ]
    hidden = all(rank in dumped and processes[rank].may_wait_unseen for rank in free)
    if 2 * len(free) > state.size and not (hidden and len(free) <= _FEW_RANKS):
        why += [f"They may all have stopped, or {spelled(state.waiting)} may have made a call too many."] * (not absent)
        return set(), [*why, "That is most of the job, so no rank is listed as a suspect."]
    return free, why


def advice(state: State, suspects: set[int]) -> str:
    processes = state.evidence.processes.values()
    known = suspects - state.strangers.keys()
    whose, hosts = spelled(known) if known else "every rank", "its host" if len(known) == 1 else "each host"
    parts = [f"Drain nothing yet. Add the output of {whose}, and `dmesg -T` from {hosts}."]
    if not any(process.dumped for process in processes):
        parts.append(
            "Next time, keep the dumps: set TORCH_NCCL_DUMP_ON_TIMEOUT=1 and TORCH_NCCL_TRACE_BUFFER_SIZE=2000."
        )
    return " ".join([*parts, "Under `ccld run`, even a rank that writes nothing is seen."])
