"""NCCL's lines. A warning that is not listed here is harmless, or follows from one that is listed."""

import re
from functools import partial

from ...evidence import MAX_RANKS, LinkError, LinkTrouble
from ..clock import time_in
from ..facts import Address, Link, NcclMember, Symptom
from ..pattern import NCCL_KEYWORD, LogPattern
from ..prefixes import Origin, excepthook_rank, quoted, short_host
from ..scan import Line
from ..timeline import Timeline

_RETRY_EXCEEDED = "12"
_FLUSHED = "5"  # the status of every request that was queued behind a failed one
# PyTorch repeats NCCL's last warning without the "NCCL WARN", even if NCCL_DEBUG is not set.
_NET = re.compile(rb"NET/(?:IB\w* ?:(?! Using)|Socket : (?:peer|message))")
_LIFETIME = re.compile(rb" - (?:Init |Destroy COMPLETE)")
_PREFIX = re.compile(r"(?<![\w.-])(?P<host>\w[\w.-]{0,252}):(?P<pid>\d{1,9}):\d+ \[-?\d+\] ", re.ASCII)
_PEER = r"(?P<peer>[\w.:%-]{1,253})<\d+>"


def _writer(line: Line) -> Origin | None:
    """Return the host and pid in NCCL's own prefix, "node-a:4321:4400 [2] ", if the line has one."""
    return Origin(host=short_host(own["host"]), pid=int(own["pid"])) if (own := _PREFIX.search(line.text)) else None


def _flag(name: str, match: re.Match[str], line: Line, timeline: Timeline) -> None:
    timeline.piece.mark(name, True)


def _member(match: re.Match[str], line: Line, timeline: Timeline) -> None:
    """Record a process's rank and GPU, but only in the largest communicator, because that may be the whole job."""
    local, size, bus, writer = int(match["rank"]), int(match["size"]), int(match["bus"], 16), _writer(line)
    if not (writer and writer.host and writer.pid and local < size <= MAX_RANKS):
        return
    timeline.launch()
    largest = timeline.largest_communicator if timeline.piece.by_key(NcclMember) else size
    if 1 < min(size, largest) < max(size, largest):
        timeline.piece.mark("subgroups", True)
    timeline.largest_communicator = max(largest, size)
    if size >= largest:  # a rank of a large job is in a dozen smaller ones
        pci = f"{bus >> 20:04x}:{bus >> 12 & 0xFF:02x}:{bus >> 4 & 0xFF:02x}.{bus & 0xF:x}"
        timeline.mark(key := (writer.host, pci, size, local), writer.pid)
        timeline.note(NcclMember(size, local, writer.host, writer.pid, int(match["nvml"] or match["cuda"]), pci), key)


def _address(match: re.Match[str], line: Line, timeline: Timeline) -> None:
    if (writer := _writer(line)) and writer.host:
        timeline.launch()
        timeline.note(Address(match[1], writer.host), (match[1], writer.host))


def link_error(trouble: LinkTrouble, match: re.Match[str], line: Line, timeline: Timeline) -> None:
    """Record an error on a connection. The regex may have the groups `peer`, `device` and `recovered`."""
    parts, writer, at = match.groupdict(""), _writer(line) or line.origin, time_in(line.text)
    rank, peer, device = excepthook_rank(line.text), parts.get("peer", ""), parts.get("device", "")
    error = LinkError(trouble, writer.host, rank, peer, device=device)
    if trouble in (LinkTrouble.RETRIES_EXCEEDED, LinkTrouble.SIZE_MISMATCH):
        timeline.fail(at, death=True)
    key = error, writer.pid
    if not parts.get("recovered"):
        timeline.note(Link(error._replace(line=quoted(match[0])), writer.pid, at), key)
    elif down := timeline.piece.by_key(Link).get(key):
        timeline.note(down._replace(recovered=True), key)


def _completion(match: re.Match[str], line: Line, timeline: Timeline) -> None:
    if match["status"] != _FLUSHED:
        trouble = LinkTrouble.RETRIES_EXCEEDED if match["status"] == _RETRY_EXCEEDED else LinkTrouble.OTHER
        link_error(trouble, match, line, timeline)


def rank_says(match: re.Match[str], line: Line, timeline: Timeline) -> None:
    """Record a symptom that quotes the line, unless the line ends a traceback, which gives the rank too."""
    if excepthook_rank(line.text) is None:
        where = f" on {host}" if (host := (_writer(line) or line.origin).host) else ""
        timeline.fail()
        timeline.note(Symptom(match[0][:12], f"A rank{where} says: {quoted(match[0])}"))


PATTERNS = (
    LogPattern(
        _LIFETIME,
        r"ncclCommSplit",
        partial(_flag, "subgroups"),
        ("ncclCommSplit comm 0x12 rank 1 nranks 2 cudaDev 2 busId 3b000 parent 0x34 color 1 key 3 - Init COMPLETE",),
    ),
    LogPattern(
        _LIFETIME,
        r"comm 0x[\da-f]+ rank (?P<rank>\d{1,6}) nranks (?P<size>\d{1,6}) cudaDev (?P<cuda>\d{1,3})(?: nvmlDev "
        r"(?P<nvml>\d{1,3}))? busId (?P<bus>[\da-f]{1,13})(?: commId 0x[\da-f]+)? - Init (?:START|COMPLETE)",
        _member,
        ("node-a:4321:4400 [2] NCCL INFO comm 0x12 rank 3 nranks 8 cudaDev 2 nvmlDev 2 busId 3b000 - Init COMPLETE",),
    ),
    LogPattern(_LIFETIME, " - Destroy COMPLETE", partial(_flag, "closed"), ("busId 3b000 - Destroy COMPLETE",)),
    LogPattern(
        NCCL_KEYWORD,
        r"Bootstrap ?: Using (?:\[0\])?[\w.-]+:([\da-f.:]{1,45})[<%]",
        _address,
        ("node-a:4321:4400 [2] NCCL INFO Bootstrap: Using eth0:10.0.0.5<0>",),
    ),
    LogPattern(
        _NET,
        rf"Got completion (?:from peer {_PEER} )?with (?:error |status=(?:\w+\()?)(?P<status>\d+)[,) ]"
        r"(?:.* hca (?P<device>\w+))?.*",
        _completion,
        (
            "NET/IB : Got completion with error 12, opcode 0, len 0, vendor err 129",
            "NET/IB : Got completion from peer 10.0.0.6<40000> with status=12 opcode=0 len=0 vendor err 129 (Recv)",
            "NET/IB: Got completion from peer 10.0.0.6<40000> with status=IBV_WC_RETRY_EXC_ERR(12) len=0 hca mlx5_2",
        ),
    ),
    LogPattern(
        _NET,
        r"(?:(?<!\w)(?P<device>\w+):\d+ )?Got (?:non-fatal )?async (?:error )?event ?: port "
        r"(?:error|(?P<recovered>active))",
        partial(link_error, LinkTrouble.PORT_DOWN),
        (
            "NET/IB : Got async event : port error\nNET/IB : Got non-fatal async event: port active(9)",
            "NET/IB : mlx5_2:1 Got non-fatal async event: port error(10)",
        ),
    ),
    LogPattern(
        b"closed by remote peer",
        rf"Connection closed by remote peer(?: {_PEER})?",
        partial(link_error, LinkTrouble.CLOSED_BY_PEER),
        ("socketProgress: Connection closed by remote peer node-b<40000>",),
    ),
    LogPattern(
        _NET,
        rf"(?:peer {_PEER} )?(?:message truncated :|collective mismatch error)[^.]*",
        partial(link_error, LinkTrouble.SIZE_MISMATCH),
        (
            "NET/Socket : peer 10.0.0.6<40000> message truncated : receiving 2048 bytes instead of 1024.",
            "NET/IB : req 0/1 tag 0 peer 10.0.0.6<40000> collective mismatch error, local size 2048 remote size 1024",
        ),
    ),
    LogPattern(
        _NET,
        r"(?<!\w)(?P<device>\w+):\d+ async fatal event.*",
        partial(link_error, LinkTrouble.OTHER),
        ("NET/IB : mlx5_2:1 async fatal event on QP (0x1234): local access violation work queue error",),
    ),
    LogPattern(
        NCCL_KEYWORD,
        r"Cuda failure (?:\d+ )?'(?:uncorrectable|an illegal|unspecified launch)[^']*'",
        rank_says,
        ("node-a:4321:4400 [2] enqueue.cc:1556 NCCL WARN Cuda failure 'uncorrectable ECC error encountered'",),
    ),
    LogPattern(
        re.compile(rb"nccl(?:Remote|System|Internal|UnhandledCuda)Error: "),
        r"nccl(?:Remote|System|Internal|UnhandledCuda)Error: .*",
        rank_says,
        ("ncclRemoteError: A call failed possibly due to a network error or a remote process exiting prematurely.",),
    ),
    LogPattern(b"Communicators... (", r"Communicators\.\.\. ", partial(_flag, "RAS"), ("Communicators... (0.00s)",)),
)
