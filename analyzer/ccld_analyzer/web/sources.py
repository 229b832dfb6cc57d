"""Everything that the web layer reads. The service supplies it, so that web never imports the service."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from prometheus_client.registry import Collector

from ..monitor.snapshot import JobSnapshot
from ..store.records import Records


class Sources(NamedTuple):
    """The data behind the routes. HTTP threads call these functions, so each must be thread-safe."""

    snapshots: Callable[[], Sequence[JobSnapshot]]  # the attempts that the analyzer lists, as of its last review
    find: Callable[[str, int], JobSnapshot | None]  # by job and attempt; also finds ended ones that are not listed
    records: Records
    started: Callable[[], bool]  # whether agents can connect
    stuck_s: Callable[[], float]  # the time since the last review, or 0 while reviews are on time
    collectors: Sequence[Collector] = ()  # the service's metrics about itself
