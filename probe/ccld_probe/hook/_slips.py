"""The rank's latest slips: the places at which it left its own routine of forward pass, gradient reduction and step.

A place is the number of a call on the replicas' communicator, so it is the same on all of them. A slip is no fault: a
GradScaler makes every replica skip the same step. The analyzer looks for one that only some replicas made.
"""

from __future__ import annotations

import struct

from . import _library
from ._groups import Communicator

# As in ccld_proto.tables, which says what each one means.
SKIPPED_STEP, EXTRA_STEP, LONE_STEP, EMPTY_STEP, ODD_STEP, DROPPED_PASS, ODD_PASS = range(1, 8)
_KEPT = 6
_NEVER = 2**32 - 1
_pack = struct.Struct(f"<Q{4 + 2 * _KEPT}I").pack  # struct slips of native/ring_format.h, without its check


class Slips:
    def __init__(self, communicator: Communicator) -> None:
        self.communicator = communicator
        self.steps = 0  # of the optimizer that stepped last
        self.reached = 0  # the call that was the latest gradient reduction
        # Every slip of a step, and of a pass, is listed if it came after these calls.
        self._steps_after = self._passes_after = _NEVER
        self._stopped = False
        self._listed: list[tuple[int, int, int]] = []

    def watch_steps(self) -> None:
        """Say that an optimizer's routine is known from here on. Other replicas may have learnt it earlier."""
        self._steps_after = self.reached + 1

    def unwatch_steps(self) -> None:
        self._steps_after = _NEVER

    def watch_passes(self) -> None:
        self._passes_after = self.reached

    def stop(self) -> None:
        """Say for good that this rank cannot be compared with the other replicas."""
        if not self._stopped:
            self._stopped = True
            self.publish()

    def add(self, kind: int, call: int, step: int) -> None:
        if any(listed[:2] == (call, kind) for listed in self._listed):
            return
        self._listed.append((call, kind, step))
        if len(self._listed) > _KEPT:
            lost = self._listed.pop(0)[0]
            self._steps_after, self._passes_after = max(self._steps_after, lost), max(self._passes_after, lost)

    def publish(self) -> None:
        words = [0] * (2 * _KEPT)
        after = (_NEVER, _NEVER)
        if self.reached + 1 < _NEVER and not self._stopped:
            after = self._steps_after, self._passes_after
            for place, (call, kind, step) in enumerate(self._listed):
                words[2 * place : 2 * place + 2] = call, (step << 3 | kind) & _NEVER
        _library.slips(_pack(self.communicator.id, self.communicator.size, self.reached & _NEVER, *after, *words))
