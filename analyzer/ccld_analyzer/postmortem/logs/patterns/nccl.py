"""NCCL's lines. A warning that is not listed here is harmless, or follows from one that is listed."""

import re
from functools import partial

from ...evidence import MAX_RANKS, LinkError, LinkTrouble
from ..clock import time_in
from ..facts import Address, Fact, Flag, Link, NcclMember, Symptom
from ..pattern import NCCL_KEYWORD, LogPattern
from ..prefixes import Origin, excepthook_rank, quoted, short_host

_RETRY_EXCEEDED = "12"
_FLUSHED = "5"  # the status of every request that was queued behind a failed one
# PyTorch repeats NCCL's last warning without the "NCCL WARN", even if NCCL_DEBUG is not set.
_NET = re.compile(rb"NET/(?:IB\w* ?:(?! Using)|Socket : (?:peer|message))")
_LIFETIME = re.compile(rb" - (?:Init |Destroy COMPLETE)")
_PREFIX = re.compile(r"(?<![\w.-])(?P<host>\w[\w.-]{0,252}):(?P<pid>\d{1,9}):\d+ \[-?\d+\] ", re.ASCII)
_PEER = r"(?P<peer>[\w.:%-]{1,253})<\d+>"


def _writer(match: re.Match[str], origin: Origin) -> Origin:
    """Return the host and pid in NCCL's own prefix, "node-a:4321:4400 [2] ", or `origin` if the line has none."""
    own = _PREFIX.search(match.string)
    return Origin(host=short_host(own["host"]), pid=int(own["pid"])) if own else origin


def _member(match: re.Match[str], origin: Origin) -> Fact | list[Fact]:
    local, size, bus, writer = int(match["rank"]), int(match["size"]), int(match["bus"], 16), _writer(match, Origin())
    if not (writer.host and writer.pid and local < size <= MAX_RANKS):
        return []
    pci = f"{bus >> 20:04x}:{bus >> 12 & 0xFF:02x}:{bus >> 4 & 0xFF:02x}.{bus & 0xF:x}"
    return NcclMember(size, local, writer.host, writer.pid, int(match["nvml"] or match["cuda"]), pci)


def link_error(trouble: LinkTrouble, match: re.Match[str], origin: Origin) -> Link:
    """Return a fact about a connection. The regex may have the groups `peer`, `device` and `recovered`."""
    parts, writer, rank = match.groupdict(), _writer(match, origin), excepthook_rank(match.string)
    peer, device = parts.get("peer") or "", parts.get("device") or ""
    error = LinkError(trouble, writer.host, rank, peer, device=device, line=quoted(match[0]))
    return Link(error, writer.pid, time_in(match.string), bool(parts.get("recovered")))


def _completion(match: re.Match[str], origin: Origin) -> Fact | list[Fact]:
    trouble = LinkTrouble.RETRIES_EXCEEDED if match["status"] == _RETRY_EXCEEDED else LinkTrouble.OTHER
    return [] if match["status"] == _FLUSHED else link_error(trouble, match, origin)


def rank_says(match: re.Match[str], origin: Origin) -> Fact | list[Fact]:
    """Return a symptom that quotes the line, unless the line ends a traceback, which gives the rank too."""
    where = f" on {host}" if (host := _writer(match, origin).host) else ""
    symptom = Symptom(match[0][:12], f"A rank{where} says: {quoted(match[0])}")
    return symptom if excepthook_rank(match.string) is None else []


PATTERNS = (
    LogPattern(
        _LIFETIME,
        r"ncclCommSplit",
        lambda *_: Flag("subgroups"),
        ("ncclCommSplit comm 0x12 rank 1 nranks 2 cudaDev 2 busId 3b000 parent 0x34 color 1 key 3 - Init COMPLETE",),
    ),
    LogPattern(
        _LIFETIME,
        r"comm 0x[\da-f]+ rank (?P<rank>\d{1,6}) nranks (?P<size>\d{1,6}) cudaDev (?P<cuda>\d{1,3})(?: nvmlDev "
        r"(?P<nvml>\d{1,3}))? busId (?P<bus>[\da-f]{1,13})(?: commId 0x[\da-f]+)? - Init (?:START|COMPLETE)",
        _member,
        ("node-a:4321:4400 [2] NCCL INFO comm 0x12 rank 3 nranks 8 cudaDev 2 nvmlDev 2 busId 3b000 - Init COMPLETE",),
    ),
    LogPattern(_LIFETIME, " - Destroy COMPLETE", lambda *_: Flag("closed"), ("busId 3b000 - Destroy COMPLETE",)),
    LogPattern(
        NCCL_KEYWORD,
        r"Bootstrap ?: Using (?:\[0\])?[\w.-]+:([\da-f.:]{1,45})[<%]",
        lambda match, _: Address(match[1], host) if (host := _writer(match, Origin()).host) else [],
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
        ("NET/IB : Got async event : port error", "NET/IB : mlx5_2:1 Got non-fatal async event: port active(9)"),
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
    LogPattern(b"Communicators... (", r"Communicators\.\.\. ", lambda *_: Flag("RAS"), ("Communicators... (0.00s)",)),
)
