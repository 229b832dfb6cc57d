"""Reads the reports of NCCL's RAS service, as `ncclras -f json` prints them."""

from collections.abc import Iterator
from datetime import datetime
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from ..schema.text import plain
from ._evidence import MAX_RANKS, Death, Evidence, Position, Unreadable
from .logs._processes import unique
from .logs._reader import Logs

_SUCCESS, _IN_PROGRESS = 0, 7
_ERRORS = {1: "a CUDA error", 2: "a system error", 3: "an internal error", 6: "a remote process's error"}
# A healthy rank may keep the others waiting for less, as the live rules allow.
_STILL_S = 5
_DECLARED_DEAD = Death(line="RAS has declared it dead")

_Count = Annotated[int, Field(ge=0, lt=1 << 56)]
_Number = Annotated[int, Field(ge=-1 << 31, lt=1 << 31)]
_Place = tuple[str, int, int]


class _Status(BaseModel):
    async_error: _Number = _SUCCESS
    finalize_called: bool = False
    destroy_flag: bool = False
    abort_flag: bool = False
    unresponsive: bool = False
    considered_dead: bool = False

    @property
    def closing(self) -> bool:
        return self.finalize_called or self.destroy_flag or self.abort_flag


class _Member(BaseModel):
    rank: int = Field(ge=0, lt=MAX_RANKS)
    host: str = "unknown"  # an address
    pid: _Number = -1
    cuda_dev: _Number = -1
    nvml_dev: _Number = -1
    status: _Status = _Status()
    collective_counts: dict[str, _Count] = Field(default={}, max_length=32)

    @property
    def place(self) -> _Place | None:
        """One process may drive several GPUs."""
        return (self.host, self.pid, self.cuda_dev) if self.pid > 0 else None


class _Communicator(BaseModel):
    hash: str
    secondary_hash: str = ""  # those that are split from one parent can share `hash`
    size: int = Field(gt=0, le=MAX_RANKS)
    ranks: list[_Member]
    missing_ranks: list[_Member] = []

    @property
    def key(self) -> str:
        return plain(f"ras:{self.hash}:{self.secondary_hash}")

    @property
    def members(self) -> list[_Member]:
        return [member for member in self.ranks + self.missing_ranks if member.rank < self.size]


class _Report(BaseModel):
    timestamp: datetime | None = None  # by the clock of the host that was asked
    communicators: list[_Communicator]

    @property
    def at(self) -> datetime:
        return (self.timestamp or datetime.min).replace(tzinfo=None)

    def counts(self) -> dict[tuple[str, int], dict[str, int]]:
        return {(one.key, member.rank): member.collective_counts for one in self.communicators for member in one.ranks}


class _Reports:
    def __init__(self) -> None:
        self._last: _Report | None = None
        self._earlier: list[tuple[datetime, int]] = []  # each report's time, and a digest of its counts

    def add(self, report: _Report) -> None:
        if report.timestamp:
            self._earlier.append((report.at, _digest(report)))
        if self._last is None or report.at >= self._last.at:
            self._last = report

    def fold(self, evidence: Evidence) -> None:
        if (report := self._last) is None:
            return
        hosts: dict[str, str] = {}
        # A log tells a victim's death from a culprit's, and has the hosts' names.
        if isinstance(logs := evidence.drafts.get(Logs), Logs):
            logs.fold(evidence)
            hosts = logs.hosts
        digest = _digest(report)
        still_s = max(((report.at - at).total_seconds() for at, one in self._earlier if one == digest), default=0)
        still_s = still_s if still_s >= _STILL_S else 0
        ranks = _global_ranks(report, evidence, hosts)
        groups = list(evidence.groups.values())
        victims = {rank for group in groups for rank, at in group.positions.items() if at.failed is not None}
        for communicator in report.communicators:
            _add_communicator(communicator, evidence, ranks, hosts, still_s or None)
        for process in map(evidence.process, victims):
            if process.death == _DECLARED_DEAD:
                process.death = _DECLARED_DEAD._replace(order=1, second_hand=True)
        # The ranks of a job that is ending go one by one.
        if any(member.status.closing for one in report.communicators for member in one.ranks):
            for process in evidence.processes.values():
                if process.death == _DECLARED_DEAD:
                    process.death = _DECLARED_DEAD._replace(unsure=True)
        if not still_s and any(map(_differ, report.communicators)):
            evidence.caveats.append(
                "Counts in one RAS report also differ while a healthy job runs. Two, taken 10 s apart, tell more."
            )


def read_ras(document: object, name: str, evidence: Evidence) -> bool:
    """False if it is no RAS report. What it says reaches `evidence` when that is folded."""
    if not (isinstance(document, dict) and "communicators" in document):
        return False
    listed = document["communicators"]
    alike = isinstance(listed, list) and any(isinstance(one, dict) and "missing_ranks" in one for one in listed)
    if not (alike or "nccl_version" in document):
        return False
    try:
        report = _Report.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        where = plain(".".join(map(str, first["loc"])))
        raise Unreadable(f"it is a damaged RAS report ({where}: {plain(first['msg'])}); take another") from None
    if not any(communicator.members for communicator in report.communicators):
        raise Unreadable("it is a RAS report with no communicators; take one while the job runs")
    evidence.draft(_Reports).add(report)
    return True


def _digest(report: _Report) -> int:
    return hash(frozenset((key, frozenset(counts.items())) for key, counts in report.counts().items()))


def _differ(communicator: _Communicator) -> bool:
    return len({frozenset(member.collective_counts.items()) for member in communicator.ranks}) > 1


def _global_ranks(report: _Report, evidence: Evidence, hosts: dict[str, str]) -> dict[_Place, int]:
    """RAS knows only ranks within communicators. They are global in one that holds every process."""
    places = {member.place for one in report.communicators for member in one.members if member.place}
    size = max(one.size for one in report.communicators)
    largest = [one for one in report.communicators if one.size == size]
    ranks = unique((member.place, member.rank) for one in largest for member in one.members if member.place)
    told = unique(((process.host, process.pid), rank) for rank, process in evidence.processes.items() if process.pid)
    by_logs = {place: told[key] for place in places if (key := (hosts.get(place[0], place[0]), place[1])) in told}
    fits = evidence.world_size in (None, size) and max(evidence.processes, default=0) < size
    if fits and len(set(ranks.values())) == len(ranks) == len(places) and by_logs.items() <= ranks.items():
        evidence.world_size = size
        return ranks
    ranks = {place: rank for rank, place in unique((rank, place) for place, rank in by_logs.items()).items()}
    if len(ranks) < len(places):
        evidence.caveats.append(
            "No communicator in the RAS report gives every process its global rank. Add the job's log, from a run "
            "with NCCL_DEBUG=INFO."
        )
        evidence.symptoms += list(_unranked_troubles(report, ranks))[:4]
    return ranks


def _unranked_troubles(report: _Report, ranks: dict[_Place, int]) -> Iterator[str]:
    lost = (member for one in report.communicators for member in one.missing_ranks if member.place not in ranks)
    for host, pid in dict.fromkeys((member.host, member.pid) for member in lost if member.status.unresponsive):
        yield f"RAS cannot reach process {pid} on {plain(host)}."


def _add_communicator(
    communicator: _Communicator,
    evidence: Evidence,
    ranks: dict[_Place, int],
    hosts: dict[str, str],
    still_s: float | None,
) -> None:
    group = evidence.group(communicator.key)
    group.name, group.size = plain(f"communicator {communicator.hash}"), communicator.size
    differ = _differ(communicator)
    for member in communicator.members:
        rank = ranks.get(member.place) if member.place else None
        if rank is not None:
            group.members[member.rank] = rank
            _add_process(member, evidence, rank, hosts)
        if not member.collective_counts:
            continue
        position = group.unplaced.setdefault(member.rank, Position()) if rank is None else group.position(rank)
        position.launches = {plain(function): count for function, count in member.collective_counts.items()}
        position.enqueued = sum(position.launches.values())
        # Equal counts that stand still may be an idle job's.
        position.waited_s = still_s if differ else None
        if member.status.async_error not in (_SUCCESS, _IN_PROGRESS):
            position.failed = 0


def _add_process(member: _Member, evidence: Evidence, rank: int, hosts: dict[str, str]) -> None:
    process, status = evidence.process(rank), member.status
    process.host, process.pid = process.host or hosts.get(member.host, plain(member.host)), member.pid
    if member.nvml_dev >= 0:
        process.gpu_index = member.nvml_dev
    remark = ""
    if status.considered_dead:
        process.death = process.death or _DECLARED_DEAD
    elif status.unresponsive:
        process.unresponsive = True
    elif not member.collective_counts:
        remark = f"Rank {rank} answers RAS, but has left a communicator that others still hold, or has not joined it."
    elif status.async_error not in (_SUCCESS, _IN_PROGRESS):
        remark = f"NCCL on rank {rank} reports {_ERRORS.get(status.async_error, f'error {status.async_error}')}."
    elif status.closing:
        remark = f"Rank {rank} is closing a communicator."
    if remark and remark not in process.remarks:
        process.remarks.append(remark)
