"""PyTorch's errors of one line, and the shell's line on a crash. Tracebacks and the watchdog have their own parsers."""

import re

from ...evidence import MAX_RANKS
from ..facts import Fact, Joining, Laggard, Symptom
from ..pattern import ERROR_KEYWORD, NCCL_KEYWORD, LogPattern, crash, launcher_says
from ..prefixes import Origin, excepthook_rank, quoted


def _laggards(match: re.Match[str], origin: Origin) -> list[Fact]:
    local_ranks = map(int, re.findall(r"\b\d{1,6}\b", match[1]))
    return [Laggard(local, int(match[2])) for local in local_ranks if local < MAX_RANKS]


def _not_connected(match: re.Match[str], origin: Origin) -> list[Fact]:
    symptom, rank = (
        Symptom("connecting", f"A rank could not connect: {quoted(match[0])}"),
        excepthook_rank(match.string),
    )
    # "from [0]" means the group's first member. Only a timeout in the default group shows that rank 0 was missing.
    awaited = (0,) if re.search(r"wait timeout.*keys: /default_pg/0//cuda//\d+\b(?!:)", match.string) else ()
    return [symptom] if rank is None else [symptom, Joining(rank, awaited)]


def _crash(match: re.Match[str], origin: Origin) -> list[Fact]:
    # A traceback, or srun's pattern, gives more about the same line.
    if excepthook_rank(match.string) is not None or "srun: error: " in match.string:
        return []
    where = f" on {origin.host}" if origin.host else ""
    return [crash(match[0], f"A process{where} whose rank is not given says: {quoted(match[0])}")]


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
