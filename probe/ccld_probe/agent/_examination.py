"""Watches one process from outside, for as long as the analyzer wants to know what it is doing."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Collection

from ccld_proto.v1 import telemetry_pb2 as wire

from . import _stacks, proc
from ._work import Counters, Movement

_LOOK_EVERY_S = 1.0
# py-spy takes 4% of a core, and a job may compile for an hour or idle for days. So after the first seconds it runs only
# while it could change the verdict, and otherwise now and then.
_FIRST_LOOKS_S = 6.0
_WORK_VOUCHES_S = 1.0
_SETTLED_AFTER_S = 15.0
_SETTLED_SAMPLE_EVERY_S = 20.0
# Threads, including any that are stuck in a read of /proc. One user's processes cannot take them all.
_MOST_THREADS, _MOST_THREADS_OF_A_USER = 128, 64
_threads: Counter[int | None] = Counter()
_counting = threading.Lock()
stack_samples = {"taken": 0, "failed": 0}


class Examination:
    """It has a thread of its own, because reading a process that is stuck in the kernel can block."""

    def __init__(self, pid: int, ranks: Callable[[], Collection[int]], meant: proc.Process | None = None) -> None:
        """`meant` is the process that had the pid when it was found. A pid of 0 is of one that is not to be touched."""
        self.pid, self._ranks, self._meant = pid, ranks, meant or proc.describe(pid)
        self._user = self._meant.user if self._meant else None
        self._watched_s = 0.0
        self._work = "", 0.0
        self._stack: list[str] = []
        self._stack_told: list[str] = []
        self._obstacle = ""
        self._counters = Counters(pid)
        self._closed = threading.Event()
        if not pid and meant:
            self._obstacle = "the process does not run as the user who owns its ring, so the agent leaves it alone"
        elif not pid:
            self._obstacle = "the agent cannot see the process. Run it in the host's PID namespace"
        elif self._take_place():
            threading.Thread(target=self._follow, name="ccld-examination", daemon=True).start()
        else:
            self._obstacle = "the agent is examining too many processes"

    def close(self) -> None:
        self._closed.set()

    def tell_stack_again(self) -> None:
        self._stack_told = []

    def report(self, process: int = 0) -> wire.Examination:
        (work, worked_at), stack = self._work, self._stack
        told, self._stack_told = self._stack_told, stack
        return wire.Examination(
            process=process,
            watched_ns=int(self._watched_s * 1e9),
            work=work,
            work_age_ns=int((time.monotonic() - worked_at) * 1e9) if work else 0,
            stack=stack if stack != told else (),
            obstacle=self._obstacle,
            in_kernel=self._counters.in_kernel and self._watched_s > 0,
        )

    def _take_place(self) -> bool:
        with _counting:
            free = _threads.total() < _MOST_THREADS and _threads[self._user] < _MOST_THREADS_OF_A_USER
            _threads[self._user] += free
            return free

    def _follow(self) -> None:
        try:
            self._watch()
        finally:
            with _counting:
                _threads[self._user] -= 1

    def _watch(self) -> None:
        movement = Movement()
        began = worked_at = sampled_at = time.monotonic()
        self._counters.look(began, self._ranks())
        while not self._closed.is_set():
            now, moving = time.monotonic(), ""
            in_doubt = now - began < _FIRST_LOOKS_S or _WORK_VOUCHES_S <= now - worked_at <= _SETTLED_AFTER_S
            if in_doubt or now - sampled_at >= _SETTLED_SAMPLE_EVERY_S:
                moving, sampled_at = self._sample(movement), now
            self._closed.wait(now + _LOOK_EVERY_S - time.monotonic())
            if proc.describe(self.pid) != self._meant:
                return
            now = time.monotonic()
            if work := self._counters.look(now, self._ranks()) or moving:
                self._work = work, (worked_at := now)
            self._watched_s = now - began

    def _sample(self, movement: Movement) -> str:
        try:
            sample = _stacks.sample(self.pid, self._meant)
        except _stacks.NoStack as error:
            unseen = ". Its I/O is hidden too, so it may be busy" if self._counters.denied else ""
            self._obstacle = f"{error}{unseen}"
            _count_sample("failed")
            return ""
        _count_sample("taken")
        self._stack, self._obstacle = sample.lines(), ""
        return movement.look(sample)


def _count_sample(outcome: str) -> None:
    with _counting:
        stack_samples[outcome] += 1
