"""Parses dumps in a child process with limits. A few bytes of pickle can demand unlimited memory, time or stack."""

import contextlib
import gc
import multiprocessing
import resource
import signal
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

from ..evidence import Unreadable
from .documents import Documents, parse

# The limits for one file are a base amount, plus an amount for each of its bytes. Real dumps need a tenth of them.
_MEMORY, _MEMORY_PER_BYTE, _MAX_MEMORY = 128 << 20, 100, 3 << 30
_CPU_S, _CPU_S_PER_BYTE = 2.0, 3e-7
_TOO_COSTLY = "it is damaged, or takes more memory or time to parse than any dump of its size"


class Sandbox:
    def __init__(self) -> None:
        self._child: tuple[BaseProcess, Connection] | None = None

    def parse(self, data: bytes) -> Documents:
        if self._child is None:
            context = multiprocessing.get_context("fork")
            ours, theirs = context.Pipe()
            process = context.Process(target=self._serve, args=(theirs, ours), daemon=True)
            process.start()
            theirs.close()
            self._child = process, ours
        try:
            self._child[1].send_bytes(data)
            answer: Documents | Unreadable = self._child[1].recv()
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
        gc.disable()  # the collector would walk each dump many times while the dump is being built
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(EOFError, OSError, MemoryError):
            inherited = resource.getrlimit(resource.RLIMIT_AS)
            while True:
                data = connection.recv_bytes()
                signal.setitimer(signal.ITIMER_PROF, _CPU_S + _CPU_S_PER_BYTE * len(data))
                _limit_memory(min(_MEMORY + _MEMORY_PER_BYTE * len(data), _MAX_MEMORY), *inherited)
                answer = self._answer(data)
                resource.setrlimit(resource.RLIMIT_AS, inherited)
                connection.send(answer)
                gc.collect()

    def _answer(self, data: bytes) -> Documents | Unreadable:
        try:
            return parse(data)
        except Unreadable as reason:
            return Unreadable(str(reason))
        except (MemoryError, RecursionError):
            return Unreadable(_TOO_COSTLY)


def _limit_memory(more: int, soft: int, hard: int) -> None:
    with contextlib.suppress(OSError):  # only Linux has /proc/self/statm
        limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + more
        resource.setrlimit(resource.RLIMIT_AS, (limit if soft == resource.RLIM_INFINITY else min(limit, soft), hard))
