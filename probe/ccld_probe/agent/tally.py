"""The agent's counters for /metrics. Anybody can read those, so they name no job, user, rank or process."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(slots=True)
class Tally:
    """Counters that only the agent's main thread writes. It replaces mappings whole, so other threads need no lock."""

    read_at: float = field(default_factory=time.monotonic)
    reads: int = 0
    read_s: float = 0.0
    live_rings: int = 0
    dead_rings: int = 0
    refused_rings: int = 0
    records: int = 0
    dropped_records: int = 0
    connected: bool = False
    streams: int = 0
    batches: int = 0
    skipped_reports: int = 0
    collectors: Mapping[str, bool] = field(default_factory=dict)  # by name, whether the latest poll succeeded
