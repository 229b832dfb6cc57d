"""Hands each file to its reader, and keeps account of which were of use."""

import io
from typing import BinaryIO, cast

from pydantic import BaseModel

from ._documents import LARGEST_DOCUMENT, holds_documents, parse
from ._dump import Dump
from ._evidence import Evidence, Unreadable
from ._files import File
from ._ras import read_ras
from ._sandbox import Sandbox
from ._source import Source
from .logs._reader import read_log


class Input(BaseModel):
    name: str
    used_as: list[str] = []  # dump, log or ras
    skipped_because: str | None = None


class Reading:
    def __init__(self) -> None:
        self.evidence, self.sandbox = Evidence(), Sandbox(parse)
        self.files: dict[str, Input] = {}
        self.dumps: list[Dump] = []
        self.lost: list[Input] = []  # skipped files that may have held a dump
        self._shared: dict[str, str] = {}  # each dump lists the whole world
        self._document = ""  # the name of the last file that began as a dump does

    def skip(self, name: str, reason: str) -> None:
        file = self._input(name)
        if not file.skipped_because and (name == self._document or "cut off" in reason):
            self.lost.append(file)
        file.skipped_because = file.skipped_because or reason  # the first is the cause of any others

    def set_aside(self, name: str, reason: str) -> None:
        self._input(name).used_as.remove("dump")
        self.lost.append(self._input(name))
        self.skip(name, reason)

    def read(self, file: File) -> None:
        used, damage = self._input(file.name).used_as, ""
        log: BinaryIO | None = file.stream
        if holds_documents(file.head):
            self._document = file.name
            data = _up_to(file.stream, LARGEST_DOCUMENT)
            if len(data) <= LARGEST_DOCUMENT:
                dumps, reports, around, damage = self.sandbox.parse(data)
                for dump in dumps:
                    self._keep(dump, file)
                used += ["dump"] * len(dumps)
                used += ["ras"] * any([read_ras(report, file.name, self.evidence) for report in reports])  # noqa: C419
                log = io.BytesIO(around) if around else None
            elif file.head.lstrip()[:1] in (b"\x80", b"{"):
                raise Unreadable(f"it is over the {LARGEST_DOCUMENT >> 20} MiB that a dump or a report may have")
            else:
                log = cast(BinaryIO, io.BufferedReader(Source(file.stream.read, ahead=data)))
        try:
            used += ["log"] * bool(log and read_log(log, file.name, self.evidence))
        except Unreadable:
            if not (used or damage):
                raise
        if damage or not used:
            raise Unreadable(damage or "it has no dump, no RAS report, and no line of PyTorch, NCCL or a GPU's driver")

    def _input(self, name: str) -> Input:
        return self.files.get(name) or self.files.setdefault(name, Input(name=name.encode(errors="replace").decode()))

    def _keep(self, dump: Dump, file: File) -> None:
        dump.name, dump.written_at, shared = file.name, file.written_at, self._shared
        dump.tables = {name: (about, shared.setdefault(ranks, ranks)) for name, (about, ranks) in dump.tables.items()}
        dump.stack = tuple(shared.setdefault(frame, frame) for frame in dump.stack)
        self.dumps.append(dump)


def _up_to(stream: BinaryIO, size: int) -> bytes:
    """A little more if there is more. One `read` would reserve the whole size first."""
    data = io.BytesIO()
    while data.tell() <= size and data.write(stream.read(1 << 20)):
        pass
    return data.getvalue()
