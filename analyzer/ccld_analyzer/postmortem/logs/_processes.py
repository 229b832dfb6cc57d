"""Where each rank ran, how it ended, and which ranks NCCL's warnings are about."""

from collections import defaultdict
from collections.abc import Iterable
from signal import SIGBUS, SIGFPE, SIGILL, SIGKILL, SIGSEGV
from typing import TypeVar

from .._evidence import Death, Evidence, LinkTrouble, Process
from ._attempts import Attempt
from ._facts import Address, Ended, Joining, Link, Raised, Remark, Seat, Sighting, Stack, Told, Victim, Witness
from ._prefixes import later_by, short_host

# SIGABRT is not among them: it is how the watchdog, and gloo, end a victim.
_CRASHES = (SIGKILL, SIGSEGV, SIGBUS, SIGFPE, SIGILL)
# A port that went down longer than this before the first wait is one that the job did without.
_LEADS_BY_S = 900

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


def unique(pairs: Iterable[tuple[_Key, _Value]]) -> dict[_Key, _Value]:
    """Leaves out each key that has two values."""
    values = defaultdict(set)
    for key, value in pairs:
        values[key].add(value)
    return {key: found.pop() for key, found in values.items() if len(found) == 1}


def fold_places(attempt: Attempt, evidence: Evidence) -> dict[str, str]:
    """Returns the hosts' names, by their addresses and by those names."""
    hosts = unique(one for one in attempt.all(Address) if not one.address.startswith("127."))
    for rank, origin in attempt.all(Sighting):
        process = evidence.process(rank)
        process.host, process.pid = hosts.get(origin.host or "", origin.host) or process.host, origin.pid or process.pid
        if origin.pod:
            process.remarks.append(f"Rank {rank} ran in pod {origin.pod}.")
    for ended in attempt.all(Ended):
        if ended.rank is not None:
            process = evidence.process(ended.rank)
            process.pid = ended.pid
            process.host = process.host if ended.host in (None, "localhost") else ended.host
    for rank, seat in _world(attempt.all(Seat), evidence).items():
        process = evidence.process(rank)
        # A seat with another pid is from another attempt, in a file that does not show where that one ended.
        if process.pid in (None, seat.pid):
            process.host, process.pid, process.gpu_index, process.pci = seat[2:]
    return {process.host: process.host for process in evidence.processes.values() if process.host} | hosts


def _world(seats: list[Seat], evidence: Evidence) -> dict[int, Seat]:
    """NCCL's ranks are global in its largest communicator, if nothing shows a larger world or a second such."""
    size = max((seat.size for seat in seats), default=0)
    seats = [seat for seat in seats if seat.size == size]
    if not seats or max(evidence.processes, default=0) >= size or evidence.world_size not in (None, size):
        return {}
    ranks = unique(((process.host, process.pid), rank) for rank, process in evidence.processes.items() if process.pid)
    if any(ranks.get((seat.host, seat.pid), seat.local_rank) != seat.local_rank for seat in seats):
        return {}
    world = unique((seat.local_rank, seat) for seat in seats)
    if len(world) == len(seats):
        evidence.world_size = size
        return world
    return {seat.local_rank: seat for seat in seats if (seat.host, seat.pid) in ranks}


def fold_endings(attempt: Attempt, evidence: Evidence) -> None:
    for stack in attempt.all(Stack):
        process = evidence.process(stack.rank)
        process.stack = process.stack or stack.frames
    for remark in attempt.all(Remark):
        evidence.process(remark.rank).remarks.append(remark.sentence)
    for joining in attempt.all(Joining):
        evidence.process(joining.rank).joining = joining.lacked
    for rank, exception, second_hand, line in attempt.all(Raised):
        death = Death(exception=exception, order=int(second_hand), second_hand=second_hand, line=line)
        evidence.process(rank).death = death
    by_pid = unique((process.pid, rank) for rank, process in evidence.processes.items())
    reports = attempt.all(Ended)
    reported = {ended.pid for ended in reports if ended.rank is not None}
    unplaced = []
    for ended in reports:
        if ended.rank is not None:
            _end(attempt, evidence.process(ended.rank), ended)
        elif ended.pid not in reported:
            if ended.pid in by_pid:
                _end(attempt, evidence.process(by_pid[ended.pid]), ended)
            else:
                unplaced.append(ended)
    for ended in sorted(unplaced, key=lambda ended: -ended.status not in _CRASHES)[:2]:
        evidence.symptoms.append(f"torchrun on {ended.host or 'a node'} says that a worker {ended.line}.")


def _end(attempt: Attempt, process: Process, ended: Ended) -> None:
    signal, exit_code = (-ended.status, None) if ended.status < 0 else (0, ended.status)
    if process.death and process.death.exception:
        process.death = process.death._replace(signal=signal, exit_code=exit_code)
        return
    follows = attempt.get(Told, ended.pid) or attempt.get(Witness, process.rank) or attempt.get(Victim, process.rank)
    own = ended.first and not follows and (signal in _CRASHES or 0 < ended.status < 128)
    # Status 1 is any exception's, a victim's too.
    unsure = bool(own) and exit_code == 1
    process.death = Death(
        signal, exit_code, order=int(not ended.first), second_hand=not own, unsure=unsure, line=ended.line
    )


def has_own_death(evidence: Evidence) -> bool:
    deaths = (process.death for process in evidence.processes.values() if process.death)
    return any(not (death.second_hand or death.unsure) for death in deaths)


def fold_links(attempt: Attempt, evidence: Evidence, hosts: dict[str, str]) -> None:
    links, span = attempt.all(Link), attempt.span
    ranks = unique(((process.host, process.pid), rank) for rank, process in evidence.processes.items() if process.pid)
    alone = unique((process.host, rank) for rank, process in evidence.processes.items())
    everyone = sum(bool(process.host) for process in evidence.processes.values()) == evidence.world_size
    lost_data = any(link.error.trouble is LinkTrouble.RETRIES_EXCEEDED for link in links)
    errors = []
    for error, pid, at, healed in links:
        if (healed and not lost_data) or (at is not None and span and later_by(span.start, at) > _LEADS_BY_S):
            continue
        host = hosts.get(error.host or "", error.host)
        rank = ranks.get((host, pid or 0)) if error.rank is None else error.rank
        host = host or (evidence.process(rank).host if rank is not None else None)
        peer_host = hosts.get(error.peer_address) or hosts.get(short_host(error.peer_address))
        peer_rank = alone.get(peer_host) if everyone else None
        errors.append(error._replace(host=host, rank=rank, peer_host=peer_host, peer_rank=peer_rank))
    # PyTorch repeats a warning, but not who gave it.
    told = {(error.trouble, error.peer_address) for error in errors if error.host}
    evidence.link_errors += dict.fromkeys(
        error for error in errors if error.host or (error.trouble, error.peer_address) not in told
    )
