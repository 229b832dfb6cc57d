"""Works out from the logs' facts where each rank ran, how it ended, and which ranks a link error concerns."""

from signal import SIGBUS, SIGFPE, SIGILL, SIGKILL, SIGSEGV

from ..evidence import Death, Evidence, LinkTrouble, Process, unambiguous
from . import facts
from .attempts import Attempt
from .clock import later_by
from .prefixes import Origin, short_host

# SIGABRT is left out, because the watchdog and gloo use it to end a victim.
_CRASHES = (SIGKILL, SIGSEGV, SIGBUS, SIGFPE, SIGILL)
# If a port went down this long before the first wait, the job was not using it.
_MAX_LEAD_S = 900


def add_hosts(attempt: Attempt, evidence: Evidence) -> dict[str, str]:
    """Set each rank's host, pid and GPU. Return the hosts' names, by address and by name."""
    hosts = unambiguous(one for one in attempt.all(facts.Address) if not one.address.startswith("127."))
    for rank, origin in attempt.by_key(Origin).items():
        process = evidence.process(rank)
        process.host, process.pid = hosts.get(origin.host or "", origin.host) or process.host, origin.pid or process.pid
        if origin.pod:
            process.remarks.append(f"Rank {rank} ran in pod {origin.pod}.")
    for ended in attempt.all(facts.WorkerExit):
        if ended.rank is not None:
            process = evidence.process(ended.rank)
            process.pid = ended.pid
            process.host = process.host if ended.host in (None, "localhost") else ended.host
    for rank, member in _world(attempt.all(facts.NcclMember), evidence).items():
        process = evidence.process(rank)
        # A member with another pid is from another attempt, whose end the file does not show.
        if process.pid in (None, member.pid):
            process.host, process.pid, process.gpu_index, process.pci = member[2:]
    return {process.host: process.host for process in evidence.processes.values() if process.host} | hosts


def _world(members: list[facts.NcclMember], evidence: Evidence) -> dict[int, facts.NcclMember]:
    """Return NCCL's members by global rank, if nothing shows that its largest communicator is not the whole job."""
    size = max((member.size for member in members), default=0)
    members = [member for member in members if member.size == size]
    if not evidence.allows_size(size):
        return {}
    ranks = evidence.ranks_by_host_and_pid()
    if any(ranks.get((member.host, member.pid), member.local_rank) != member.local_rank for member in members):
        return {}
    world = unambiguous((member.local_rank, member) for member in members)
    if len(world) == len(members):
        evidence.world_size = size
        return world
    return {member.local_rank: member for member in members if (member.host, member.pid) in ranks}


def add_deaths(attempt: Attempt, evidence: Evidence) -> None:
    for stack in attempt.all(facts.Stack):
        process = evidence.process(stack.rank)
        process.stack = process.stack or stack.frames
    for remark in attempt.all(facts.Remark):
        evidence.process(remark.rank).remarks.append(remark.sentence)
    for joining in attempt.all(facts.Joining):
        evidence.process(joining.rank).joining = joining.awaited
    for rank, death in attempt.by_key(Death).items():
        evidence.process(rank).death = death
    by_pid = unambiguous((process.pid, rank) for rank, process in evidence.processes.items())
    reports = attempt.all(facts.WorkerExit)
    reported = {ended.pid for ended in reports if ended.rank is not None}
    for ended in reports:
        if ended.rank is not None:
            _add_exit(attempt, evidence.process(ended.rank), ended)
        elif ended.pid not in reported and ended.pid in by_pid:
            _add_exit(attempt, evidence.process(by_pid[ended.pid]), ended)
    unranked = [one for one in reports if one.rank is None and one.pid not in reported and one.pid not in by_pid]
    for ended in sorted(unranked, key=lambda ended: -ended.status not in _CRASHES)[:2]:
        evidence.symptoms.append(f"torchrun on {ended.host or 'a host'} says that a worker {ended.line}.")


def _add_exit(attempt: Attempt, process: Process, ended: facts.WorkerExit) -> None:
    signal, exit_code = (-ended.status, None) if ended.status < 0 else (0, ended.status)
    if process.death and process.death.exception:
        process.death = process.death._replace(signal=signal, exit_code=exit_code)
        return
    victim = process.rank in attempt.by_key(facts.SawTimeout) or process.rank in attempt.by_key(facts.Victim)
    signalled, crashed = ended.pid in attempt.by_key(facts.Signalled), signal in _CRASHES or 0 < ended.status < 128
    primary = ended.first and crashed and not (victim or signalled)
    # Any exception gives status 1, including a victim's.
    unsure = primary and exit_code == 1
    process.death = Death(
        signal, exit_code, order=int(not ended.first), secondary=not primary, unsure=unsure, line=ended.line
    )


def has_primary_death(evidence: Evidence) -> bool:
    """Return whether some rank surely failed by itself, and not because of a peer or the launcher."""
    deaths = (process.death for process in evidence.processes.values() if process.death)
    return any(not (death.secondary or death.unsure) for death in deaths)


def add_link_errors(attempt: Attempt, evidence: Evidence, hosts: dict[str, str]) -> None:
    links, span = attempt.all(facts.Link), attempt.span
    ranks = evidence.ranks_by_host_and_pid()
    alone = unambiguous((process.host, rank) for rank, process in evidence.processes.items())
    all_hosts_known = sum(bool(process.host) for process in evidence.processes.values()) == evidence.world_size
    lost_data = any(link.error.trouble is LinkTrouble.RETRIES_EXCEEDED for link in links)
    errors = []
    for error, pid, at, recovered in links:
        if (recovered and not lost_data) or (at is not None and span and later_by(span.start, at) > _MAX_LEAD_S):
            continue
        host = hosts.get(error.host or "", error.host)
        rank = ranks.get((host, pid or 0)) if error.rank is None else error.rank
        host = host or (evidence.process(rank).host if rank is not None else None)
        peer_host = hosts.get(error.peer_address) or hosts.get(short_host(error.peer_address))
        peer_rank = alone.get(peer_host) if all_hosts_known else None
        errors.append(error._replace(host=host, rank=rank, peer_host=peer_host, peer_rank=peer_rank))
    # PyTorch repeats NCCL's warning without its host. Drop the repeat if the original is there.
    with_host = {(error.trouble, error.peer_address) for error in errors if error.host}
    evidence.link_errors += dict.fromkeys(
        error for error in errors if error.host or (error.trouble, error.peer_address) not in with_host
    )
