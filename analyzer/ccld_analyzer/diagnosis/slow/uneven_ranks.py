"""The rule for ranks that are always late, but too many or too close to the rest for a fault to be likely."""

from ...schema.verdicts import Remedy, Verdict
from ..finding import Finding, numbers
from ..wording import listed
from .measures.lateness import Lateness
from .measures.view import View
from .slowdown import advice, which_costs

_MIN_EXTRA = 0.15  # as a share of the time that their peers compute
_MIN_COMPUTING = 0.6


def find_uneven_ranks(view: View, late: list[Lateness]) -> Finding | None:
    worst = max(late, key=lambda one: one.cost, default=None)
    if worst is None:
        return None
    # Under overlap, peers also compute while their operations run.
    if worst.cost < _MIN_EXTRA * max(worst.idle[1], _MIN_COMPUTING * worst.overlapped) * view.relax(worst.key, 0.7):
        return None
    ranks = [one.rank for one in late]
    verb, (own, usual) = "computes" if len(ranks) == 1 else "compute", worst.idle
    return advice(
        Verdict.WORKLOAD_IMBALANCE,
        worst.start,
        worst.cost,
        Remedy.INVESTIGATE,
        suspects=numbers(ranks),
        communicator=worst.communicator.label if worst.communicator else None,
        memory={one.key: one for one in late},
        summary=f"{listed(ranks).capitalize()} {verb} longer than the other ranks, {which_costs(worst.cost)}.",
        evidence=(f"Rank {worst.rank.number} computes for {own:.0%} of the time, and its peers for {usual:.0%}.",),
        path=(
            f"Is a rank consistently later than its peers? Yes: {listed(ranks)}.",
            "Has it become slower than before, or is it one of a few that are far slower in every step? No.",
        ),
        action="Check whether these ranks have more work, or slower hardware, than the other ranks.",
    )
