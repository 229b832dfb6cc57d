"""The lists of jobs, diagnoses and hosts that REST serves. Any thread may read them.

The lists come from the database. During an outage they start with what the analyzer has in memory, and go on with
whatever the database can still return.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from ..monitor.snapshot import JobSnapshot
from ..schema.report import Diagnosis, Host, JobSummary
from .errors import StoreError
from .hosts import HostFilter, Unsaved
from .store import Store

_Item = TypeVar("_Item", JobSummary, Diagnosis)
# A page cursor of at least this value points into the list in memory. A smaller cursor points into the database.
_IN_MEMORY = 10**17


class Memory(NamedTuple):
    """The attempts and diagnoses in the analyzer's memory, which REST lists when the database fails."""

    behind: bool = False  # the database has failed or is slow
    jobs: Sequence[JobSnapshot] = ()
    unsaved: Unsaved = Unsaved()


class Records:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.memory = Memory()  # replaced after each review

    @property
    def behind(self) -> bool:
        return self.memory.behind

    def hosts(self, wanted: HostFilter, limit: int, skipped: int | None) -> tuple[list[Host], int | None]:
        """List blamed hosts. Fail without the database, since memory alone would omit hosts that should be drained."""
        return self._store.hosts(wanted, limit, skipped, self.memory.unsaved)

    def jobs(
        self, where: Mapping[str, object], limit: int, before: int | None, *, certain: bool = False
    ) -> tuple[list[JobSummary], int | None]:
        """List attempts. With `certain`, raise if a database outage may be the only reason that the list is empty."""

        def when(job: JobSummary) -> float:
            if where.get("state") == "ended":  # in this order, a job that ends between two pages shifts no other
                return job.ended_at.timestamp() if job.ended_at else math.inf
            return job.started_at.timestamp() if job.started_at else 0

        def held() -> list[JobSummary]:
            return sorted((one.summary for one in self.memory.jobs), key=when)

        return self._list(self._store.jobs, held, lambda one: (one.job, one.attempt), where, limit, before, certain)

    def diagnoses(
        self, where: Mapping[str, object], limit: int, before: int | None, *, certain: bool = False
    ) -> tuple[list[Diagnosis], int | None]:
        def held() -> list[Diagnosis]:
            return sorted((one for job in self.memory.jobs for one in job.diagnoses), key=lambda one: one.detected_at)

        return self._list(self._store.diagnoses, held, lambda one: one.id, where, limit, before, certain)

    def _list(
        self,
        read: Callable[[Mapping[str, object], int, int | None], tuple[list[_Item], int | None]],
        held: Callable[[], list[_Item]],
        key: Callable[[_Item], Hashable],
        where: Mapping[str, object],
        limit: int,
        before: int | None,
        certain: bool,
    ) -> tuple[list[_Item], int | None]:
        in_database = before is not None and before < _IN_MEMORY
        failure = None
        if not self.memory.behind and (before is None or in_database):
            try:
                return read(where, limit, before)
            except StoreError as error:
                failure = error
        items = held()
        end = 0 if in_database else len(items) if before is None else min(before - _IN_MEMORY, len(items))
        places = [place for place in reversed(range(end)) if _matches(items[place], where)][:limit]
        page = [items[place] for place in places]
        if len(page) == limit:
            return page, _IN_MEMORY + places[-1]
        newer, cursor = set(map(key, items)), before if in_database else None
        while failure is None:
            try:
                older, cursor = read(where, limit - len(page), cursor)
            except StoreError as error:
                failure = error
            else:
                page += (item for item in older if key(item) not in newer)
                if page or cursor is None:
                    return page, cursor
        if in_database or (certain and not page):  # an empty answer could be wrong
            raise failure
        return page, None


def _matches(item: JobSummary | Diagnosis, where: Mapping[str, object]) -> bool:
    wanted = (("kind" if name == "class" else name, value) for name, value in where.items() if value is not None)
    hosts = item.blamed_hosts if isinstance(item, Diagnosis) else set
    return all(value in hosts() if name == "host" else getattr(item, name) == value for name, value in wanted)
