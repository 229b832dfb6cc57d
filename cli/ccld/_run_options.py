from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ccld_probe.agent._credentials import NO_CREDENTIALS, Credentials


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    analyzer: str | None = None  # None embeds one
    credentials: Credentials = NO_CREDENTIALS
    job: str | None = None
    report: Path | None = None
    hang_after_s: float | None = None
    stop_on_hang: bool = False
    ring_dir: Path | None = None
    host: str | None = None
    on_start: Callable[[], None] | None = None  # threads may be started from here on
    on_verdict: Callable[[dict[str, Any]], None] | None = None
