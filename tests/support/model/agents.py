"""One host's agent in the model. It describes its ranks to the real encoder, which makes the batches."""

from dataclasses import dataclass

import numpy as np

from ccld.simulation.telemetry.hardware import FALLEN_OFF_THE_BUS
from ccld.simulation.timing.layout import RANKS_PER_HOST
from ccld_probe.agent.ranks.node import CALLS_SENT_PER_COMMUNICATOR, PENDING_SENT, Details, Node, Standstill
from ccld_probe.agent.uplink.encoder import Encoder
from ccld_proto import tables
from ccld_proto.v1 import telemetry_pb2 as wire
from support.batches import table

from .programs import RECEIVE, SEND

# The columns of a dead rank, and its exception, by the kind of fault.
_ENDS = {
    "killed": ({"signal": 9, "flags": tables.STANDSTILL}, ""),
    "raised": (
        {"ending": wire.ENDING_EXCEPTION, "exit_code": 1, "flags": tables.STANDSTILL | tables.HAS_EXIT_CODE},
        "ValueError: bad sample",
    ),
}


def calls_shown(member):
    """The numbers of the calls in a standstill: the last ones, and those around the last that completed."""
    count, half = len(member.calls), CALLS_SENT_PER_COMMUNICATOR // 2
    around = range(member.completed - half + 1, member.completed + half + 1)
    return sorted(n for n in {*range(count - CALLS_SENT_PER_COMMUNICATOR + 1, count + 1), *around} if 1 <= n <= count)


@dataclass
class _Seen:
    progress: int = -1
    moved_at: float = 0.0
    liveness: int = wire.LIVENESS_UNSPECIFIED
    liveness_at: float = 0.0
    lost_at: float | None = None
    details: Details | None = None


class Agent:
    def __init__(self, ranks, born_at):
        self._host, self._born_at = f"node{ranks[0].number // RANKS_PER_HOST}", born_at
        self._seen = {rank: _Seen() for rank in ranks}
        self._encoder, self._marked, self._lost = Encoder(self._host), {}, None

    def batch(self, now):
        ranks = [self._rank_row(rank, seen, now) for rank, seen in self._seen.items()]
        members = [(index, member) for index, rank in enumerate(self._seen) for member in rank.members.values()]
        node = Node(
            now_ns=_ns(now),
            ranks=table(tables.RANK, ranks),
            details=[seen.details for seen in self._seen.values()],
            positions=table(tables.POSITION, [_position(*one) for one in members]),
            peers=table(tables.PEER, [row for one in members for row in _peers(*one)]),
            paces=np.empty(0, tables.PACE),
            timings=np.empty(0, tables.TIMING),
            marks=table(tables.MARK, [row for one in members for row in self._new_marks(*one)]),
            flows=np.empty(0, tables.FLOW),
            standstill=self._standstill,
        )
        (batch,) = self._encoder.encode(node)
        batch.answers_requests = False  # the model has no stacks or sockets to inspect
        self._add_hardware(batch, now)
        return batch

    def _rank_row(self, rank, seen, now):
        liveness, moved = _liveness(rank), rank.progress != seen.progress
        ending, exception = _ENDS[rank.fault.kind] if liveness == wire.LIVENESS_DEAD else ({}, "")
        if moved:
            seen.progress, seen.moved_at = rank.progress, now
        if liveness != seen.liveness:
            seen.liveness, seen.liveness_at, seen.details = liveness, now, self._details(rank, exception)
        return {
            "process": rank.number + 1,
            "liveness": liveness,
            "liveness_ns": _ns(now - seen.liveness_at),
            "progress": rank.progress,
            "quiet_ns": _ns(now - seen.moved_at),
            "operations": rank.operations,
            "end": rank.progress,
            "steps": rank.steps,
            "joins": len(rank.members),
            "flags": 0 if moved else tables.STANDSTILL,
        } | ending

    def _details(self, rank, exception):
        identity = wire.Identity(
            job="model",
            launch="launch",
            rank=rank.number,
            world_size=rank.layout.size,
            local_world_size=len(self._seen),
            pid=1000 + rank.number,
            gpu=_gpu(rank) if rank.layout.gpu else None,
        )
        memberships = [
            wire.Membership(
                number=member.number,
                id=member.communicator.id,
                local_rank=member.local_rank,
                size=len(member.communicator.ranks),
                name=member.communicator.name,
                gpu_clock=rank.layout.gpu,
            )
            for member in rank.members.values()
        ]
        return Details(identity, _ns(self._born_at), memberships, exception)

    def _new_marks(self, index, member):
        marked, calls = self._marked.get(member, 0), len(member.calls)
        self._marked[member], stride = calls, 1 << (calls - marked - 1).bit_length()
        for call in range(marked + 1, calls + 1):
            if call % stride == 0 or call == calls:
                yield {"rank": index, "communicator": member.number, "call": call, "hash": member.hashes[call - 1]}

    def _standstill(self, indices, moved):
        ranks, wanted = list(self._seen), set(moved[["rank", "communicator"]].tolist())
        pending = [row for index in indices for row in _pending(index, ranks[index])]
        calls = [
            {"rank": index, "communicator": member.number, "call": n, "hash": member.hashes[n - 1]}
            | member.calls[n - 1]._asdict()
            for index in indices
            for member in ranks[index].members.values()
            if (index, member.number) in wanted
            for n in calls_shown(member)
        ]
        return Standstill(table(tables.OPERATION, pending), table(tables.OPERATION, calls))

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


def _position(index, member):
    calls = dict.fromkeys(("calls", "submitted"), len(member.calls))
    stages = {"started": member.started, "settled_call": member.completed, "completed": member.completed}
    return {"rank": index, "communicator": member.number, "timed": member.finished} | calls | stages


def _peers(index, member):
    for peer in sorted({peer for peer, _ in member.posted}):
        yield {
            "rank": index,
            "communicator": member.number,
            "peer": peer,
            "sends": member.posted[peer, SEND],
            "receives": member.posted[peer, RECEIVE],
            "sends_started": member.posted_started[peer, SEND],
            "receives_started": member.posted_started[peer, RECEIVE],
        }


def _pending(index, rank):
    for started in (True, False):
        for operation in [op for op in rank.unfinished if op.started == started][:PENDING_SENT]:
            yield operation.call._asdict() | {
                "rank": index,
                "communicator": operation.member.number,
                "flags": operation.flags,
                "call": operation.sequence if operation.call.collective else 0,
                "sequence": operation.sequence,
                "started": started,
            }


def _ns(seconds):
    return int(seconds * 1e9)
