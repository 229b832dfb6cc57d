"""Tells a fault from a difference. Ranks always differ a little, and rank 0 has chores.

A late rank is a straggler only if it has become slower, if its GPU is held back, or if it is far slower than its peers.
"""

from dataclasses import replace

from .far_slower import FAR_SLOWER, Fleet, cost_without_past, far_slower, how_much_slower, is_sure
from .measures.comparison import compare, is_pause
from .measures.lateness import MIN_SLOWER, Grounds, Lateness, Reason, open_grounds, open_lateness
from .measures.rise import level
from .measures.statistics import MIN_WINDOWS
from .measures.step_waits import peers_wait_in_steps
from .measures.view import View
from .onsets import cost_shown, find_onset
from .phases import may_be_a_phase
from .throttling import is_held_back
from .unmarked_steps import find_unmarked_onset, has_unmarked_steps

# The key in memory of the stragglers that an earlier analyzer named. This one has not seen their onsets.
NAMED_BEFORE = "named before"
# A recovery is tested over this many windows: few show a large one quickly, and many show a small one.
_RECOVERY_WINDOWS = 8, 32, 96
_BECAME_SLOWER = Grounds(Reason.ONSET, "it has become slower than it was")


class Judge:
    """Weighs the late ranks of one review."""

    def __init__(self, view: View) -> None:
        self._view, self._fleet = view, Fleet(view)
        self.undecided = False  # some rank may soon prove to be a straggler

    def weigh(self, late: Lateness) -> Lateness | None:
        """Return the lateness with its grounds, if any. Return None if it slows no step, or may yet pass."""
        if late.grounds:
            return late
        if late.communicator is None:  # it has no peer, and was compared with its own past
            return replace(late, grounds=_BECAME_SLOWER)
        known = open_grounds(self._view, late.rank)
        if known and known.basis and (kept := self._continued(late, known, known.basis)):
            return kept
        if is_held_back(self._view, late):
            return replace(late, grounds=Grounds(Reason.HARDWARE, "its GPU is throttled"))
        return self._weigh_unmarked(late) if has_unmarked_steps(self._view, late) else self._weigh_anew(late)

    def _weigh_unmarked(self, late: Lateness) -> Lateness | None:
        grounds = find_unmarked_onset(late) or self._stored(late)
        if grounds is None or may_be_a_phase(self._view, late, late.excess.span_s) or _only_pauses(self._view, late):
            return None
        return replace(grounds.basis or late, grounds=grounds)

    def _weigh_anew(self, late: Lateness) -> Lateness | None:
        view = self._view
        grounds, span_s = find_onset(view, late) or (None, late.excess.span_s)
        slower = how_much_slower(view, late)
        if grounds is None:
            grounds = self._stored(late) or (
                far_slower(view, late, slower, self._fleet) if slower.mean >= FAR_SLOWER else None
            )
            if grounds and grounds.reason is Reason.SIZE and not is_sure(slower):
                return None
            if (grounds or late.cost >= FAR_SLOWER) and not peers_wait_in_steps(view, late):
                return None
        if grounds is None and late.cost < FAR_SLOWER:
            return late
        if _only_pauses(view, late):
            return None
        if not open_grounds(view, late.rank) and may_be_a_phase(view, late, span_s):
            self.undecided |= grounds is not None
            return None
        if grounds and grounds.basis:
            return self._costed(late, grounds, late.cost)
        return replace(late, grounds=grounds, cost=late.cost if grounds else cost_without_past(view, late, self._fleet))

    def _stored(self, late: Lateness) -> Grounds | None:
        if late.rank.number in self._view.memory.get(NAMED_BEFORE, ()):
            return _BECAME_SLOWER._replace(basis=late, floor=MIN_SLOWER / 2)
        return None

    def _continued(self, late: Lateness, grounds: Grounds, basis: Lateness) -> Lateness | None:
        """Keep an open finding's grounds, whose evidence may have left the history, until the rank has recovered."""
        series, known = compare(self._view, basis, by_gap=grounds.by_gap), open_lateness(self._view, late.rank)
        assert known is not None
        lasted = series.covering(self._view.now - (grounds.start or basis.start).since)
        recent = (level(series.slower[-count:]) for count in _RECOVERY_WINDOWS if count <= lasted)
        if any(one.mean + 2 * one.error < grounds.floor for one in recent):
            return None
        # A large fault can be named for its size before its onset is proven. The onset then gives a better cost.
        if grounds.reason is Reason.SIZE and lasted < series.recent - 1 and (onset := find_onset(self._view, late)):
            return self._costed(late, onset[0], late.cost)
        return self._costed(late, grounds, known.cost)

    def _costed(self, late: Lateness, grounds: Grounds, last_cost: float) -> Lateness:
        """Return the lateness with no higher cost than the steps show."""
        assert grounds.basis is not None
        if grounds.before is None:
            return replace(late, grounds=grounds, cost=cost_without_past(self._view, late, self._fleet))
        shown = cost_shown(self._view, grounds.basis, grounds)
        return replace(late, grounds=grounds, cost=min(late.cost, shown or last_cost))


def _only_pauses(view: View, late: Lateness) -> bool:
    """Return whether the rank is late mostly because it pauses for long, as for rollouts or checkpoints."""
    series = compare(view, late, by_gap=late.overlapped)
    if (count := series.covering(late.excess.span_s)) < MIN_WINDOWS:
        return False
    # A window of quick steps may hold one pause.
    seconds, steps = series.seconds[-count:], (series.seconds / series.step_s)[-count:].clip(1)
    delays_s = (series.own_s - series.peers_s)[-count:] * steps
    paused = is_pause(delays_s, rest_s=(seconds - delays_s) / steps)
    return bool(paused.any() and 2 * delays_s[paused].sum() >= delays_s.sum())
