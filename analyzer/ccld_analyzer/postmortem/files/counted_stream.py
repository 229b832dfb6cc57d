"""A read-only stream that reports how many bytes were read, and lets the caller look at its first bytes."""

import io
from collections.abc import Callable
from typing import Any

_MAX_READ_BYTES = 1 << 20


class CountedStream(io.RawIOBase):
    def __init__(
        self, read: Callable[[int], bytes], count: Callable[[int], None] = lambda _: None, ahead: bytes = b""
    ) -> None:
        self._read, self._count, self._ahead = read, count, memoryview(ahead)

    def readable(self) -> bool:
        return True

    def peek(self, size: int) -> bytes:
        """Return the first bytes without consuming them. Call this only before the first read."""
        head = b""
        while len(head) < size and (more := self._read(size - len(head))):
            head += more
        self._count(len(head))
        self._ahead = memoryview(head)
        return head

    def readinto(self, buffer: Any) -> int:
        data: bytes | memoryview
        if self._ahead:
            data, self._ahead = self._ahead[: len(buffer)], self._ahead[len(buffer) :]
        else:
            data = self._read(min(len(buffer), _MAX_READ_BYTES))
            self._count(len(data))
        buffer[: len(data)] = data
        return len(data)
