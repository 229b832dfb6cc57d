"""Culprits and suspects among dead ranks. Most die of another's death, by an error or at the launcher's hand."""

import math
from dataclasses import replace
from signal import SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGKILL, SIGSEGV, Signals

import numpy as np

from ..schema.verdicts import Remedy, Severity, Verdict
from ..state.columns import Column
from ..state.ranks import Ending, Rank
from ._case import Case
from ._late import has_left, late
from ._wait import Wait
from .finding import Finding, numbers
from .wording import MAX_EVIDENCE_LINES, have, listed, located

# When a job is cancelled its ranks die within moments of each other, and the first to go is no culprit.
_OUTLIVED_BY_S = 1.0
# Deaths closer than this are one moment. No launcher reacts sooner.
_TOGETHER_S = 0.02
# A rank that raises in an operation that has held it so long has given up waiting.
_GAVE_UP_AFTER_S = 2.0
# DeepEP's kernels raise after waiting for 100 s, by a clock rate that they assume.
_BYPASS_GIVES_UP_AFTER_S = 45.0
_RESTS_WITHIN_S = 5.0
_CRASHES = (SIGKILL, SIGSEGV, SIGBUS, SIGFPE, SIGILL)
# What torch.distributed raises on a rank's peers.
_SECOND_HAND = ("DistError", "DistBackendError", "DistNetworkError", "DistStoreError")


def find_deaths(case: Case) -> list[Finding]:
    dead = case.job.rank_table.at(case.job.rank_table.dead)
    if not dead or any(rank.exception == "KeyboardInterrupt" for rank in dead) or _awaits_news(case, dead):
        return []
    unexplained = [rank for rank in dead if not (rank in case.explained or rank.failed or _gave_up_unseen(rank))]
    needed = [rank for rank in unexplained if case.is_lacked(rank) and not len(case.graph.holding(rank))]
    culprits, suspects = _of_their_own_fate(case, dead, unexplained)
    if not (culprits or suspects or case.explained or _may_follow_a_lost_host(case)):
        if finding := _timed_out_on(case, dead, needed):
            return [finding]
        culprits, suspects = _first_to_go(case, needed)
    case.explained.update(culprits + suspects)
    return [_finding(case, culprits or suspects, convicted=bool(culprits))] if culprits or suspects else []


def find_missed_dead(case: Case) -> list[Finding]:
    """Dead ranks that looked like victims, where no fault has turned up and others still wait for them."""
    graph = case.graph
    dead = graph.ranks_at(
        graph.by_rank(case.job.rank_table.dead, False) & (graph.longest_wait_for() >= case.patience_s)
    )
    case.explained.update(dead)
    sure = len(dead) == 1 and not (dead[0].failed or _gave_up_unseen(dead[0])) and dead[0].quiet_s < case.patience_s
    return [_finding(case, dead, convicted=sure)] if dead else []


def _gave_up_unseen(rank: Rank) -> bool:
    """It ended as a watchdog or a timeout ends a rank, after a pause that may have been a wait which nothing shows."""
    timed_out = rank.exception in ("RuntimeError", "TimeoutError") if rank.exception else rank.signal == SIGABRT
    unseen = rank.unconfirmed or rank.calling or (rank.bypasses and rank.quiet_s >= _BYPASS_GIVES_UP_AFTER_S)
    return timed_out and unseen and rank.quiet_s >= _GAVE_UP_AFTER_S


def _awaits_news(case: Case, dead: list[Rank]) -> bool:
    """Another node may be about to report the death, or the wrong call, that led to these."""
    first_at = min(rank.liveness_at for rank in dead)
    ranks = case.job.rank_table
    alive = ~ranks.dead & ~ranks.silent(case.now)
    # gloo aborts a rank that is sent too much, and the sender's last calls are told only once it rests.
    aborted = any(rank.signal == SIGABRT and rank.running for rank in dead) and case.now - first_at < _RESTS_WITHIN_S
    return bool((alive & ((ranks.received_at < first_at) | (~ranks.resting & bool(aborted)))).any())


def _of_their_own_fate(case: Case, dead: list[Rank], candidates: list[Rank]) -> tuple[list[Rank], list[Rank]]:
    """Those that raised, crashed or failed in a way that neither a peer nor a launcher brings about."""
    told_at = min((rank.liveness_at for rank in dead if _was_told_to_end(rank)), default=math.inf)
    first_at = min(rank.liveness_at for rank in dead)
    outlived_until = _outlived(case, case.graph.held.rank)

    def is_own(rank: Rank) -> bool:
        # A GPU's transfer may have been posted early, and holds a rank that died on the move only in name.
        early = rank.quiet_s < _GAVE_UP_AFTER_S and case.graph.waits.may_be_early[case.graph.holding(rank)].all()
        held = rank.joining or (bool(rank.running) and not (early and rank.exit_code and _is_on_gpu(rank)))
        if rank.ending is Ending.EXCEPTION:
            return rank.exception not in _SECOND_HAND and not (held and rank.quiet_s >= _GAVE_UP_AFTER_S)
        if rank.ending in (Ending.SIGNAL, Ending.EXIT_WITH_HANDLER) or rank.liveness_at > told_at + _TOGETHER_S:
            return False
        first = rank.liveness_at <= first_at + _TOGETHER_S
        # Slurm answers one death with SIGKILL for all. NCCL's watchdog and gloo abort a rank that is in an operation.
        crashed = rank.signal in _CRASHES or (rank.signal == SIGABRT and not held)
        # A file may say no more than that it died, as NCCL's RAS does.
        crashed |= not case.job.coverage.has_every_death and not rank.signal and rank.exit_code is None
        failed = bool(rank.exit_code) and not held
        return (crashed or failed) and (first or outlived_until - rank.liveness_at >= _OUTLIVED_BY_S)

    own = [rank for rank in candidates if is_own(rank)]
    if not own:
        return [], []
    # Interpreters that began to exit together take different times to die, and the launcher may catch up with one.
    exiting = (rank for rank in candidates if rank.ending is Ending.EXIT and not rank.finished and rank.exit_code != 0)
    own = list({*own, *(rank for rank in exiting if case.is_lacked(rank) and not rank.running)})
    others = set(dead) - set(own)
    outlived = outlived_until - min(rank.liveness_at for rank in own) >= _OUTLIVED_BY_S
    raised = any(rank.ending is Ending.EXCEPTION and case.is_lacked(rank) for rank in own)
    cut_short = any(_was_told_to_end(rank) or (rank.failed and rank.signal != SIGKILL) for rank in others)
    cut_short |= not case.job.coverage.has_every_death and len(dead) < len(
        case.job.ranks
    )  # the others were still there
    if not (outlived or raised or (cut_short and 2 * len(own) <= len(case.job.ranks))):
        return [], []
    # SIGKILL for all of a host's ranks is the scheduler's, or the kernel's for their cgroup.
    hosts = {rank.host for rank in own}
    neighbours = [rank for rank in case.job.ranks.values() if rank.host in hosts]
    swept = len(neighbours) > len(hosts) and all(rank.signal == SIGKILL for rank in neighbours)
    return ([], neighbours) if swept else (own, [])


def _is_on_gpu(rank: Rank) -> bool:
    return all(member.communicator.gpu_clock for member in rank.members.values() if member.pending)


def _was_told_to_end(rank: Rank) -> bool:
    return rank.ending is Ending.SIGNAL or rank.signal not in (0, SIGABRT, *_CRASHES)


def _may_follow_a_lost_host(case: Case) -> bool:
    return bool(case.graph.waits_lacking(case.graph.by_rank(case.job.rank_table.silent(case.now), False)).any())


def _timed_out_on(case: Case, dead: list[Rank], needed: list[Rank]) -> Finding | None:
    """The first to die had failed for want of a rank that was still alive, and that the launcher then ended."""
    first = min(dead, key=lambda rank: rank.liveness_at)
    ended = (rank for rank in needed if _was_told_to_end(rank) or rank.ending is Ending.EXIT_WITH_HANDLER)
    later = [rank for rank in ended if rank.liveness_at > first.liveness_at]
    if not first.failed or any(rank.ending is Ending.EXIT and not rank.signal for rank in needed):
        return None
    if stalled := [rank for rank in later if _last_pause_s(rank) >= _GAVE_UP_AFTER_S and not rank.unconfirmed]:
        case.explained.update(stalled)
        return late(case, Verdict.STALLED, stalled)
    left = [rank for rank in later if has_left(case, rank)]
    case.explained.update(left)
    return _finding(case, left, convicted=True) if left else None


def _last_pause_s(rank: Rank) -> float:
    """A handler of SIGTERM may have closed its groups at the end."""
    handled = rank.ending in (Ending.SIGNAL, Ending.EXIT_WITH_HANDLER) and rank.pauses
    return max(rank.quiet_s, rank.pauses[-1].seconds - 1 if handled else 0.0)


def _first_to_go(case: Case, needed: list[Rank]) -> tuple[list[Rank], list[Rank]]:
    """Among those that others needed, and whose ending is clean, unknown, or could be the launcher's doing."""
    ranks = case.job.rank_table
    failed_at = ranks.liveness_at[ranks.dead & ranks.failed].min(initial=math.inf)
    needed = [rank for rank in needed if not (_was_told_to_end(rank) and rank.liveness_at > failed_at)]
    candidates = set(needed)
    waits = map(case.graph.wait, np.flatnonzero(case.graph.waits_lacking(case.among(needed))).tolist())
    lacked = ((wait, [rank for rank in wait.absent + wait.halted if rank in candidates]) for wait in waits)
    if not any(_was_missed(case, wait, dead) for wait, dead in lacked):
        return [], []
    first_at = min(rank.liveness_at for rank in needed)
    first = [rank for rank in needed if rank.liveness_at < first_at + _OUTLIVED_BY_S]
    if of_their_own_accord := [rank for rank in first if rank.ending is Ending.EXIT and not rank.signal]:
        return of_their_own_accord, []
    first = [rank for rank in first if not _was_told_to_end(rank)] or first
    return (first, []) if len(first) == 1 else ([], first)


def _was_missed(case: Case, wait: Wait, dead: list[Rank]) -> bool:
    """One of these deaths was a surprise to those in the operation, and not one of many in a job that was cancelled."""
    if not dead or (wait.guessed and len(wait.absent) > 1):
        return False
    endings = {rank.ending for rank in dead}
    if wait.failed_on and Ending.EXIT in endings:
        return True
    if endings != {Ending.SIGNAL} and any(holder.ending is Ending.EXCEPTION for holder in wait.failed_on):
        return True
    return _outlived(case, case.graph.rows(wait.holders)) - min(rank.liveness_at for rank in dead) >= _OUTLIVED_BY_S


def _outlived(case: Case, waiting: Column) -> float:
    """The last moment at which one of them is known to have been alive and stuck."""
    ranks = case.job.rank_table
    return float(ranks.received_at[waiting[~ranks.dead[waiting]]].max(initial=-math.inf))


def _finding(case: Case, ranks: list[Rank], *, convicted: bool) -> Finding:
    ranks = sorted(ranks, key=lambda rank: (rank.liveness_at, rank.number))
    scene, first = case.scene(ranks), ranks[0]
    where = f" {'inside' if first in scene.wait.halted else 'before'} {scene.title}" if scene.wait else ""
    what = _fate(first) if len(ranks) == 1 else f"{have(ranks)} died"
    look = "its output"
    if first.signal == SIGKILL or (first.ending is Ending.ABRUPT and not first.signal and first.exit_code is None):
        look += f" and `dmesg` on {first.host or 'its host'} (the OOM killer leaves a line there)"
    finding = Finding(
        verdict=Verdict.EXITED,
        severity=Severity.CRITICAL,
        remedy=Remedy.RESTART_JOB,
        culprits=numbers(ranks) if convicted else (),
        suspects=() if convicted else numbers(ranks),
        summary=f"{located(ranks)} {what}{where}; {scene.victims}.",
        evidence=(*(f"Rank {rank.number} {_fate(rank)}." for rank in ranks[:MAX_EVIDENCE_LINES]), *scene.holders),
        path=scene.path(
            f"Has a rank died of its own fate? Yes: {'' if convicted else 'one or more of '}{listed(ranks)}.",
            f"How did rank {first.number} end? It {_fate(first)}.",
        ),
        action=f"Find why rank {first.number} left, in {look}, then restart the job. Other ranks' errors follow "
        "from it.",
        **scene.fields(f"exit:{first.number}"),
    )
    return replace(finding, since=min(finding.since, first.liveness_at))


def _fate(rank: Rank) -> str:
    if rank.exception:
        return f"died of {rank.exception}"
    if rank.signal:
        name = next((signal.name for signal in Signals if signal == rank.signal), f"signal {rank.signal}")
        return f"left the group, and was later ended by {name}" if _had_closed(rank) else f"was killed by {name}"
    if rank.exit_code is not None:
        return f"exited with status {rank.exit_code}"
    return "ended abruptly" if rank.ending is Ending.ABRUPT else "exited"


def _had_closed(rank: Rank) -> bool:
    return _was_told_to_end(rank) and bool(rank.members) and rank.has_closed_all
