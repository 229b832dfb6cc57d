"""`ccld report`: fetches and prints a job's time report."""

import json
import sys
import urllib.parse

from ..errors import BadInput
from ..output import terminal
from ..output.time_report import VERDICTS_AT_CLOSE, whole_report
from .api import Api

# How many bandwidth rows to ask for: the analyzer's maximum for JSON, and one screen for text.
_IN_JSON, _SHOWN = 1000, 20


def report_time(api: Api, job: str, attempt: int | None, communicator: str | None, *, as_json: bool) -> None:
    known = [one["attempt"] for one in api.attempts(job)]
    if attempt is not None and attempt not in known:
        raise BadInput(f"job {job!r} has no attempt {attempt}. `ccld status JOB` lists its attempts.")
    query = {"attempt": attempt, "communicator": communicator, "limit": _IN_JSON if as_json or communicator else _SHOWN}
    # Dots are escaped too, or httpx would treat a job named ".." as a relative path.
    route = f"jobs/{urllib.parse.quote(job, safe='', errors='replace').replace('.', '%2E')}/report"
    report = api.get(route, "fixes", {name: str(value) for name, value in query.items() if value is not None})
    if communicator is not None and report["shares"] and not report["bandwidths"]:
        raise BadInput(
            f"the report on {job!r} has no communicator {communicator!r}. Run without --communicator to list them."
        )
    if as_json:
        print(json.dumps(report, indent=1))
    else:
        ids = report.get("halted_by", [])[:VERDICTS_AT_CLOSE]
        halted_by = [api.get(f"diagnoses/{urllib.parse.quote(id, safe='')}", "culprits", {}) for id in ids]
        terminal.show(whole_report(report, halted_by), sys.stdout)
