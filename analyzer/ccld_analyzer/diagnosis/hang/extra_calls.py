"""The rule for extra calls: some members of a communicator make a call after others have finished and exited."""

from ...schema.verdicts import Remedy, Severity, Verdict
from ...state.agreement import agreed_part
from ...state.ranks import Ending, Rank
from ..finding import Finding
from ..wording import have, listed, located
from .case import Case
from .late_ranks import EXIT_TAKES_S, has_left
from .mismatches import mismatch_action
from .scene import Scene
from .ties import Side, Tie, continues, on_record, recall
from .waits.graph import Wait


def find_extra_calls(case: Case) -> list[Finding]:
    ties, graph, ranks, waits = [], case.graph, case.job.rank_table, case.graph.waits
    gone = graph.by_rank(ranks.dead | ranks.finished, False)
    gone = case.among(rank for rank in graph.ranks_at(gone) if case.is_awaited(rank) and _has_left_cleanly(case, rank))
    for wait in graph.select(graph.waits_lacking(gone) & waits.collective & waits.certain):
        if not (wait.communicator and case.explained.isdisjoint(wait.holders)):
            continue
        left = [rank for rank in wait.absent if gone[rank.row]]
        if not left or any(rank.exception or rank in case.explained for rank in wait.absent if not rank.failed):
            continue
        # A minority that exits without destroy_process_group is left to the rule for dead ranks.
        orderly, size = all(rank.finished and _has_exited(rank) for rank in left), wait.communicator.size
        if 2 * len(left) > size:
            return [_finding(case, wait, left, wait.holders, _patterns(case, wait, left, ask=False))]
        if orderly and 2 * len(wait.holders) > size:
            return [_finding(case, wait, left, left)]
        more_may_exit = any(not rank.dead and rank.quiet_s < EXIT_TAKES_S for rank in set(wait.absent) - set(left))
        if orderly or (more_may_exit and len(wait.absent) > len(wait.holders)):
            ties.append((wait, left, more_may_exit))
    # Another communicator may yet have a majority.
    settled = ties and (ranks.is_quiet | ranks.silent(case.now)).all()
    if settled and not any(more_may_exit for _, _, more_may_exit in ties):
        wait, left, _ = ties[0]
        if tie := _patterns(case, wait, left, ask=True):
            return [_finding(case, wait, left, [], tie)]
        case.explained.update(wait.holders)
    case.explained.update(rank for _, left, _ in ties for rank in left)  # a later review will show the minority
    return []


def _has_exited(rank: Rank) -> bool:
    return rank.dead and rank.ending is Ending.EXIT and not (rank.exit_code or rank.exception or rank.failed)


def _has_left_cleanly(case: Case, rank: Rank) -> bool:
    return _has_exited(rank) or (rank.finished and has_left(case, rank) and (rank.dead or rank.quiet_s >= EXIT_TAKES_S))


def _patterns(case: Case, wait: Wait, left: list[Rank], *, ask: bool) -> Tie | None:
    """Return whether the call or the exit left the pattern, or None while an agent may yet report earlier calls."""
    holder, operation = wait.holders[0], wait.operation
    member = next((one for one in holder.members.values() if one.communicator is wait.communicator), None)
    kept = None
    if member and operation:
        since = max(rank.liveness_at for rank in left) + EXIT_TAKES_S
        past = recall(case, member, operation.call, since) if ask else on_record(member, operation.call)
        if past is None:
            return None
        kept = continues(past, operation.call, agreed_part(operation))
    return Tie([Side(wait.holders, kept), Side(left, None if kept is None else not kept)])


def _finding(case: Case, wait: Wait, left: list[Rank], culprits: list[Rank], tie: Tie | None = None) -> Finding:
    named = culprits or wait.holders + left
    fields, tie = tie.fields(voted=bool(culprits)) if tie else {}, None if culprits else tie
    case.explained.update(wait.holders + wait.absent)
    scene = Scene.around(case, named, [wait])
    return scene.finding(
        Verdict.OP_MISMATCH,
        sure=bool(culprits),
        severity=Severity.CRITICAL,
        remedy=Remedy.FIX_CODE,
        summary=f"{located(left)} {have(left)} finished without calling {wait.title}; {scene.victims}."
        if culprits is left
        else f"{located(wait.holders)} called {wait.title}, which {listed(left)} finished without calling."
        + (f" {tie.sentence}" if tie else ""),
        evidence=(f"{listed(left).capitalize()} exited with no error, after fewer calls than {listed(wait.holders)}.",),
        path=(
            scene.first_question,
            "Do the ranks disagree on a call? Yes: some never make it.",
            f"Is there a majority? {f'Yes: all but {listed(culprits)}' if culprits else 'No'}.",
        ),
        action=mismatch_action(tie.compared if tie else listed(named)),
        **fields,
    )
