"""`ccld status`: prints jobs and their diagnoses, or the hosts that recent diagnoses have blamed."""

import json
import logging
import sys
from datetime import UTC, datetime, timedelta
from typing import Any

from rich.text import Text

from ccld_analyzer.schema.node_names import is_node_name
from ccld_analyzer.schema.verdicts import Remedy, Severity

from ..output import terminal
from ..output.messages import plain
from .api import Api

_log = logging.getLogger("ccld")
# All running jobs and open diagnoses are shown. These limit the ended jobs and resolved diagnoses.
_PAST_SHOWN = 20
_DIAGNOSES_PER_ENDED_JOB = 10
_SEVERITY_ORDER: dict[str, int] = {Severity.CRITICAL: 0, Severity.WARNING: 1}


def print_jobs(api: Api, job: str | None, *, as_json: bool) -> None:
    if job is None:
        current = api.items("jobs", state="running") + api.items("jobs", state="silent")
        ended = api.items("jobs", _PAST_SHOWN, state="ended")
        jobs, diagnoses = current + ended, api.items("diagnoses", state="open") + _resolved(api, ended)
    else:
        jobs, diagnoses = api.attempts(job), api.items("diagnoses", job=job)
    if as_json:
        print(json.dumps({"jobs": jobs, "diagnoses": diagnoses}, indent=1))
        return
    terminal.show(_table(jobs, diagnoses) if jobs else Text("No job has reported yet."), sys.stdout)
    for spot in jobs[0].get("blind_spots", ()) if job is not None else ():
        terminal.show(Text(plain(f"Blind spot: {spot}")), sys.stdout)
    for diagnosis in diagnoses:
        if job is not None or diagnosis["state"] == "open":
            terminal.show(Text("\n") + terminal.verdict(diagnosis), sys.stdout)


def _resolved(api: Api, ended: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Fetch the latest resolved diagnoses, newest first. Each job in `ended` gets its own, however old they are."""
    found = api.items("diagnoses", _PAST_SHOWN, state="resolved")
    if len(found) >= _PAST_SHOWN:
        for job in ended:
            own = {"job": job["job"], "attempt": str(job["attempt"])}
            found += api.items("diagnoses", _DIAGNOSES_PER_ENDED_JOB, state="resolved", **own)
    return sorted({one["id"]: one for one in found}.values(), key=lambda one: one["detected_at"], reverse=True)


def _urgency(diagnosis: dict[str, Any]) -> tuple[bool, bool, int]:
    """Return a sort key: open diagnoses first, then those that the job did not recover from, then by severity."""
    severity = _SEVERITY_ORDER.get(diagnosis["severity"], len(_SEVERITY_ORDER))
    return diagnosis["state"] != "open", diagnosis["resolution"] == "recovered", severity


def _table(jobs: list[dict[str, Any]], diagnoses: list[dict[str, Any]]) -> Text:
    headlines: dict[tuple[str, int], str] = {}
    for diagnosis in sorted(diagnoses, key=_urgency):
        headlines.setdefault((diagnosis["job"], diagnosis["attempt"]), terminal.headline(diagnosis))
    rows: list[tuple[str, ...]] = [("JOB", "ATTEMPT", "NAME", "USER", "STATE", "RANKS", "OPERATIONS", "DIAGNOSIS")]
    for job in jobs:
        ranks = f"{job['ranks_seen']}/{job['world_size'] or '?'}"
        names = job["name"] or "-", job["user"] or "-"
        cells = job["job"], job["attempt"], *names, job["state"], ranks, f"{job['operations']:,}"
        rows.append((*map(plain, cells), headlines.get((job["job"], job["attempt"]), "-")))
    return terminal.table(rows)


def print_exclude_list(api: Api, days: float) -> None:
    names = sorted({host["host"] for host in _blamed_hosts(api, days, remedy=Remedy.DRAIN_HOST)})
    for name in names:
        if not is_node_name(name):
            _log.warning("%r should be drained, but is left out because it is not a valid node name.", name)
    print(",".join(filter(is_node_name, names)))


def print_hosts(api: Api, days: float, *, as_json: bool) -> None:
    hosts = _blamed_hosts(api, days)
    if as_json:
        print(json.dumps({"hosts": hosts}, indent=1))
        return
    rows: list[tuple[str, ...]] = [("HOST", "REMEDY", "JOBS", "BLAMED", "OPEN", "LAST", "VERDICTS")]
    for host in hosts:
        causes = ", ".join(dict.fromkeys(f"{one['class']}/{one['cause']}" for one in host["latest"]))
        cells = (host[name] for name in ("host", "remedy", "jobs", "convictions", "open", "last_convicted_at"))
        rows.append(tuple(map(plain, (*cells, causes))))
    nothing = Text(f"No host has been blamed in the last {days:g} day{'s' * (days != 1)}.")
    terminal.show(terminal.table(rows) if hosts else nothing, sys.stdout)


def _blamed_hosts(api: Api, days: float, **filters: Any) -> list[dict[str, Any]]:
    return api.items("hosts", since=(datetime.now(UTC) - timedelta(days)).isoformat(), **filters)
