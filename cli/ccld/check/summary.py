"""Prints the results of `ccld check`, as text or as JSON."""

import json
import sys
from collections import Counter

from rich.text import Text

from ccld_probe.agent.service.agent import node_name

from ..output.messages import counted, plain
from ..output.terminal import show
from .result import Outcome

_STYLES = {"ok": "green", "warning": "bold yellow", "failed": "bold red", "skipped": "dim"}


def print_outcome(outcome: Outcome, host: str | None, *, as_json: bool) -> None:
    host = host or node_name()
    show(Text(json.dumps(_document(outcome, host), indent=2)) if as_json else _lines(outcome, host), sys.stdout)


def _document(outcome: Outcome, host: str) -> dict[str, object]:
    checks = [
        {"name": name, "status": result.status, "seen": " ".join(result.seen), "cure": " ".join(result.cures) or None}
        for name, result in outcome.results.items()
    ]
    launch = outcome.launch._asdict() if outcome.launch else None
    return {"schema": 1, "host": host, "ok": outcome.ok, "checks": checks, "launch": launch}


def _lines(outcome: Outcome, host: str) -> Text:
    text, status_width, name_width = Text(), max(map(len, _STYLES)) + 2, max(map(len, outcome.results)) + 2
    for name, result in outcome.results.items():
        text.append(result.status.ljust(status_width), _STYLES[result.status])
        lines = map(plain, [*result.seen, *(f"Fix: {cure}" for cure in result.cures)])
        text.append(name.ljust(name_width) + ("\n" + " " * (status_width + name_width)).join(lines) + "\n")
    counts = Counter(result.status for result in outcome.results.values())
    verdict = "is ready" if outcome.ok else f"failed {counted(counts['failed'], 'check')}"
    warnings = f", with {counted(counts['warning'], 'warning')}" if counts["warning"] else ""
    return text.append(plain(f"{host} {verdict}{warnings}."), "bold")
