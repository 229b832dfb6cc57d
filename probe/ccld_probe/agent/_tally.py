"""What the agent counts of its own work. It is served to anybody, so it names no job, user, rank or process."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(slots=True)
class Tally:
    """Only the agent's own thread writes it. Mappings are replaced whole, so that another thread may read them."""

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
    collectors: Mapping[str, bool] = field(default_factory=dict)  # whether each one's latest look worked
