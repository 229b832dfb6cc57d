"""One host's agent: what it can see of its ranks, as batches that hold only what has changed."""

from dataclasses import dataclass, field

from ccld._simulation._hardware import FALLEN_OFF_THE_BUS
from ccld._simulation._layout import RANKS_PER_HOST
from ccld_proto.v1 import telemetry_pb2 as wire

from .programs import RECEIVE, SEND

_PENDING_SENT = 128
_CALLS_SENT = 16
_ENDS = {
    "killed": {"signal": 9},
    "raised": {"ending": wire.ENDING_EXCEPTION, "exception": "ValueError: bad sample", "exit_code": 1},
}


def calls_shown(member):
    """The numbers of the calls in a standstill: the last ones, and those around the last that completed."""
    count, half = len(member.calls), _CALLS_SENT // 2
    around = range(member.completed - half + 1, member.completed + half + 1)
    return sorted(n for n in {*range(count - _CALLS_SENT + 1, count + 1), *around} if 1 <= n <= count)


@dataclass
class _Seen:
    progress: int = -1
    moved_at: float = 0.0
    liveness: int = wire.LIVENESS_UNSPECIFIED
    liveness_at: float = 0.0
    standstill: int = -1
    lost_at: float | None = None
    told: dict = field(default_factory=dict)

    def news(self, key, value, at_first=None):
        known, self.told[key] = self.told.get(key, at_first), value
        return known != value


class Agent:
    def __init__(self, ranks, born_at):
        self._host, self._born_at = f"node{ranks[0].number // RANKS_PER_HOST}", born_at
        self._seen = {rank: _Seen() for rank in ranks}
        self._lost = None

    def batch(self, now):
        batch = wire.Batch(host=self._host)
        for rank, seen in self._seen.items():
            if seen.liveness != wire.LIVENESS_DEAD:
                self._add_rank(batch, rank, seen, now)
        self._add_hardware(batch, now)
        return batch

    def _add_rank(self, batch, rank, seen, now):
        liveness, moved = _liveness(rank), rank.progress != seen.progress
        dead, new = liveness == wire.LIVENESS_DEAD, seen.progress < 0
        if moved:
            seen.progress, seen.moved_at = rank.progress, now
        if liveness != seen.liveness:
            seen.liveness, seen.liveness_at = liveness, now
        update = batch.ranks.add(
            process=rank.number + 1,
            liveness=liveness,
            liveness_ns=_ns(now - seen.liveness_at),
            progress=rank.progress,
            quiet_ns=_ns(now - seen.moved_at),
            operations=rank.operations,
            reading=wire.Reading(end=rank.progress),
            steps=rank.steps,
            joins=len(rank.members),
            **(_ENDS[rank.fault.kind] if dead else {}),
        )
        if new:
            self._introduce(update, rank, now)
        if moved:
            for member in rank.members.values():
                _add_counts(batch, member, seen)
        if dead or (not moved and seen.standstill != rank.progress):
            seen.standstill = rank.progress
            _add_standstill(update.standstill, rank, seen)

    def _introduce(self, update, rank, now):
        identity = wire.Identity(
            job="model",
            launch="launch",
            rank=rank.number,
            world_size=rank.layout.size,
            local_world_size=len(self._seen),
            pid=1000 + rank.number,
            age_ns=_ns(now - self._born_at),
            gpu=_gpu(rank) if rank.layout.gpu else None,
        )
        update.identity.CopyFrom(identity)
        for member in rank.members.values():
            update.memberships.add(
                number=member.number,
                id=member.communicator.id,
                local_rank=member.local_rank,
                size=len(member.communicator.ranks),
                name=member.communicator.name,
                gpu_clock=rank.layout.gpu,
            )

    def _add_hardware(self, batch, now):
        gpus = [rank for rank in self._seen if rank.layout.gpu]
        lost = [rank for rank in gpus if rank.halted and rank.fault.kind == "lost_gpu"]
        if lost == self._lost:
            return
        self._lost = lost
        for rank in gpus:
            health, seen = batch.hardware.gpus.add(gpu=_gpu(rank)), self._seen[rank]
            if rank in lost:
                seen.lost_at = seen.lost_at or now
                health.events.add(
                    kind=wire.GPU_EVENT_KIND_XID, value=FALLEN_OFF_THE_BUS, age_ns=_ns(now - seen.lost_at)
                )


def _liveness(rank):
    halt = rank.fault.kind if rank.halted else None
    if halt in _ENDS:
        return wire.LIVENESS_DEAD
    return wire.LIVENESS_STOPPED if halt == "frozen" or rank.suspended else wire.LIVENESS_ALIVE


def _gpu(rank):
    index = rank.number % RANKS_PER_HOST
    return wire.Gpu(uuid=f"GPU-{rank.number:08x}", index=index, pci=f"0000:{0x10 + index:x}:00.0")


def _add_counts(batch, member, seen):
    index, calls = len(batch.ranks) - 1, len(member.calls)
    position = calls, member.completed, calls, member.started, member.completed, member.finished
    if seen.news(("position", member), position):
        _add_row(batch.positions, index, member.number, 0, *position, 0)
    marked = seen.told.get(("marks", member), 0)
    if seen.news(("marks", member), calls, 0):
        stride = 1 << (calls - marked - 1).bit_length()
        for call in range(marked + 1, calls + 1):
            if call % stride == 0 or call == calls:
                _add_row(batch.marks, index, member.number, call, member.hashes[call - 1])
    for peer in sorted({peer for peer, _ in member.posted}):
        counts = {
            "sends": member.posted[peer, SEND],
            "receives": member.posted[peer, RECEIVE],
            "sends_started": member.posted_started[peer, SEND],
            "receives_started": member.posted_started[peer, RECEIVE],
        }
        if seen.news((peer, member), counts):
            batch.ranks[index].peers.add(communicator=member.number, peer=peer, **counts)


def _add_standstill(standstill, rank, seen):
    standstill.SetInParent()
    for started in (True, False):
        for operation in [op for op in rank.unfinished if op.started == started][:_PENDING_SENT]:
            standstill.pending.add(
                communicator=operation.member.number,
                flags=operation.flags,
                call=operation.sequence if operation.call.collective else 0,
                sequence=operation.sequence,
                started=started,
                **operation.call._asdict(),
            )
    for member in rank.members.values():
        if seen.news(("calls", member), (len(member.calls), member.completed)):
            for n in calls_shown(member):
                call = member.calls[n - 1]._asdict()
                standstill.calls.add(communicator=member.number, call=n, hash=member.hashes[n - 1], **call)


def _add_row(columns, *values):
    for column, value in zip(columns.DESCRIPTOR.fields, values, strict=True):
        getattr(columns, column.name).append(value)


def _ns(seconds):
    return int(seconds * 1e9)
