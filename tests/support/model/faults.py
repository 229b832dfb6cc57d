"""Faults, and where they are put."""

from dataclasses import dataclass, replace

from ccld.simulation.cluster.programs import INT32
from ccld_proto.codes import REDUCE, REDUCE_SCATTER

from .programs import COMPUTE, STEP, STEPS, TAIL, Launch

STALLS = ("stalled", "device_stalled")
HALTS = ("frozen", "killed", "raised", "lost_gpu")
MISMATCHES = ("op_mismatch", "size_mismatch", "dtype_mismatch", "root_mismatch")
_WEIGHTS = {"stalled": 4, "device_stalled": 3, "deadlock": 4} | dict.fromkeys(HALTS + MISMATCHES, 1)
_NEED_A_GPU = ("device_stalled", "lost_gpu")


@dataclass(frozen=True)
class Fault:
    kind: str
    rank: int
    place: int  # the instruction that it precedes or changes
    other_place: int | None = None  # in a deadlock, the launch that changes places with it
    # The operations that a halted rank had started, or a call with another dtype, still finish for the other members.
    passes: bool = False

    @property
    def places(self):
        return [self.place] if self.other_place is None else [self.place, self.other_place]


def spoil(program, fault):
    """The program of the fault's rank. Stalls and halts are left to the execution."""
    program, launch = list(program), program[fault.place]
    if fault.kind == "deadlock":
        program[fault.place], program[fault.other_place] = program[fault.other_place], launch
    elif fault.kind in MISMATCHES:
        (call,) = launch.calls
        change = {
            "op_mismatch": {"function": REDUCE_SCATTER if call.peer < 0 else REDUCE},
            "size_mismatch": {"bytes": call.bytes * 2},
            "dtype_mismatch": {"dtype": INT32},
            "root_mismatch": {"peer": 1},
        }
        program[fault.place] = replace(launch, calls=(call._replace(**change[fault.kind]),))
    return program


def random_faults(rng, job):
    """One to three. So that one seldom hides another, most are close in time, and in replicas of their own."""
    layout, count = job.layout, rng.randint(1, 3)
    kinds = [kind for kind in _WEIGHTS if layout.gpu or kind not in _NEED_A_GPU]
    step, in_tail, when = rng.randrange(STEPS - 1), rng.random() < 0.3, rng.random()
    faults, spoiled = [], set()
    while len(faults) < count:
        (kind,) = rng.choices(kinds, [_WEIGHTS[kind] for kind in kinds])
        rank = rng.choice([0, *rng.sample(range(layout.size), 4)] if not faults else range(layout.size))
        if any(fault.rank == rank or rng.random() < _hiding(layout, fault.rank, rank) for fault in faults):
            continue
        program = job.programs[rank]
        tail, length = program.index(TAIL), program.index(STEP) + 1
        span = range(step * length, (step + 1) * length)[slice(tail, None) if in_tail else slice(tail)]
        aim = span[int(len(span) * (when if rng.random() < 0.9 else rng.random()))]
        options = [places for place in span if (places := _fitting(kind, job, rank, place))]
        if not options:
            continue
        fault = Fault(kind, rank, *min(options, key=lambda places: abs(places[0] - aim)))
        if kind in (*HALTS, "dtype_mismatch"):
            fault = replace(fault, passes=rng.random() < 0.5)
        # Two wrong programs in one communicator could make a majority of their own.
        used = {job.communicator(rank, place) for place in fault.places} if kind in (*MISMATCHES, "deadlock") else set()
        if spoiled.isdisjoint(used):
            spoiled |= used
            faults.append(fault)
    return faults


def _hiding(layout, rank, other):
    """Roughly the chance that the fault of one keeps the other from its own."""
    if layout.replica(rank) != layout.replica(other):
        return 0
    return 0.8 if layout.stage(rank) == layout.stage(other) else 0.97


def _fitting(kind, job, rank, place):
    """The fault's places, if it can be put here."""
    program = job.programs[rank]
    if kind in (*STALLS, "raised"):
        return program[place] == COMPUTE and [place]
    if kind in HALTS:
        return [place]
    if not _is_collective(program[place]):
        return None
    if kind in MISMATCHES:
        return (kind != "root_mismatch" or program[place].calls[0].peer >= 0) and [place]
    following = place + 3  # past this launch's Wait and one kernel
    if not all(_is_collective(program[at]) and program[at].tag is None for at in (place, following)):
        return None
    first, second = job.communicator(rank, place), job.communicator(rank, following)
    # The other order is harmless unless another rank is in both.
    return first is not second and len(set(first.ranks) & set(second.ranks)) > 1 and [place, following]


def _is_collective(instruction):
    return isinstance(instruction, Launch) and instruction.calls[0].collective
