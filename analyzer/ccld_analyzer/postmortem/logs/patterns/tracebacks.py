"""Parses uncaught exceptions. From PyTorch 2.3, each line of their tracebacks begins with the global rank."""

import re
from collections import deque

from ...evidence import MAX_RANKS, Death
from ..facts import Joining, SawTimeout, Stack, Victim
from ..pattern import LogPattern
from ..prefixes import EXCEPTHOOK, quoted
from ..scan import Line
from ..timeline import Timeline, Traceback

MAX_FRAMES = 12
_MAX_OPEN = 1 << 14  # with more unfinished tracebacks than this, frames are not kept
# Programs print the bare prefix on their own lines too, by the million, so the keyword has to be narrow.
_KEYWORD = re.compile(
    rb"\[rank\d+\]: (?:Traceback|[^\w\n]{0,8}File |During|The above|\x1b"
    rb"|(?:[\w<>]++\.)*+_?[A-Z]++\d*+[a-z]\w*+(?![\w.]| \S))"
)
_FRAME = re.compile(r'\s*File ""?([^"]+)""?, line (\d+), in (\S+)', re.ASCII)
_EXCEPTION = re.compile(r"(?:[A-Za-z_][\w<>]*\.)*(?P<name>_?[A-Z][A-Z\d_]*[a-z]\w*)(?::\s.*|:)?$", re.ASCII)
_CHAIN = re.compile(r"During handling of the above|The above exception was")
# Errors that a peer, the launcher or a person causes. A GPU that fails also breaks its neighbours' NVLinks.
_SECONDARY = re.compile(
    r"Dist(?:Backend|Network|Store)?Error|SignalException|KeyboardInterrupt|BrokenPipe|ConnectionReset|NCCL"
    r"|gloo|Gloo|Connection (?:closed|reset)|Broken pipe|Socket Timeout|wait timeout|monitoredBarrier"
    r"|signal: (?:Terminated|Aborted|Interrupt|Hangup)|(?i:nvlink|peer GPU)|ActorDied|CheckpointException"
    r"|[Mm]ismatch between collectives|DDP expects same model|across all ranks|[Tt]imed out (?:waiting|init)"
    r"|allocate more than 1EB"
)
_COLLECTIVE_ERROR = re.compile(r"gloo/transport|^torch\.distributed\.Dist")
_RECEIVES_OBJECTS = re.compile(r"(?:\w*gather_object|\w+_object_list|_tensor_to_object) ")
_GLOO_TIMEOUT = re.compile(r"Timed out waiting (\d{1,15})ms for (?:recv|send) operation", re.ASCII)
_STORE_TIMEOUT = re.compile(r"DistStoreError: (?:wait timeout|Socket Timeout|Timed out)")
_EXAMPLES = (
    '[rank11]:   File "/src/train.py", line 35, in load_batch\n[rank11]: torch.OutOfMemoryError: CUDA out of memory.',
    "[rank11]: During handling of the above exception, another exception occurred:\n[rank11]: KeyError: 'bad sample'",
    "[rank11]: RuntimeError: [../gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 4000ms for recv operation",
    "[rank11]: torch.distributed.DistStoreError: wait timeout after 600000ms, keys: /default_pg/0//cpu//0/1",
)


def note_death(timeline: Timeline, rank: int, exception: str, message: str, *, by_peer: bool = False) -> None:
    """Record that a rank died of an exception, and whether a cancellation, a timeout or another rank caused that."""
    names_another_rank = set(re.findall(r"\b[Rr]ank (\d+)", message)) - {str(rank)}
    too_late = timeline.cancelled or rank in timeline.piece.by_key(SawTimeout)
    secondary = bool(by_peer or too_late or names_another_rank or _SECONDARY.search(message))
    timeline.note(Death(exception=exception, order=int(secondary), secondary=secondary, line=quoted(message)), rank)


def _read(match: re.Match[str], line: Line, timeline: Timeline) -> None:
    rank, text, unfinished = int(match[1]), match[2], timeline.tracebacks
    if rank >= MAX_RANKS:
        return
    frame, chained = _FRAME.match(text), bool(_CHAIN.match(text))
    if frame or chained or text.startswith("Traceback (most recent call last)"):
        traceback = unfinished.get(rank) or unfinished.setdefault(rank, Traceback(deque(maxlen=MAX_FRAMES), chained))
        if frame and len(unfinished) < _MAX_OPEN:
            traceback.frames.append(quoted(f"{frame[3]} ({frame[1]}:{frame[2]})"))
    # With no traceback, only a collective's error counts. The program may have caught and logged any other.
    elif (exception := _EXCEPTION.match(text)) and (rank in unfinished or _COLLECTIVE_ERROR.search(text)):
        _note_exception(rank, exception["name"], text, line, timeline)


def _note_exception(rank: int, name: str, text: str, line: Line, timeline: Timeline) -> None:
    frames, chained = timeline.tracebacks.pop(rank, Traceback(deque()))
    if frames and not chained:
        timeline.mark(("raised", rank), quoted(text))
    timeline.fail()
    timeline.note(line.origin, rank)
    # An exception raised while handling another, as by a barrier in a `finally`, follows from the first.
    if rank in timeline.piece.by_key(Death) and (chained or not frames):
        return
    note_death(timeline, rank, quoted(name), text, by_peer=bool(frames) and _received_garbage(name, frames[-1]))
    timeline.note(Stack(rank, tuple(reversed(frames))))
    if (timeout := _GLOO_TIMEOUT.search(text)) or "gloo/transport" in text:
        timeline.note(Victim(rank, int(timeout[1]) / 1000 if timeout else None, on_gpu=False))
    elif _STORE_TIMEOUT.search(text):
        timeline.note(Joining(rank, ()))


def _received_garbage(name: str, frame: str) -> bool:
    """Return whether the rank failed on a size or a pickle from a peer that was in a different collective."""
    bad_size = name in ("OutOfMemoryError", "MemoryError", "RuntimeError") and bool(_RECEIVES_OBJECTS.match(frame))
    return "torch/distributed/distributed_c10d.py" in frame and (bad_size or name in ("UnpicklingError", "EOFError"))


PATTERNS = (LogPattern(_KEYWORD, EXCEPTHOOK.pattern, _read, _EXAMPLES),)
