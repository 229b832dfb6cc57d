"""The hang half of the decision tree. Each rule leaves to the later ones only what it has not explained."""

from dataclasses import replace
from functools import partial

from ..schema.verdicts import Verdict
from ..state.job import Job
from ..state.ranks import Rank
from ..state.requests import Requests
from ._bypasses import add_bypass_wait
from ._case import Case
from ._chains import trace
from ._dead_links import find_dead_links
from ._deadlocks import find_deadlocks
from ._deaths import find_deaths, find_missed_dead
from ._extra_calls import find_extra_calls
from ._gpus import find_failed_gpus, host_notes
from ._graph import Graph
from ._graph_builder import wait_graph
from ._idle_jobs import find_stalled_job
from ._late import find_late_ranks, find_unclear_ranks
from ._leads import add_waits_of_leaders
from ._mismatches import find_mismatches
from ._silence import find_lost_hosts
from ._stalled_gpus import find_stalled_gpus
from ._standstills import find_stuck_operations
from .blind_spots import blind_spots
from .finding import Finding
from .stall_limit import stall_limit_s
from .wording import listed

# These can each find a fault of their own in a job that has several.
_ROOT_CAUSES = (
    find_mismatches,
    find_extra_calls,
    find_failed_gpus,
    find_deaths,
    find_dead_links,
    find_deadlocks,
    find_late_ranks,
    find_stalled_gpus,
)
# These cannot be told from the effects of another fault, so only the first to apply speaks, and only alone.
_LAST_RESORTS = (find_lost_hosts, find_unclear_ranks, find_missed_dead, find_stuck_operations, find_stalled_job)
_STACKS_TAKEN = 16
# An idle server rests after a replay too, and is not worth surveying for ever.
_UNSEEN_SURVEYED_S = 30.0


def find_hangs(job: Job, now: float) -> tuple[list[Finding], Requests]:
    ranks = job.rank_table
    if not (ranks.resting.any() or ranks.dead.any() or job.communicator_table.diverged.any()):
        return [], Requests()
    graph = wait_graph(job, now)
    case = Case(job, now, job.hang_after_s if _is_common_pause(graph) else stall_limit_s(job), graph)
    if (graph.waits.waited_s >= case.ask_after_s).any():
        case.requests.survey.update(ranks.number[ranks.resting & ~ranks.gone].tolist())
    case.requests.survey.update(rank.number for rank in _perhaps_cut_off(case))
    add_waits_of_leaders(case)
    add_bypass_wait(case)
    findings = [finding for rule in _ROOT_CAUSES for finding in rule(case)]
    for rule in _LAST_RESORTS:
        if not (case.explained or case.disputed):
            findings += rule(case)
    return [_completed(case, finding) for finding in findings], case.requests


def _perhaps_cut_off(case: Case) -> list[Rank]:
    """Return the ranks that may be in an operation which nothing shows. Only their sockets can tell of a dead link."""
    table = case.job.rank_table
    unseen = table.resting & ~table.gone & table.unconfirmed & (table.quiet_s >= case.ask_after_s)
    ranks = table.at(unseen)
    fresh = (table.quiet_s[unseen] < _UNSEEN_SURVEYED_S).any()
    return ranks if fresh or any(rank.survey and rank.survey.stuck for rank in ranks) else []


def _is_common_pause(graph: Graph) -> bool:
    """Most ranks rest outside any operation, and the others may only have run ahead before they paused too."""
    if not len(graph.waits) or not graph.waits.may_be_early.all():
        return False
    ranks = graph.job.rank_table
    free = ranks.resting & ~ranks.gone & ~graph.holders[: len(ranks)]
    # A GPU that leaves operations unstarted is not pausing.
    return bool(2 * free.sum() > len(ranks) and not (free & ranks.unstarted).any())


def _completed(case: Case, finding: Finding) -> Finding:
    """Asks for the named ranks' stacks, and adds what is known of their hosts."""
    known = (case.job.ranks.get(number) or case.job.latecomers.get(number) for number in finding.named[:_STACKS_TAKEN])
    named: list[Rank] = [rank for rank in known if rank is not None]
    if finding.hung or finding.waiting:
        case.requests.examine.update(rank.number for rank in named if rank.resting and not rank.gone)
    notes = (
        [note for rank in named for note in host_notes(case, rank)] if finding.verdict is not Verdict.GPU_FAULT else []
    )
    obstacles = (rank.examination.obstacle for rank in named if rank.examination and not rank.examination.stack)
    obstacle = next(filter(None, obstacles), "")
    unseen = blind_spots(case.job) if finding.verdict in (Verdict.LATE_UNKNOWN, Verdict.STUCK_OPERATION) else []
    if case.timed_out:
        unseen.append(f"PyTorch's watchdog has given up on {listed(case.timed_out)}, so the job will not recover.")
    return replace(
        finding,
        trace=partial(trace, case.graph, finding),
        evidence=(*finding.evidence, *unseen, *dict.fromkeys(notes[:_STACKS_TAKEN])),
        action=finding.action + (f" There is no stack, because {obstacle}." if obstacle else ""),
    )
