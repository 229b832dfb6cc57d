"""Tells what a file is by its first bytes, and parses pickles and JSON."""

import io
import json
import pickle
import re
from typing import Any, NamedTuple, NoReturn

from ._dump import Dump, is_dump, summarize
from ._evidence import Unreadable

LARGEST_DOCUMENT = 256 << 20
_PICKLE = re.compile(rb"\x80[\x02-\x05]|\(dp\d|\}q\0")
_OF_A_DUMP = re.compile(rb"entries|pg_config|pg_status")
_TELLING_KEY = re.compile(r'"(?:pg_config|pg_status|comm_lib_version|profiling_name|communicators)"\s*:')
# Both kinds of document begin with one of these, however their keys have been sorted.
_OPENING = re.compile(
    r'\{\s*"(?:version|comm_lib_version|nccl_version|nccl_comm_state|entries|pg_config|pg_status|communicators)"'
)
_MOST_FALSE_STARTS = 16
_CONTROL = re.compile("[\x01-\x06\x0e-\x1a\x1c-\x1f]")
_OTHER_ARCHIVES = {b"\x28\xb5\x2f\xfd": "compressed with zstd", b"PK\3\4": "a zip archive or a checkpoint"}


class Documents(NamedTuple):
    dumps: list[Dump]
    reports: list[object]  # that may be RAS's
    around: bytes = b""  # the rest of the text
    damage: str = ""


def holds_documents(head: bytes) -> bool:
    """Or else it may be a log. Raises Unreadable if it can be neither."""
    if not head:
        raise Unreadable("it is empty")
    if _PICKLE.match(head):
        if _OF_A_DUMP.search(head):
            return True
        raise Unreadable("it is a pickle, but no whole Flight Recorder dump")
    for magic, kind in _OTHER_ARCHIVES.items():
        if head.startswith(magic):
            raise Unreadable(f"it is {kind}; unpack it if it has dumps or logs")
    # A file system that lost power leaves runs of NUL in a log.
    text = _text(head).replace("\0", "")
    sample = text[:4096]
    if not sample or len(_CONTROL.findall(sample)) > len(sample) // 50:
        raise Unreadable("it is binary, and no Flight Recorder dump")
    return bool(_TELLING_KEY.search(text))


def parse(data: bytes) -> Documents:
    if not _PICKLE.match(data):
        return _from_json(_text(data))
    try:
        document = _DataOnly(_Whole(data)).load()
    except (Unreadable, MemoryError):
        raise
    except Exception:  # the module documents no bounds on what it raises
        raise Unreadable("it is a dump that is cut off or damaged") from None
    if not is_dump(document):
        raise Unreadable("it is a pickle, but no Flight Recorder dump")
    return Documents([summarize(document)], [])


class _DataOnly(pickle.Unpickler):
    """Every way in which a pickle calls something begins by looking it up."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise Unreadable(f"it is a pickle that would run code ({module[:40]}.{name[:40]}), which no dump does")


class _Whole(io.BytesIO):
    def peek(self, size: int = 0) -> bytes:
        """Without this the unpickler calls `read` for each opcode, and takes three times as long."""
        return self.getvalue()[self.tell() : self.tell() + size]


def _text(data: bytes) -> str:
    return data.decode(json.detect_encoding(data), "replace")


def _from_json(text: str) -> Documents:
    decoder, dumps, reports, around, damage = json.JSONDecoder(strict=False), [], [], [], ""
    done, start, failures = 0, text.find("{"), 0
    while start >= 0 and failures < _MOST_FALSE_STARTS:
        document: Any = None
        try:
            document, end = decoder.raw_decode(text, start)
        except ValueError as error:
            failures += 1
            if _OPENING.match(text, start) and not damage:
                damage = f"its JSON is cut off or damaged ({str(error)[:100]})"
        if is_dump(document) or (isinstance(document, dict) and "communicators" in document):
            if is_dump(document):
                dumps.append(summarize(document))
            else:
                reports.append(document)
            around.append(text[done:start])
            done = end
        start = found.start() if (found := _OPENING.search(text, max(start + 1, done))) else -1
    return Documents(dumps, reports, "\n".join([*around, text[done:]]).strip().encode(errors="replace"), damage)
