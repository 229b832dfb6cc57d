"""`ccld report`."""

import json
import sys
import urllib.parse

from . import _terminal
from ._api import Api
from ._errors import BadInput
from ._time_text import whole_report

# Rows of bandwidth: all that the analyzer gives, and as many as fit on a screen.
_IN_JSON, _SHOWN = 1000, 20


def report_time(api: Api, job: str, attempt: int | None, communicator: str | None, *, as_json: bool) -> None:
    known = [one["attempt"] for one in api.attempts(job)]
    if attempt is not None and attempt not in known:
        raise BadInput(f"job {job!r} has no attempt {attempt}. `ccld status JOB` lists its attempts.")
    query = {"attempt": attempt, "communicator": communicator, "limit": _IN_JSON if as_json or communicator else _SHOWN}
    route = f"jobs/{urllib.parse.quote(job, safe='', errors='replace')}/report"
    report = api.get(route, "fixes", {name: str(value) for name, value in query.items() if value is not None})
    if communicator is not None and report["shares"] and not report["bandwidths"]:
        raise BadInput(
            f"the report on {job!r} has no communicator {communicator!r}. Leave --communicator out to see some."
        )
    if as_json:
        print(json.dumps(report, indent=1))
    else:
        _terminal.show(whole_report(report), sys.stdout)
