"""PyTorch's errors of one line, and the shell's line on a crash. Tracebacks and the watchdog have their own files."""

import re

from ...evidence import MAX_RANKS
from ..facts import Joining, Laggard, Symptom
from ..pattern import ERROR_KEYWORD, NCCL_KEYWORD, LogPattern, launcher_says, note_crash
from ..prefixes import excepthook_rank, quoted
from ..scan import Line
from ..timeline import Timeline


def _laggards(match: re.Match[str], line: Line, timeline: Timeline) -> None:
    timeline.fail()
    for local in map(int, re.findall(r"\b\d{1,6}\b", match[1])):
        if local < MAX_RANKS:
            timeline.note(Laggard(local, int(match[2])), (local, match[2]))


def _not_connected(match: re.Match[str], line: Line, timeline: Timeline) -> None:
    timeline.fail()
    timeline.note(Symptom("connecting", f"A rank could not connect: {quoted(match[0])}"))
    if (rank := excepthook_rank(line.text)) is not None:
        # "from [0]" means the group's first member, which is rank 0 only in the default group. And only a timeout
        # shows that this member was missing: a store that has closed says nothing about it.
        lacked_0 = re.search(r"wait timeout.*keys: /default_pg/0//cuda//\d+\b(?!:)", line.text)
        timeline.note(Joining(rank, (0,) if lacked_0 else ()))


def _crash(match: re.Match[str], line: Line, timeline: Timeline) -> None:
    # A traceback, or srun's pattern, gives more about the same line.
    if excepthook_rank(line.text) is None and "srun: error: " not in line.text:
        where = f" on {line.origin.host}" if line.origin.host else ""
        note_crash(timeline, match[0], f"A process{where} whose rank is not given says: {quoted(match[0])}")


PATTERNS = (
    LogPattern(
        b"finished collective #",
        r"\[([\d, ]+)\] finished collective #\d+, but didn.t join collective #(\d{1,18}) ",
        _laggards,
        ("- [1, 7] finished collective #182, but didn't join collective #183 (count from 1)",),
    ),
    LogPattern(
        NCCL_KEYWORD,
        r"\[\d+\] is setting up NCCL communicator.*",
        _not_connected,
        ("[3] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d key-value store by key",),
    ),
    LogPattern(
        b" clients joined",
        r"Timed out after \d+ seconds waiting for clients\. \d+/\d+ clients joined",
        launcher_says,
        ("torch.distributed.DistStoreError: Timed out after 601 seconds waiting for clients. 3/4 clients joined.",),
    ),
    LogPattern(
        ERROR_KEYWORD,
        r"(?:(?:Runtime|Accelerator|OutOfMemory)Error:|what\(\):) +(?:CUDA error|CUDA out of memory|NCCL error).*",
        _crash,
        ("RuntimeError: CUDA error: uncorrectable ECC error encountered", "  what():  CUDA error: misaligned address"),
    ),
    LogPattern(
        b"(core dumped)",
        r"(?:Segmentation fault|Aborted|Bus error|Illegal instruction|Floating point exception) +\(core dumped\)",
        _crash,
        ("train.sh: line 3:  4321 Segmentation fault      (core dumped) python train.py",),
    ),
)
