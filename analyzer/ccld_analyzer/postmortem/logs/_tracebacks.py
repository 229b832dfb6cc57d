"""Uncaught exceptions, which torch.distributed prints with the global rank on every line from PyTorch 2.3."""

import re
from collections import deque
from dataclasses import dataclass, field

from .._evidence import MAX_RANKS
from ._attempts import Timeline
from ._facts import Joining, Raised, Sighting, Stack, Victim, Witness
from ._lines import Keyword, Line
from ._prefixes import quoted

FRAMES_KEPT = 12
_MOST_OPEN = 1 << 14

# [rank11]: KeyError: 'bad sample'
# torchrun's own "[rank3]:", which is local, comes earlier and has no space.
_HOOKED = re.compile(r"\[rank(\d{1,6})\]: (?!.*\[rank\d+\]: )(.*)", re.ASCII)
#   File "/src/train.py", line 35, in load_batch
_FRAME = re.compile(r'\s*File ""?([^"]+)""?, line (\d+), in (\S+)', re.ASCII)
# torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. ...
_EXCEPTION = re.compile(r"(?:[A-Za-z_][\w<>]*\.)*(?P<name>_?[A-Z][A-Z\d_]*[a-z]\w*)(?::\s.*|:)?$", re.ASCII)
# During handling of the above exception, another exception occurred:
_CHAIN = re.compile(r"During handling of the above|The above exception was")
# What a rank raises because of a peer, of the launcher or of a person. A GPU that fails takes its neighbours' NVLinks.
_CONSEQUENCES = re.compile(
    r"Dist(?:Backend|Network|Store)?Error|SignalException|KeyboardInterrupt|BrokenPipe|ConnectionReset|NCCL"
    r"|gloo|Gloo|Connection (?:closed|reset)|Broken pipe|Socket Timeout|wait timeout|monitoredBarrier"
    r"|signal: (?:Terminated|Aborted|Interrupt|Hangup)|(?i:nvlink|peer GPU)|ActorDied|CheckpointException"
    r"|[Mm]ismatch between collectives|DDP expects same model|across all ranks|[Tt]imed out (?:waiting|init)"
    r"|allocate more than 1EB"
)
# These take a size and a pickle from their peers, and get neither from one that is in another collective.
_TAKES_OBJECTS = re.compile(r"(?:\w*gather_object|\w+_object_list|_tensor_to_object) ")
# [.../gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 4000ms for recv operation to complete
_GLOO_TIMEOUT = re.compile(r"Timed out waiting (\d{1,15})ms for (?:recv|send) operation", re.ASCII)
_GLOO_ERROR = re.compile(r"gloo/transport")
# torch.distributed.DistStoreError: wait timeout after 600000ms, keys: /default_pg/0//cpu//0/1
_STORE_TIMEOUT = re.compile(r"DistStoreError: (?:wait timeout|Socket Timeout|Timed out)")


def excepthook_rank(text: str) -> int | None:
    match = _HOOKED.search(text)
    return int(match[1]) if match and int(match[1]) < MAX_RANKS and not match[2].startswith(" ") else None


def is_consequence(words: str, rank: int) -> bool:
    """A message that names another rank passes that one's failure on."""
    return bool(_CONSEQUENCES.search(words) or set(re.findall(r"\b[Rr]ank (\d+)", words)) - {str(rank)})


@dataclass(slots=True)
class _Traceback:
    frames: deque[str] = field(default_factory=lambda: deque(maxlen=FRAMES_KEPT))
    chained: bool = False


class Tracebacks:
    keywords: tuple[Keyword, ...] = (
        # Programs put this prefix on their own lines too, by the million.
        re.compile(
            rb"\[rank\d+\]: (?:Traceback|[^\w\n]{0,8}File |During|The above|\x1b"
            rb"|(?:[\w<>]++\.)*+_?[A-Z]++\d*+[a-z]\w*+(?![\w.]| \S))"
        ),
    )

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._open: dict[int, _Traceback] = {}

    def read(self, line: Line) -> None:
        match = _HOOKED.search(line.text)
        if not match or (rank := int(match[1])) >= MAX_RANKS:
            return
        text, traceback = match[2], self._open.get(rank)
        frame, chained = _FRAME.match(text), bool(_CHAIN.match(text))
        if frame or chained or text.startswith("Traceback (most recent call last)"):
            if traceback is None and len(self._open) < MAX_RANKS:
                traceback = self._open[rank] = _Traceback(chained=chained)
            if traceback and frame and len(self._open) < _MOST_OPEN:
                traceback.frames.append(quoted(f"{frame[3]} ({frame[1]}:{frame[2]})"))
        elif (exception := _EXCEPTION.match(text)) and (traceback or _is_from_a_collective(text)):
            self._raised(line, rank, exception["name"], text, self._open.pop(rank, _Traceback()))

    def _raised(self, line: Line, rank: int, name: str, text: str, traceback: _Traceback) -> None:
        timeline, words = self._timeline, quoted(text)
        if not traceback.chained and traceback.frames:
            timeline.mark(("raised", rank), words)
        timeline.fail()
        timeline.note(rank, Sighting(rank, line.origin))
        # What is raised while handling an exception, as by a barrier in a `finally`, follows from that one.
        if timeline.piece.get(Raised, rank) and (traceback.chained or not traceback.frames):
            return
        too_late = timeline.cancelled or timeline.piece.get(Witness, rank) is not None
        second_hand = too_late or is_consequence(text, rank) or _was_sent_garbage(name, traceback)
        timeline.note(rank, Raised(rank, quoted(name), second_hand, words))
        timeline.note(rank, Stack(rank, tuple(reversed(traceback.frames))))
        if timeout := _GLOO_TIMEOUT.search(text):
            timeline.note(rank, Victim(rank, int(timeout[1]) / 1000, on_gpu=False))
        elif _GLOO_ERROR.search(text):
            timeline.note(rank, Victim(rank, on_gpu=False))
        elif _STORE_TIMEOUT.search(text):
            timeline.note(rank, Joining(rank, ()))


def _was_sent_garbage(name: str, traceback: _Traceback) -> bool:
    frame = traceback.frames[-1] if traceback.frames else ""
    if "torch/distributed/distributed_c10d.py" not in frame:
        return False
    bad_size = name in ("OutOfMemoryError", "MemoryError", "RuntimeError") and bool(_TAKES_OBJECTS.match(frame))
    return bad_size or name in ("UnpicklingError", "EOFError")


def _is_from_a_collective(text: str) -> bool:
    """Any other exception with no traceback may be one that the program caught and logged."""
    return bool(_GLOO_ERROR.search(text)) or text.startswith("torch.distributed.Dist")
