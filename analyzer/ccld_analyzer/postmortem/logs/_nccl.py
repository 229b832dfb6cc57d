"""NCCL's own lines, and gloo's errors. A warning that is not listed here is harmless, or follows from one that is."""

import re

from .._evidence import MAX_RANKS, LinkError, LinkTrouble
from ._attempts import Timeline
from ._facts import Address, Link, Seat, Symptom
from ._lines import Keyword, Line
from ._prefixes import quoted, short_host, time_in
from ._tracebacks import excepthook_rank

_RETRY_EXCEEDED = "12"
_FLUSHED = "5"  # every request that was queued behind a failed one

# node-a:4321:4400 [2] transport/net_ib.cc:1234 NCCL WARN ...
_WRITER = re.compile(r"(?<![\w.-])(?P<host>\w[\w.-]{0,252}):(?P<pid>\d{1,9}):\d+ \[-?\d+\] ", re.ASCII)
# ncclCommInitRankConfig comm 0x1234 rank 3 nranks 8 cudaDev 2 nvmlDev 2 busId 3b000 commId 0xabcd - Init COMPLETE
# A communicator that is split from another has a parent where this has its commId.
_INIT = re.compile(
    r"comm 0x[\da-f]+ rank (?P<rank>\d{1,6}) nranks (?P<size>\d{1,6}) cudaDev (?P<cuda>\d{1,3})"
    r"(?: nvmlDev (?P<nvml>\d{1,3}))? busId (?P<bus>[\da-f]{1,13})(?: commId 0x[\da-f]+)? - Init (?:START|COMPLETE)",
    re.ASCII,
)
# Bootstrap: Using eth0:10.0.0.5<0>
_ADDRESS = re.compile(r"Bootstrap ?: Using (?:\[0\])?[\w.-]+:([\da-f.:]{1,45})[<%]", re.ASCII)
_PEER = r"(?P<peer>[\w.:%-]{1,253})<\d+>"
# NET/IB : Got completion with error 12, opcode 0, len 0, vendor err 129
# NET/IB : Got completion from peer 10.0.0.6<40000> with status=12 opcode=0 len=0 vendor err 129 (Recv) ...
# NET/IB: Got completion from peer 10.0.0.6<40000> with status=IBV_WC_RETRY_EXC_ERR(12) ... hca mlx5_2
_COMPLETION = re.compile(
    rf"Got completion (?:from peer {_PEER} )?with (?:error |status=(?:\w+\()?)(?P<status>\d+)[,) ]"
    r"(?:.* hca (?P<device>\w+))?.*",
    re.ASCII,
)
# NET/IB : Got async event : port error
# NET/IB : mlx5_2:1 Got non-fatal async event: port error(10)
_PORT = re.compile(
    r"(?:(?<!\w)(?P<device>\w+):\d+ )?Got (?:non-fatal )?async (?:error )?event ?: port (?P<state>error|active)",
    re.ASCII,
)
_OTHERS = (
    # socketProgress: Connection closed by remote peer node-b<40000>
    (LinkTrouble.CLOSED_BY_PEER, rf"Connection closed by remote peer(?: {_PEER})?"),
    # [.../gloo/transport/tcp/pair.cc:553] Connection closed by peer [10.0.0.6]:40000. ...
    # [.../gloo/transport/tcp/pair.cc:537] Read error [10.0.0.6]:40000: Connection reset by peer. ...
    (LinkTrouble.CLOSED_BY_PEER, r"(?:Connection closed by peer|Read error) \[(?P<peer>[\da-f.:]{1,45})\]:\d+"),
    # NET/Socket : peer 10.0.0.6<40000> message truncated : receiving 2048 bytes instead of 1024. ...
    # NET/IB : req 0/1 tag 0 peer 10.0.0.6<40000> collective mismatch error, local size 2048 remote size 1024
    (LinkTrouble.SIZE_MISMATCH, rf"(?:peer {_PEER} )?(?:message truncated :|collective mismatch error)[^.]*"),
    # [enforce fail at .../gloo/transport/tcp/pair.cc:456] op.preamble.length <= op.nbytes. 1024 vs 512. ...
    (LinkTrouble.SIZE_MISMATCH, r"op\.preamble\.length <= op\.nbytes\. \d+ vs \d+"),
    # NET/IB : mlx5_2:1 async fatal event on QP (0x1234): local access violation work queue error
    (LinkTrouble.OTHER, r"(?<!\w)(?P<device>\w+):\d+ async fatal event.*"),
)
_TROUBLES = [(trouble, re.compile(pattern, re.ASCII)) for trouble, pattern in _OTHERS]
# Cuda failure 'uncorrectable ECC error encountered'
# [.../gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 4000ms for recv operation to complete
# ncclRemoteError: A call failed possibly due to a network error or a remote process exiting prematurely.
_SYMPTOM = re.compile(
    r"Cuda failure (?:\d+ )?'(?:uncorrectable|an illegal|unspecified launch)[^']*'|Timed out waiting \d+ms for .*"
    r"|nccl(?:Remote|System|Internal|UnhandledCuda)Error: .*"
)


class Nccl:
    keywords: tuple[Keyword, ...] = (
        # PyTorch repeats the last warning, without its prefix, even where NCCL_DEBUG is not set.
        re.compile(rb"NCCL (?:WARN|INFO Bootstrap ?:)"),
        re.compile(rb"NET/(?:IB\w* ?:(?! Using)|Socket : (?:peer|message))"),
        re.compile(rb"nccl(?:Remote|System|Internal|UnhandledCuda)Error: "),
        re.compile(rb" - (?:Init |Destroy COMPLETE)"),
        b"closed by remote peer",
        b"gloo/transport/",
    )

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._largest = 0

    def read(self, line: Line) -> None:
        timeline, text = self._timeline, line.text
        writer = _WRITER.search(text)
        host, pid = (short_host(writer["host"]), int(writer["pid"])) if writer else (line.origin.host, line.origin.pid)
        if "ncclCommSplit" in text:
            timeline.piece.mark("subgroups", True)
        elif init := _INIT.search(text):
            if writer and host and pid:
                self._seat(init, host, pid)
        elif " - Destroy COMPLETE" in text:
            timeline.piece.mark("closed", True)
        elif address := _ADDRESS.search(text):
            if writer and host:
                timeline.launch()
                timeline.note((address[1], host), Address(address[1], host))
        elif found := _trouble(text):
            trouble, match = found
            parts, at = match.groupdict(), time_in(text)
            peer, device = parts.get("peer") or "", parts.get("device") or ""
            error = LinkError(trouble, host, excepthook_rank(text), peer, device=device, line=quoted(match[0]))
            if trouble in (LinkTrouble.RETRIES_EXCEEDED, LinkTrouble.SIZE_MISMATCH):
                timeline.fail(at, death=True)
            key = trouble, host, pid, error.rank, peer, device
            if parts.get("state") != "active":
                timeline.note(key, Link(error, pid, at))
            elif down := timeline.piece.get(Link, key):
                timeline.note(key, down._replace(healed=True))
        elif (symptom := _SYMPTOM.search(text)) and excepthook_rank(text) is None:
            timeline.fail()
            where = f" on {host}" if host else ""
            timeline.note(symptom[0][:12], Symptom(f"A rank{where} says: {quoted(symptom[0])}"))

    def _seat(self, init: re.Match[str], host: str, pid: int) -> None:
        local, size, timeline = int(init["rank"]), int(init["size"]), self._timeline
        if not local < size <= MAX_RANKS:
            return
        timeline.launch()
        bus = int(init["bus"], 16)
        pci = f"{bus >> 20:04x}:{bus >> 12 & 0xFF:02x}:{bus >> 4 & 0xFF:02x}.{bus & 0xF:x}"
        if timeline.piece.has(Seat) and 1 < min(size, self._largest) < max(size, self._largest):
            timeline.piece.mark("subgroups", True)
        # Only the largest can be the world. A rank of a large job has a dozen others.
        self._largest = max(self._largest, size) if timeline.piece.has(Seat) else size
        if size == self._largest:
            timeline.mark((host, pci, size, local), pid)
            seat = Seat(size, local, host, pid, int(init["nvml"] or init["cuda"]), pci)
            timeline.note((size, local, host, pci), seat)


def _trouble(text: str) -> tuple[LinkTrouble, re.Match[str]] | None:
    if match := _COMPLETION.search(text):
        trouble = LinkTrouble.RETRIES_EXCEEDED if match["status"] == _RETRY_EXCEEDED else LinkTrouble.OTHER
        return None if match["status"] == _FLUSHED else (trouble, match)
    if match := _PORT.search(text):
        return LinkTrouble.PORT_DOWN, match
    return next(((trouble, match) for trouble, pattern in _TROUBLES if (match := pattern.search(text))), None)
