"""`ccld status`."""

import http.client
import json
import sys
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Any

from rich.text import Text

from . import _terminal
from ._errors import BadInput
from ._options import read_text

_TIMEOUT_S = 10.0
# Everything that is running or open is shown, and this much of the past.
_PAST_SHOWN = 20
_MOST_ITEMS = 10_000


def status(url: str, token_file: Path | None, job: str | None, *, as_json: bool) -> None:
    api = _Api(url, token_file)
    if job is None:
        current = api.items("jobs", state="running") + api.items("jobs", state="silent")
        jobs = current + api.items("jobs", _PAST_SHOWN, state="ended")
        diagnoses = api.items("diagnoses", state="open") + api.items("diagnoses", _PAST_SHOWN, state="resolved")
    else:
        jobs, diagnoses = api.items("jobs", job=job), api.items("diagnoses", job=job)
        if not jobs:
            raise BadInput(f"the analyzer at {url} knows no job {job!r}. `ccld status` lists those that it knows.")
    if as_json:
        print(json.dumps({"jobs": jobs, "diagnoses": diagnoses}, indent=1))
        return
    _terminal.show(_table(jobs, diagnoses) if jobs else Text("No job has reported yet."), sys.stdout)
    for spot in jobs[0].get("blind_spots", ()) if job is not None else ():
        _terminal.show(Text(_terminal.plain(f"Blind spot: {spot}")), sys.stdout)
    for diagnosis in diagnoses:
        if job is not None or diagnosis["state"] == "open":
            _terminal.show(Text("\n") + _terminal.verdict(diagnosis), sys.stdout)


def _table(jobs: list[dict[str, Any]], diagnoses: list[dict[str, Any]]) -> Text:
    headlines: dict[tuple[str, int], str] = {}
    for diagnosis in sorted(diagnoses, key=lambda diagnosis: diagnosis["state"] != "open"):
        headlines.setdefault((diagnosis["job"], diagnosis["attempt"]), _terminal.headline(diagnosis))
    rows: list[tuple[str, ...]] = [("JOB", "ATTEMPT", "NAME", "USER", "STATE", "RANKS", "OPERATIONS", "DIAGNOSIS")]
    for job in jobs:
        ranks = f"{job['ranks_seen']}/{job['world_size'] or '?'}"
        cells = job["job"], job["attempt"], job["name"], job["user"], job["state"], ranks, f"{job['operations']:,}"
        rows.append((*map(_terminal.plain, cells), headlines.get((job["job"], job["attempt"]), "-")))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return Text("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))


class _Api:
    def __init__(self, url: str, token_file: Path | None) -> None:
        self._url = (url if "://" in url else f"http://{url}").rstrip("/")
        if not self._url.startswith(("http://", "https://")):
            raise BadInput(f"{url!r} is not an HTTP address. Give --url as http://HOST:PORT.")
        self._token = read_text(token_file).strip() if token_file else None
        if self._token is not None and not (self._token and self._token.isascii() and self._token.isprintable()):
            raise BadInput(f"{token_file} does not hold a token. It should be one line of ASCII.")
        # Clusters set http_proxy for the way out, and the analyzer is inside.
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def items(self, kind: str, most: int = _MOST_ITEMS, **filters: str) -> list[dict[str, Any]]:
        items: list[dict[str, Any]] = []
        query = {**filters, "limit": str(min(most, 1000))}
        while True:
            page = self._get(kind, query)
            items += page[kind]
            if not page.get("next") or not page[kind] or len(items) >= most:
                return items
            query["cursor"] = page["next"]

    def _get(self, kind: str, query: dict[str, str]) -> dict[str, Any]:
        try:
            request = urllib.request.Request(f"{self._url}/v1/{kind}?{urllib.parse.urlencode(query, errors='replace')}")
            if self._token:
                request.add_unredirected_header("Authorization", f"Bearer {self._token}")
            with self._opener.open(request, timeout=_TIMEOUT_S) as response:
                page = json.load(response)
            if not isinstance(page, dict) or not isinstance(page.get(kind), list):
                raise ValueError(f"its answer has no {kind}")
            return page
        except urllib.error.HTTPError as error:
            cure = "--token-file" if error.code in (401, 403) else "--url, and the analyzer's log"
            raise BadInput(f"{self._url} answered {error.code} {error.reason}. Check {cure}.") from error
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise BadInput(
                f"no analyzer answers at {self._url} ({getattr(error, 'reason', error)}). "
                "Start `ccld analyzer`, or give its --http address as --url."
            ) from error
