"""Builds the findings of the slow rules. `fields` are the other fields of Finding."""

from typing import Any

from ...schema.verdicts import Remedy, Severity, Verdict
from ..finding import Finding
from .measures.view import Start


def fault(verdict: Verdict, start: Start, cost: float, **fields: Any) -> Finding:
    """Return a warning about a rank, host or link that costs this share of step time."""
    fields = {"severity": Severity.WARNING, "remedy": Remedy.INVESTIGATE} | fields
    return Finding(verdict=verdict, anchor=start.anchor, since=start.since, slowdown=round(cost, 3), **fields)


def advice(verdict: Verdict, start: Start, cost: float, remedy: Remedy = Remedy.FIX_CODE, **fields: Any) -> Finding:
    """Return an `info` finding about a change to the job that would save this share of step time."""
    return fault(verdict, start, cost, severity=Severity.INFO, remedy=remedy, **fields)


def which_costs(cost: float) -> str:
    return f"which costs {cost:.0%} of step time"
