"""Finds the few lines of a log that matter, without looking at each of the others."""

import codecs
import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import BinaryIO, TypeVar

from ._prefixes import Origin, origin

_READ_BYTES = 1 << 20
# A longer line is taken in pieces. The longest record is 1,000 bytes.
_LINE_BYTES = 4096
_PREFIX_BYTES = 1024
# How far a parser may look around a line, so how much of one block is kept for the next.
_CONTEXT_BYTES = 16384
_WIDE = (
    ("utf-32", (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)),
    ("utf-16", (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)),
)
# ESC[36m, which a paste may spell as ^[[36m, #033[36m or with no escape at all; and tqdm's ESC[A
_COLOUR = re.compile(r"(?:\x1b|\^\[|#033|\u241b|\ufffd)\[[\d;?]{0,20}[A-Za-z](?<!\[r)(?<!\[E)|\[\d[\d;]{0,20}m|\ufeff")
_JSON_FIELDS = ("log", "message", "textPayload")

_Tag = TypeVar("_Tag")
Keyword = bytes | re.Pattern[bytes]  # a pattern must begin with a literal, or it is 20 times slower


class Line:
    def __init__(self, block: bytes, start: int, end: int) -> None:
        self._block, self._start, self._end = block, start, end
        self.text = _cleaned(block[start:end])

    @cached_property
    def origin(self) -> Origin:
        return origin(self.text)

    def after(self, most: int) -> Iterator[str]:
        """The lines that follow, less blank ones."""
        lines = self._block[self._end : self._end + _CONTEXT_BYTES].split(b"\n", 4 * most)[: 4 * most]
        return map(_cleaned, [line for line in lines if line.strip()][:most])

    def before(self, most: int) -> Iterator[str]:
        """The nearest first."""
        lines = self._block[max(0, self._start - _CONTEXT_BYTES) : self._start].rsplit(b"\n", 4 * most)[:0:-1]
        return map(_cleaned, [line for line in lines if line.strip()][:most])


def lines_with(stream: BinaryIO, keywords: Sequence[tuple[Keyword, _Tag]]) -> Iterator[tuple[Line, list[_Tag]]]:
    """Each line that has a keyword, with the tags of those that it has."""
    block, done = b"\n", 0
    for more in _blocks(stream):
        block += more
        limit = len(block) - (_LINE_BYTES + _CONTEXT_BYTES if more else 0)
        if limit <= done:
            continue
        hits = sorted((at, index) for index, (word, _) in enumerate(keywords) for at in _places(word, block, done))
        at = 0
        while at < len(hits) and hits[at][0] < limit:
            start, done = _bounds(block, hits[at][0], done)
            found = set()
            while at < len(hits) and hits[at][0] < done:
                found.add(hits[at][1])
                at += 1
            yield Line(block, start, done), list(dict.fromkeys(keywords[index][1] for index in sorted(found)))
        # The line that spans the limit may yet have a keyword beyond it, and then needs its prefix.
        done = max(done, block.rfind(b"\n", limit - _PREFIX_BYTES, limit), limit - _PREFIX_BYTES)
        dropped = max(0, done - _CONTEXT_BYTES)
        block, done = block[dropped:], done - dropped


def _blocks(stream: BinaryIO) -> Iterator[bytes]:
    """UTF-8, with a line feed for each line end. An empty one is the last."""
    data = stream.read(_READ_BYTES)
    encoding = next((name for name, marks in _WIDE if data.startswith(marks)), None)
    decoder = codecs.getincrementaldecoder(encoding)("replace") if encoding else None
    while data:
        # Without its NULs, wide text that has no mark or was appended to other text is ASCII where it matters.
        if text := (decoder.decode(data).encode() if decoder else data).replace(b"\0", b""):
            yield text.replace(b"\r", b"\n")
        data = stream.read(_READ_BYTES)
    yield b""


def _places(keyword: Keyword, block: bytes, at: int) -> Iterator[int]:
    if not isinstance(keyword, bytes):
        yield from (match.start() for match in keyword.finditer(block, at))
        return
    while (at := block.find(keyword, at)) >= 0:
        yield at
        at += len(keyword)


def _bounds(block: bytes, hit: int, done: int) -> tuple[int, int]:
    earliest = max(done, hit - _PREFIX_BYTES)
    start, latest = max(earliest, block.rfind(b"\n", earliest, hit) + 1), hit + _LINE_BYTES
    end = block.find(b"\n", hit, latest)
    if end < 0 and latest < len(block):  # a paste that has lost its line ends is cut between records
        end = max(block.rfind(b"[rank", hit + 1, latest), block.rfind(b"[E ", hit + 1, latest))
    return start, end if end >= 0 else min(latest, len(block))


def _cleaned(raw: bytes) -> str:
    text = raw.decode(errors="replace")
    # {"log":"[rank3]:[E309 ...\n","stream":"stderr","time":"2026-03-09T10:15:02.123Z"}
    if text.startswith('{"'):
        with contextlib.suppress(ValueError, RecursionError):
            fields = json.loads(text)
            text = next((fields[key] for key in _JSON_FIELDS if isinstance(fields.get(key), str)), text)
    return _COLOUR.sub("", text).replace("\xa0", " ").rstrip()
