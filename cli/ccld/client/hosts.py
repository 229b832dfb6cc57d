"""`ccld status --hosts` and `--exclude`: prints the hosts that recent diagnoses have blamed."""

import json
import logging
import sys
from datetime import UTC, datetime, timedelta
from typing import Any

from rich.text import Text

from ccld_analyzer.schema.node_names import is_node_name
from ccld_analyzer.schema.verdicts import Remedy

from ..output import terminal
from ..output.messages import plain
from .api import Api

_log = logging.getLogger("ccld")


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
