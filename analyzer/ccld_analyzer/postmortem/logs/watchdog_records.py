"""The formats of the records that PyTorch's NCCL watchdog writes, from PyTorch 1.x on.

Terminals wrap lines anywhere and drop the spaces at the ends, so records are matched with all white space removed.
Each number but the last is followed by fixed text, so that a line that was cut short does not match.
"""

import re

# [rank11]:[E309 10:15:02.123456789 ProcessGroupNCCL.cpp:2268]
# Only the "[rank11]:" next to the "[E" is global. torchrun can put its own, which is local, before any line.
_HEAD = r"(?: \[rank (?P<rank>\d{1,6}) \[?\]: )? \[ [EWIF] (?P<time>[\d:.]{0,30}) ProcessGroupNCCL\.cpp: \d+ \]"
# [Rank 3]    [PG 1 Rank 3]    [PG 0 (default_pg) Rank 3]    [PG ID 5 PG GUID 37(TENSOR_MODEL_PARALLEL_GROUP) Rank 3]
_GROUP = r"""\[ (?: PG (?: ID \d+ PG )? (?P<guid>GUID)? (?P<key>[\w:.-]{1,100}?)
    (?: \( (?P<name>[^\[\]]{0,100}) \) )? )? Rank (?P<local>\d{1,6}) \]"""
PREFIX = re.compile(rf"(?=\[) (?:{_HEAD})? {_GROUP}", re.VERBOSE | re.ASCII)
KEYWORDS = re.compile(rb"NCCL(?:\.cpp:\d+\] |\()"), re.compile(rb"\[(?:PG |Rank \d|rank\d+\]:\[E)")
NEW_RECORD = re.compile(r"\[rank\d+\[?\]:|\[[EWIF][\d ]|what\(\):")
STACK = re.compile(r"\[rank(\d{1,6})\[?\]:\[E[^\]]{0,80}\] Stack trace of the failed collective:$", re.ASCII)
FRAME = re.compile(r"#(\d{1,4}) (\S+) from (.+:\d+)$", re.ASCII)

_ENDED = r"(?: Process group | NCCL ) watchdog thread terminated with exception:"
# For each type of record: the regex for what follows the prefix, and then examples.
_BODIES = {
    "work": (
        rf"""(?P<again> {_ENDED} \[Rank \d+\] )?
        (?: Watchdog caught collective operation timeout: | Work | Collective )
        WorkNCCL\( (?: SeqNum=(?P<number>\d{{1,18}}), )? OpType=(?P<function>[A-Z_]{{1,40}}),
        (?: NumelIn=(?P<into>\d{{1,20}}), NumelOut=(?P<out>\d{{1,20}}), | TensorShape=[\[\],\d]{{0,200}} )?
        Timeout\(ms\)=(?P<limit>\d{{1,15}})\) (?: ran for (?P<ms>\d{{1,15}}) m | (?P<blocking>timed out) | raised )""",
        "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=412, OpType=ALLREDUCE, NumelIn=1024,\n"
        "NumelOut=1024, Timeout(ms)=1800000) ran for 1800123 milliseconds before timing out.",
        "Work WorkNCCL(SeqNum=412, OpType=ALLREDUCE, Timeout(ms)=1800000) timed out in blocking wait.",
        "Collective WorkNCCL(SeqNum=412, OpType=SEND, Timeout(ms)=1800000) raised the following async exception: NCCL",
    ),
    "counts": (
        r"""(?: (?: Timeout at NCCL work | (?: Exception \(either an error or timeout\) | failure )
            detected by watchdog at work (?: sequence id )? ) : (?P<failed>\d{1,18}) (?: , | PG status: )
        | Received a (?: global )? (?: dump | timeout ) (?: signal )? (?: due to a collective timeout )?
            from (?: (?:another)? rank (?P<sender>\d{1,6})? | (?P<itself>this local rank) ) [a-z,]{0,80} \. )
        [Ll]ast enqueued (?:NCCL)? work: (?P<enqueued>-?\d{1,20}),
        (?: last started work: (?P<started>-?\d{1,20}) (?: \(\w{0,40}\) )? , )?
        last completed (?:NCCL)? work: (?P<completed>-?\d{1,20}) (?(failed) (?P<whole>\.)? | \. )""",
        "Timeout at NCCL work: 412, last enqueued NCCL work: 415, last completed NCCL work: 411.",
        "Exception (either an error or timeout) detected by watchdog at work: 412, last enqueued NCCL work: 415,\n"
        "last completed NCCL work: 411.",
        "failure detected by watchdog at work sequence id: 412 PG status: last enqueued work: 415,\n"
        "last started work: 412 (ALLREDUCE), last completed work: 411",
        "Received a dump signal due to a collective timeout from  rank 11 and we will try our best to dump the debug\n"
        "info. Last enqueued NCCL work: 90, last completed NCCL work: 90.This is most likely caused by",
    ),
    "cuda": (
        rf"{_ENDED} (?: CUDA | HIP ) error:",
        "Process group watchdog thread terminated with exception: CUDA error: an illegal memory access was encountered",
    ),
    "nccl": (
        rf"{_ENDED} NCCL | found async exception",
        "NCCL watchdog thread terminated with exception: NCCL error: remote process exited",
        "found async exception when checking for NCCL errors: NCCL error: unhandled system error",
    ),
    "stuck": (
        r"ProcessGroupNCCL.s watchdog got stuck for (?P<seconds>\d{1,9}) s | Heartbeat monitor timed out",
        "ProcessGroupNCCL's watchdog got stuck for 480 seconds without making progress in monitoring enqueued",
        "Heartbeat monitor timed out! Process will be terminated after dumping debug info. workMetaList_.size()=7",
    ),
    "gil": (r"Could not acquire GIL", "Could not acquire GIL within 300 ms on exit, possible GIL induced hang"),
    "signal": (r"Observed flight recorder dump signal", "Observed flight recorder dump signal from another rank via"),
    "options": (
        r"ProcessGroupNCCL initialization options: size: (?P<size>\d{1,6}), global rank: (?P<rank>\d{1,6}),",
        "ProcessGroupNCCL initialization options: size: 8, global rank: 11, TIMEOUT(ms): 600000,",
    ),
}
BODIES = {kind: re.compile(regex, re.VERBOSE | re.ASCII) for kind, (regex, *_) in _BODIES.items()}
_START = "[rank11]:[E309 10:15:02.123456789 ProcessGroupNCCL.cpp:733]"
EXAMPLES = (
    *(f"{_START} [PG ID 5 PG GUID 37 Rank 3] {body}" for _, *examples in _BODIES.values() for body in examples),
    f"{_START} Stack trace of the failed collective:\n#0 broadcast from /opt/app/lib/example.py:123",
)
