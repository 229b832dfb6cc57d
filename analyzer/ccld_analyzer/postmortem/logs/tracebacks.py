"""Parses uncaught exceptions. From PyTorch 2.3, each line of their tracebacks begins with the global rank."""

import re
from collections import deque
from dataclasses import dataclass, field
from functools import partial

from ..evidence import MAX_RANKS
from .facts import Joining, Raised, RankOrigin, SawTimeout, Stack, Victim
from .pattern import Parser
from .prefixes import EXCEPTHOOK, quoted
from .scan import Line
from .timeline import Timeline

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
_RECEIVES_OBJECTS = re.compile(r"(?:\w*gather_object|\w+_object_list|_tensor_to_object) ")
_GLOO_TIMEOUT = re.compile(r"Timed out waiting (\d{1,15})ms for (?:recv|send) operation", re.ASCII)
_STORE_TIMEOUT = re.compile(r"DistStoreError: (?:wait timeout|Socket Timeout|Timed out)")
_EXAMPLES = (
    '[rank11]:   File "/src/train.py", line 35, in load_batch\n[rank11]: torch.OutOfMemoryError: CUDA out of memory.',
    "[rank11]: During handling of the above exception, another exception occurred:\n[rank11]: KeyError: 'bad sample'",
    "[rank11]: RuntimeError: [../gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 4000ms for recv operation",
    "[rank11]: torch.distributed.DistStoreError: wait timeout after 600000ms, keys: /default_pg/0//cpu//0/1",
)


@dataclass(slots=True)
class _Traceback:
    frames: deque[str] = field(default_factory=lambda: deque(maxlen=MAX_FRAMES))
    chained: bool = False  # raised while another exception was being handled


def parser() -> Parser:
    """Return a parser for one file. It keeps each rank's unfinished traceback, because ranks' lines are interleaved."""
    return Parser((_KEYWORD,), partial(_read, {}), _EXAMPLES)


def is_secondary(message: str, rank: int, timeline: Timeline) -> bool:
    """Return whether an error on this rank follows from a cancellation, a timeout or another rank's failure."""
    names_another_rank = set(re.findall(r"\b[Rr]ank (\d+)", message)) - {str(rank)}
    too_late = timeline.cancelled or timeline.piece.get(SawTimeout, rank) is not None
    return bool(too_late or names_another_rank or _SECONDARY.search(message))


def _read(unfinished: dict[int, _Traceback], line: Line, timeline: Timeline) -> None:
    match = EXCEPTHOOK.search(line.text)
    if not match or (rank := int(match[1])) >= MAX_RANKS:
        return
    text, traceback = match[2], unfinished.get(rank)
    frame, chained = _FRAME.match(text), bool(_CHAIN.match(text))
    if frame or chained or text.startswith("Traceback (most recent call last)"):
        traceback = traceback or unfinished.setdefault(rank, _Traceback(chained=chained))
        if frame and len(unfinished) < _MAX_OPEN:
            traceback.frames.append(quoted(f"{frame[3]} ({frame[1]}:{frame[2]})"))
    # With no traceback, only a collective's error counts. The program may have caught and logged any other.
    elif (traceback or "gloo/transport" in text or text.startswith("torch.distributed.Dist")) and (
        exception := _EXCEPTION.match(text)
    ):
        _note_exception(timeline, RankOrigin(rank, line.origin), exception, unfinished.pop(rank, _Traceback()))


def _note_exception(timeline: Timeline, writer: RankOrigin, exception: re.Match[str], traceback: _Traceback) -> None:
    rank, name, text = writer.rank, exception["name"], exception.string
    if not traceback.chained and traceback.frames:
        timeline.mark(("raised", rank), quoted(text))
    timeline.fail()
    timeline.note(writer)
    # An exception raised while handling another, as by a barrier in a `finally`, follows from the first.
    if timeline.piece.get(Raised, rank) and (traceback.chained or not traceback.frames):
        return
    secondary = is_secondary(text, rank, timeline) or _received_garbage(name, traceback)
    timeline.note(Raised(rank, quoted(name), secondary, quoted(text)))
    timeline.note(Stack(rank, tuple(reversed(traceback.frames))))
    if (timeout := _GLOO_TIMEOUT.search(text)) or "gloo/transport" in text:
        timeline.note(Victim(rank, int(timeout[1]) / 1000 if timeout else None, on_gpu=False))
    elif _STORE_TIMEOUT.search(text):
        timeline.note(Joining(rank, ()))


def _received_garbage(name: str, traceback: _Traceback) -> bool:
    """Return whether the rank failed on a size or a pickle from a peer that was in a different collective."""
    frame = traceback.frames[-1] if traceback.frames else ""
    bad_size = name in ("OutOfMemoryError", "MemoryError", "RuntimeError") and bool(_RECEIVES_OBJECTS.match(frame))
    return "torch/distributed/distributed_c10d.py" in frame and (bad_size or name in ("UnpicklingError", "EOFError"))
