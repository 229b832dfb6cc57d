"""A minority that made one more call than the rest, which have finished their work and left."""

from ..state._job import Ending, Rank
from ._case import Case
from ._finding import Finding, listed, located, numbers
from ._late import EXIT_TAKES_S, has_left
from ._mismatches import advice
from ._wait import Wait


def find_extra_calls(case: Case) -> list[Finding]:
    for wait in case.waits:
        outnumbered = wait.collective and wait.certain and len(wait.absent) > len(wait.holders)
        if not (outnumbered and wait.communicator and case.explained.isdisjoint(wait.holders)):
            continue
        finished = [rank for rank in wait.absent if _has_finished(case, rank)]
        if not finished or any(rank.exception for rank in wait.absent):
            continue
        if 2 * len(finished) > wait.communicator.size:
            case.explained.update(wait.holders + wait.absent)
            return [_finding(case, wait)]
        if any(not (rank.dead or rank.failed) and rank.quiet_s < EXIT_TAKES_S for rank in wait.absent):
            case.explained.update(wait.absent)  # the next moments will show which side is the odd one
    return []


def _has_finished(case: Case, rank: Rank) -> bool:
    exited = rank.dead and rank.ending is Ending.EXIT and not rank.failed
    return not rank.exit_code and (exited or (has_left(case, rank) and (rank.dead or rank.quiet_s >= EXIT_TAKES_S)))


def _finding(case: Case, wait: Wait) -> Finding:
    scene = case.scene(wait.holders, [wait])
    return Finding(
        kind="inconsistent",
        cause="op_mismatch",
        severity="critical",
        remedy="fix_code",
        culprits=numbers(wait.holders),
        summary=f"{located(wait.holders)} called {wait.title}, where {listed(wait.absent)} had no more calls to make.",
        evidence=(f"{listed(wait.absent).capitalize()} finished and left, with no error.",),
        path=(
            scene.first_question,
            "Do the ranks disagree on a call? Yes: some never make it.",
            f"Is there a majority? Yes: {listed(wait.absent)}.",
        ),
        action=advice(wait.holders),
        **scene.fields(),
    )
