"""The rule for hot experts: a rank is late because all-to-alls bring it more tokens than its peers."""

from typing import NamedTuple

import numpy as np

from ...schema.verdicts import Verdict
from ...state.columns import Column, marked
from ...state.vitals import growths
from ..finding import Finding, numbers
from ..wording import listed, located
from .measures.lateness import Lateness, Reason, open_grounds
from .measures.view import View, rows_of
from .slowdown import advice, which_costs
from .throttling import is_held_back

# A rank with less than this share more tokens than its peers has about as many.
_MORE_TOKENS = 0.03
# Tokens explain extra computing time of up to this many times their own excess. Time can grow faster than tokens do,
# and a rank's lateness may have begun during the span over which its tokens are counted.
_EXPLAINS = 2.0
# Tokens are counted over the span of the lateness. A new one may have begun within the first of these spans, and one
# that tokens have explained may outlast them.
_SPANS_S = (4.0, 16.0, 60.0)
# The time of an onset is only estimated, so this many readings before it, one a second, are left out.
_READINGS_IN_DOUBT = 2


class HotRank(NamedTuple):
    late: Lateness
    tokens: float  # in an average dispatch
    usual: float  # its peers'
    span_s: float


def find_hot_ranks(view: View, late: list[Lateness]) -> list[HotRank]:
    """Return the late ranks whose tokens explain their lateness, the costliest first."""
    return sorted(filter(None, (_explained(view, one) for one in late)), key=lambda hot: -hot.late.cost)


def _explained(view: View, late: Lateness) -> HotRank | None:
    series, rows = view.job.rank_table.tokens, rows_of([late.rank, *late.peers])
    if series.lengths(rows[:1])[0] < 2 or not len(peers := rows[1:][series.lengths(rows[1:]) > 1]):
        return None
    if is_held_back(view, late):
        return None
    own_s, usual_s = late.idle
    known = ("hot", late.rank.number) in view.memory
    rows = np.append(rows[0], peers)
    before = _ratio_before(view, late, rows)
    if before is None and open_grounds(view, late.rank) and not known:
        return None  # it is a straggler already, and the tokens from before that are no longer on record
    for span_s in [late.excess.span_s, *(_SPANS_S if known else () if late.key in view.memory else _SPANS_S[:1])]:
        grown = growths(series, rows, span_s)
        own, usual = _per_dispatch(grown)
        if not (own > usual * (1 + _MORE_TOKENS) and (own_s - usual_s) * usual <= _EXPLAINS * (own - usual) * usual_s):
            continue
        # Tokens that it always had do not explain why it has become late.
        if not before or own > usual * before * (1 + max(_MORE_TOKENS, late.cost / _EXPLAINS)):
            return HotRank(late, own, usual, float(grown[0, 0]))
    return None


def _per_dispatch(grown: Column) -> tuple[float, float]:
    """Return the first rank's tokens in an average dispatch, and the others' median. Each row is a growth of Tokens."""
    _, dispatches, tokens = grown.T
    if not (dispatches[0] and dispatches[1:].any()):
        return 0.0, 0.0
    each = tokens[dispatches > 0] / dispatches[dispatches > 0]
    return float(each[0]), float(np.median(each[1:]))


def _ratio_before(view: View, late: Lateness, rows: Column) -> float | None:
    """Return a rank's tokens over its peers' before it became late, if it was ever on time and that is on record."""
    if not (late.grounds and late.grounds.reason in (Reason.ONSET, Reason.RECURRING)):
        return None
    series, since = view.job.rank_table.tokens, (late.grounds.start or late.start).since
    earlier = series.back(rows, series.within(rows, 0, view.now - since) + _READINGS_IN_DOUBT)
    own, usual = _per_dispatch(earlier - series.back(rows, series.depth))
    return own / usual if usual else None


def hot_expert_finding(view: View, hot: list[HotRank]) -> Finding:
    (worst, own, usual, span_s), ranks = hot[0], [one.late.rank for one in hot]
    waiting = marked(
        view.ranks_in(worst.communicator) if worst.communicator else rows_of(worst.peers), len(view.job.ranks)
    )
    waiting[rows_of(ranks)] = False
    more = f"{own / usual:.1f} times as many tokens as" if own >= 1.5 * usual > 0 else "more tokens than"
    own_s, usual_s = (share * worst.excess.span_s for share in worst.idle)
    subject = "receives {} its" if len(ranks) == 1 else "receive up to {} their"
    return advice(
        Verdict.WORKLOAD_IMBALANCE,
        min((one.late.start for one in hot), key=lambda start: start.since),
        worst.cost,
        suspects=numbers(ranks),
        waiting=view.numbers(waiting),
        communicator=worst.communicator.label if worst.communicator else None,
        memory={one.late.key: one.late for one in hot} | {("hot", rank.number): True for rank in ranks},
        summary=f"{located(ranks)} {subject.format(more).replace('up to more', 'more')} peers in all-to-alls, as a hot "
        f"expert does, {which_costs(worst.cost)}.",
        evidence=(
            f"In the last {span_s:.0f} s, each dispatch brought {listed([worst.rank])} {own:,.0f} rows, and its peers "
            f"{usual:,.0f}.",
            f"In the last {worst.excess.span_s:.0f} s, it computed for {own_s:.1f} s, and they for {usual_s:.1f} s.",
        ),
        path=(
            f"Does a rank compute longer and wait less than its peers? Yes: {listed(ranks)}.",
            "Does it receive more tokens than they do, by enough to explain that? Yes.",
        ),
        action="Check the router's balance: raise its load-balancing loss or bias, cap each expert's capacity, or "
        "spread the hot experts over more ranks. The GPU is not at fault, and another would be as late. Drain nothing.",
    )
