"""Tells what a Python thread does with its core, from many quick reads of the instruction that it is at."""

import contextlib
import time
from collections import Counter, defaultdict
from enum import Enum, auto

import numpy as np

from .interpreter import Interpreter, Position
from .thread_times import turn_on_core

_READ_EVERY_S, _READS_AT_ONCE, _LONGEST_GLANCE_S = 0.002, 8, 0.7
# A thread that had no core seems to stand still, so it must have run this many times between the reads.
_TURNS, _TURNS_WITHOUT_GIL = 120, 40
# A loop that polls holds the GIL for more than this share of its time.
_GIL_SHARE = 0.08
# A glance sees a loop change its instruction this often at least. It sees one long call follow another less often.
_CHANGES_OF_A_LOOP = 4
# A call that only asks for a flag is too brief to take this share of its loop's time.
_ONE_CALL_SHARE = 0.985
# An inner loop that starts over again and again moves its iterator both ways.
_ADVANCES, _ONE_WAY_SHARE = 3, 0.85
# Such a loop is work if it is seen at this many items. A poll goes over fewer. A larger number is no item's index.
_ITEMS_OF_WORK, _MAX_INDEX = 32, 1 << 20
_MAX_FRAMES, _MAX_ITERATORS, _MAX_REMEMBERED = 3, 12, 4096
# A loop that polls, with the functions that it calls, is seen at fewer instructions and in fewer frames than these.
_SHORT_LOOP_INSTRUCTIONS, _SHORT_LOOP_FRAMES = 64, 10


class Spent(Enum):
    ONE_CALL = auto()  # one call into C: it computes, or spins
    CALLS = auto()  # calls into C that return, with next to no Python between them
    ITERATING = auto()  # a `for` loop that advances, or goes over many items again and again
    SHORT_LOOP = auto()  # the same few instructions over and over
    PYTHON = auto()  # many instructions


class Glances:
    """Collects reads of one thread until they are enough to judge."""

    def __init__(self, pid: int, tid: int) -> None:
        self._pid, self._tid = pid, tid
        self._looping: set[int] = set()  # instructions that were seen in a short loop
        self._spent: Spent | None = None
        self._reset()

    def take(self, interpreter: Interpreter, state: int) -> Spent | None:
        """Watch the thread for a moment. If it gets too little of a core for that, return the last result or None."""
        deadline, last = time.monotonic() + _LONGEST_GLANCE_S, None
        while not self._is_enough() and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                if (turn := turn_on_core(self._pid, self._tid)) is not None:
                    self._turns += last not in (None, turn)
                    last = turn
                    self._read(interpreter, state)
            time.sleep(_READ_EVERY_S)
        if self._is_enough():
            try:
                self._spent = self._judge(interpreter) if self._seen else None
            finally:
                self._reset()
        return self._spent

    def _is_enough(self) -> bool:
        return self._turns >= (_TURNS if self._holds_gil() else _TURNS_WITHOUT_GIL)

    def _holds_gil(self) -> bool:
        held = sum(count for position, count in self._seen.items() if position.has_gil)
        return held > _GIL_SHARE * self._seen.total()

    def _reset(self) -> None:
        self._turns = self._changes = self._latest = 0
        self._seen = Counter[Position]()
        self._iterators: dict[int, list[int]] = {}  # by frame
        self._states: dict[int, list[tuple[int, ...]]] = defaultdict(list)  # by iterator

    def _read(self, interpreter: Interpreter, state: int) -> None:
        for position in filter(None, (interpreter.position(state) for _ in range(_READS_AT_ONCE))):
            self._seen[position] += 1
            self._changes += self._latest not in (0, position.instruction)
            self._latest = position.instruction
            if position.frame not in self._iterators and len(self._iterators) < _MAX_FRAMES:
                self._iterators[position.frame] = interpreter.iterators(position.frame)[:_MAX_ITERATORS]
        for address in set().union(*self._iterators.values()):
            state_now, states = interpreter.words(address + 16, 4), self._states[address]  # past the object's header
            if states[-1:] != [state_now] and len(states) < _MAX_REMEMBERED:
                states.append(state_now)

    def _judge(self, interpreter: Interpreter) -> Spent:
        instructions, total = Counter[int](), self._seen.total()
        for position, count in self._seen.items():
            instructions[position.instruction] += count
        usual, usual_count = instructions.most_common(1)[0]
        if any(_advances(states) or _covers_many_items(states) for states in self._states.values()):
            return Spent.ITERATING
        if not self._holds_gil():
            return Spent.CALLS if len(instructions) > 1 else Spent.ONE_CALL
        frames = {position.frame for position in self._seen}
        if len(instructions) >= _SHORT_LOOP_INSTRUCTIONS or len(frames) >= _SHORT_LOOP_FRAMES:
            return Spent.PYTHON
        if self._changes >= _CHANGES_OF_A_LOOP and usual_count < _ONE_CALL_SHARE * total:
            self._looping = {*instructions}
            return Spent.SHORT_LOOP
        # A loop can spend nearly all of its time at one instruction. `while True: pass` has only one.
        return Spent.SHORT_LOOP if usual in self._looping or interpreter.is_jump(usual) else Spent.ONE_CALL


def _covers_many_items(states: list[tuple[int, ...]]) -> bool:
    indexes = ({value for value in field if value < _MAX_INDEX} for field in zip(*states, strict=True))
    return any(len(seen) >= _ITEMS_OF_WORK for seen in indexes)


def _advances(states: list[tuple[int, ...]]) -> bool:
    """Return whether one of an iterator's fields keeps moving the same way."""
    signs = np.sign(np.diff(np.array(states, np.uint64).view(np.int64), axis=0))
    up, down = (signs > 0).sum(axis=0), (signs < 0).sum(axis=0)
    return bool((np.maximum(up, down) >= np.maximum(_ONE_WAY_SHARE * (up + down), _ADVANCES)).any())
