"""A child process for parsers. A few bytes of pickle can ask for any amount of memory, time or stack."""

import contextlib
import gc
import multiprocessing
import resource
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Generic, TypeVar

from ._evidence import Unreadable

_Parsed = TypeVar("_Parsed")
# For one file: so much, and so much more for each of its bytes. Real dumps take a tenth of either.
_MEMORY, _MEMORY_A_BYTE, _MOST_MEMORY = 128 << 20, 100, 3 << 30
_CPU_S, _CPU_S_A_BYTE = 2.0, 3e-7
_TOO_COSTLY = "it is damaged, or takes more memory or time to parse than any dump of its size"


class Sandbox(Generic[_Parsed]):
    def __init__(self, parse: Callable[[bytes], _Parsed]) -> None:
        self._parse = parse
        self._child: tuple[BaseProcess, Connection] | None = None

    def parse(self, data: bytes) -> _Parsed:
        if self._child is None:
            context = multiprocessing.get_context("fork")
            ours, theirs = context.Pipe()
            process = context.Process(target=self._serve, args=(theirs, ours), daemon=True)
            process.start()
            theirs.close()
            self._child = process, ours
        try:
            self._child[1].send_bytes(data)
            answer: _Parsed | Unreadable = self._child[1].recv()
        except (EOFError, OSError):
            self.close()
            raise Unreadable(_TOO_COSTLY) from None
        if isinstance(answer, Unreadable):
            raise answer
        return answer

    def close(self) -> None:
        if self._child:
            (process, connection), self._child = self._child, None
            connection.close()
            process.kill()
            process.join()

    def _serve(self, connection: Connection, parents: Connection) -> None:
        parents.close()
        gc.freeze()
        gc.disable()  # it would walk each dump many times over while that is being built
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(EOFError, OSError, MemoryError):
            inherited = resource.getrlimit(resource.RLIMIT_AS)
            while True:
                data = connection.recv_bytes()
                signal.setitimer(signal.ITIMER_PROF, _CPU_S + _CPU_S_A_BYTE * len(data))
                _limit_memory(min(_MEMORY + _MEMORY_A_BYTE * len(data), _MOST_MEMORY), *inherited)
                answer = self._answer(data)
                resource.setrlimit(resource.RLIMIT_AS, inherited)
                connection.send(answer)
                gc.collect()

    def _answer(self, data: bytes) -> _Parsed | Unreadable:
        try:
            return self._parse(data)
        except Unreadable as reason:
            return Unreadable(str(reason))
        except (MemoryError, RecursionError):
            return Unreadable(_TOO_COSTLY)


def _limit_memory(more: int, soft: int, hard: int) -> None:
    with contextlib.suppress(OSError):  # only Linux tells what is in use
        limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + more
        resource.setrlimit(resource.RLIMIT_AS, (limit if soft == resource.RLIM_INFINITY else min(limit, soft), hard))
