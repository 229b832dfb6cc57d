"""Injects a hang, and works out the operation at which every other rank then blocks."""

from typing import NamedTuple

import numpy as np

from ccld_analyzer.schema.verdicts import MISMATCHES, Verdict
from ccld_proto.codes import ALL_GATHER

from ..timing.layout import Array
from .calls import OddCall
from .faults import Injection
from .groups import GRADIENTS, PIPELINE, STAGE, TENSOR, USED, WORLD, Groups
from .jobs import MIN_REPLICAS
from .links import Links
from .programs import BFLOAT16, COUNTERS, FLOAT32, FROM_NEXT, FROM_PREVIOUS, TO_NEXT, TO_PREVIOUS, Call, Programs
from .steps import Step


class Limits(NamedTuple):
    """For each rank, how many of the hung step's kernels it will ever complete, start and submit."""

    completed: Array
    started: Array
    submitted: Array


class Hang:
    """The step in which a job hangs: any changes to the ranks' programs, and how far each rank gets."""

    def __init__(
        self, injection: Injection, step: Step, programs: Programs, roles: Array, groups: Groups, links: Links
    ) -> None:
        self.programs, self.roles = programs, roles.copy()
        self.odd: OddCall | None = None
        self.cut_off = injection.culprit if injection.verdict is Verdict.DEAD_LINK else None  # the rank with a dead NIC
        self._culprit, self._groups = injection.culprit, groups
        self.limits = Limits(*np.tile(programs.lengths[roles], (3, 1)))
        if injection.verdict is Verdict.DEADLOCK:
            self._swap()
        elif injection.verdict in MISMATCHES:
            self._mismatch(injection.verdict, step)
        elif injection.verdict in (Verdict.DEAD_LINK, Verdict.STUCK_OPERATION):
            crossing = links.touching(self._culprit).any(axis=0)
            self._block(next((group for group in (GRADIENTS, TENSOR) if crossing[group]), WORLD), 1)
        else:
            self._stop(injection, step)
        self.limits = _spread(self.programs, self.roles, groups, self.limits)

    def _stop(self, injection: Injection, step: Step) -> None:
        ranks = list(injection.ranks(step.layout))
        places = 0 if injection.verdict is Verdict.ALL_STALLED else self._places(ranks, TENSOR, self._layer(step))
        # The CPU keeps submitting kernels to a GPU that has stopped.
        for limit in self.limits[: 2 if injection.verdict in (Verdict.DEVICE_STALLED, Verdict.GPU_FAULT) else 3]:
            limit[ranks] = places

    def _mismatch(self, cause: Verdict, step: Step) -> None:
        # Use a group that is large enough to have a majority, if there is one.
        by_tensor = step.layout.tensor >= MIN_REPLICAS or step.layout.data < MIN_REPLICAS
        group, count = (TENSOR, self._layer(step)) if by_tensor else (GRADIENTS, 1)
        role = self.roles[self._culprit]
        if cause == Verdict.ROOT_MISMATCH:
            group, count = WORLD, int(self.programs.each_step[role, WORLD])
        usual = self.programs.kernels[role][self.programs.place_of(role, group, count)][group]
        number = step.number * int(self.programs.each_step[role, group]) + count
        self.odd = OddCall(self._culprit, group, number, _odd_call(cause, usual))
        self._block(group, count)

    def _swap(self) -> None:
        """Cause a deadlock: the culprit runs the world's collective before its stage's, unlike all other ranks."""
        role = self.roles[self._culprit]
        kernels, place = list(self.programs.kernels[role]), self.programs.place_of(role, STAGE, 1)
        kernels[place : place + 2] = kernels[place + 1], kernels[place]
        self.roles[self._culprit], self.limits.completed[self._culprit] = len(self.programs.kernels), place
        self.programs = Programs([*self.programs.kernels, kernels])

    def _block(self, group: int, count: int) -> None:
        """Make operation number `count` of the culprit's communicator in this group never complete."""
        members = self._groups.of(self._culprit, group)
        self.limits.completed[members] = self._places(members, group, count)

    def _places(self, ranks: Array, group: int, count: int) -> Array:
        by_role = [self.programs.place_of(role, group, count) for role in range(len(self.programs.kernels))]
        return np.array(by_role)[self.roles[ranks]]

    def _layer(self, step: Step) -> int:
        """Choose one of the step's tensor-parallel collectives at random, by the job's seed."""
        rng = np.random.default_rng([step.seed, 7])
        return int(rng.integers(2, self.programs.each_step[0, TENSOR]))


def _odd_call(cause: Verdict, usual: Call) -> Call:
    wider = usual.dtype == BFLOAT16
    return {
        Verdict.OP_MISMATCH: usual._replace(function=ALL_GATHER),
        Verdict.SIZE_MISMATCH: usual._replace(bytes=usual.bytes // 2),
        Verdict.DTYPE_MISMATCH: usual._replace(
            dtype=FLOAT32 if wider else BFLOAT16, bytes=usual.bytes * 2 if wider else usual.bytes // 2
        ),
        Verdict.ROOT_MISMATCH: usual._replace(peer=usual.peer + 1),
    }[cause]


def _spread(programs: Programs, roles: Array, groups: Groups, limits: Limits) -> Limits:
    """Lower the limits until they are stable: a kernel completes only if all ranks in it have started it."""
    completed, by_role = limits.completed, [np.flatnonzero(roles == role) for role in range(len(programs.lengths))]
    while True:
        started = np.minimum(limits.started, completed + 1)
        matched, lowered = _matched(groups, programs.counts[roles, started]), completed.copy()
        for counts, ranks in zip(programs.counts, by_role, strict=True):
            for counter in np.flatnonzero(counts[-1]):
                reach = np.searchsorted(counts[:, counter], matched[ranks, counter], "right") - 1
                lowered[ranks] = np.minimum(lowered[ranks], reach)
        if (lowered == completed).all():
            return Limits(completed, started, limits.submitted)
        completed = lowered


def _matched(groups: Groups, started: Array) -> Array:
    """Return, by rank and counter, how many operations have been started by every rank that takes part."""
    matched = np.zeros((len(started), COUNTERS), np.int64)
    for group, members in enumerate(groups.members[:USED]):
        matched[members, group] = started[members, group].min(axis=1, keepdims=True)
    earlier, later = groups.members[PIPELINE][:, :-1], groups.members[PIPELINE][:, 1:]
    for here, there in ((TO_NEXT, FROM_PREVIOUS), (FROM_NEXT, TO_PREVIOUS)):
        matched[earlier, here] = matched[later, there] = np.minimum(started[earlier, here], started[later, there])
    return matched
