"""What a rank's host does: a few training steps in the manner of Megatron. Ranks of one stage share a program."""

from dataclasses import dataclass

from ccld.simulation.cluster.programs import BFLOAT16, Call
from ccld_proto.codes import ALL_GATHER, ALL_REDUCE, BROADCAST, SEND
from ccld_proto.codes import RECV as RECEIVE

from .layout import communicators

STEPS = 4

# A kernel; the host's wait for its GPU; and two marks, after the last backward pass and after the optimizer.
COMPUTE, SYNC, TAIL, STEP = "compute", "sync", "tail", "step"


@dataclass(frozen=True)
class Launch:
    """Queues calls as one kernel on their communicator's stream, to follow the computation so far."""

    role: str
    calls: tuple[Call, ...]
    tag: object = None  # for the Wait; a blocking call has none
    side_stream: bool = False  # it does not follow the computation


@dataclass(frozen=True)
class Wait:
    """Holds the compute stream, or on gloo the host, until a launch has finished."""

    tag: object = None


class Job:
    """Each rank's communicators and program, free of faults."""

    def __init__(self, layout):
        self.layout, self.roles = layout, communicators(layout)
        width = layout.tensor * layout.data
        steps = [list(_Script(layout, stage, self.roles[stage * width]).step()) for stage in range(layout.pipeline)]
        self.programs = [program for step in steps for program in [step * STEPS] * width]

    def communicator(self, rank, place):
        return self.roles[rank][self.programs[rank][place].role]


class _Script:
    def __init__(self, layout, stage, roles):
        self.layout, self.stage, self.roles = layout, stage, roles
        self.unwaited = []

    def step(self):
        yield COMPUTE
        yield from getattr(self, self.layout.schedule)()
        yield from map(Wait, self.unwaited)
        yield TAIL
        yield from self.collective("data", Call(ALL_REDUCE, 4))
        yield from self.collective("shards", Call(ALL_GATHER, 1 << 26, BFLOAT16))
        yield from self.collective("tensor", Call(ALL_REDUCE, 1 << 14))
        yield from self.collective("model", Call(ALL_REDUCE, 8))
        yield from self.collective("world", Call(ALL_REDUCE, 12))
        yield from self.collective("world", Call(BROADCAST, 4, peer=0))
        if self.layout.syncs != "never":
            yield SYNC
        yield STEP

    def plain(self):
        """All forward passes and then all backward ones, with blocking sends and receives."""
        for way in ("forward", "backward"):
            for microbatch in range(self.layout.microbatches):
                yield from self.exchange(receive=way)
                yield from self.work(way, microbatch)
                yield from self.exchange(send=way)

    def grouped(self):
        """One forward, one backward. Where the direction turns, a send and a receive are grouped."""
        sending = None
        for way, microbatch in self.alternation():
            if sending == way:
                yield from self.exchange(send=sending)
                sending = None
            yield from self.exchange(send=sending, receive=way)
            yield from self.work(way, microbatch)
            sending = way
        yield from self.exchange(send=sending)

    def early(self):
        """The same order. Each receive is posted one pass ahead, and sends are waited for at the end."""
        passes = self.alternation()
        yield from self.post(*passes[0])
        for index, (way, microbatch) in enumerate(passes):
            if f"receive {way}" in self.roles:
                yield Wait(("receive", way, microbatch))
            if index + 1 < len(passes):
                yield from self.post(*passes[index + 1])
            yield from self.work(way, microbatch)
            yield from self.overlap(f"send {way}", Call(SEND, 1 << 22, BFLOAT16, 1))

    def alternation(self):
        count = self.layout.microbatches
        warm_up = min(self.layout.pipeline - self.stage - 1, count)
        passes = [("forward", n) for n in range(warm_up)]
        for n in range(count):
            passes += [("forward", n + warm_up)] * (n + warm_up < count) + [("backward", n)]
        return passes

    def work(self, way, microbatch):
        if way == "forward" and self.stage == 0:
            yield from self.collective("tensor", Call(BROADCAST, 1 << 13, peer=0))
        for layer in range(self.layout.layers):
            yield from self.collective("tensor", Call(ALL_REDUCE, 1 << 22))
            yield from self.collective("experts", Call(ALL_GATHER, 1 << 20, BFLOAT16))
            yield COMPUTE
            if way == "backward" and microbatch == self.layout.microbatches - 1:
                yield from self.overlap("data", Call(ALL_REDUCE, (layer + 1) << 24))
        if way == "forward" and self.layout.syncs == "microbatch":
            yield SYNC

    def collective(self, role, call):
        if role in self.roles:
            yield from (COMPUTE, Launch(role, (call,)), Wait())

    def overlap(self, role, call):
        if role in self.roles:
            self.unwaited.append(len(self.unwaited))
            yield Launch(role, (call,), self.unwaited[-1])

    def post(self, way, microbatch):
        if f"receive {way}" in self.roles:
            call = Call(RECEIVE, 1 << 22, BFLOAT16, 0)
            yield Launch(f"receive {way}", (call,), ("receive", way, microbatch), self.layout.side_stream)

    def exchange(self, send=None, receive=None):
        onward = {"forward": 1, "backward": -1}
        ends = [(SEND, self.stage + onward[send])] if send else []
        ends += [(RECEIVE, self.stage - onward[receive])] if receive else []
        calls = [Call(function, 1 << 22, BFLOAT16, peer) for function, peer in ends if 0 <= peer < self.layout.pipeline]
        if calls:
            yield from (Launch("pipeline", tuple(calls)), Wait())
