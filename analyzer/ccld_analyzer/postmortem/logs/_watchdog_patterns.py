"""ProcessGroupNCCL's lines, from PyTorch 1.x on.

Terminals wrap lines anywhere and drop the spaces at the ends, so records and their bodies are matched on text without
white space. Each number but the last is followed by fixed text, so that a line that was cut short does not match.
"""

import re

# [rank11]:[E309 10:15:02.123456789 ProcessGroupNCCL.cpp:2268]
# Only the "[rank11]:" next to the "[E" is global. torchrun can put one of its own, which is local, before any line.
_HEAD = r"(?: \[rank (?P<rank>\d{1,6}) \[?\]: )? \[ [EWIF] (?P<time>[\d:.]{0,30}) ProcessGroupNCCL\.cpp: \d+ \]"
# [Rank 3]    [PG 1 Rank 3]    [PG 0 (default_pg) Rank 3]    [PG ID 5 PG GUID 37(TENSOR_MODEL_PARALLEL_GROUP) Rank 3]
_GROUP = r"""\[ (?: PG (?: ID \d+ PG )? (?P<guid>GUID)? (?P<key>[\w:.-]{1,100}?)
    (?: \( (?P<name>[^\[\]]{0,100}) \) )? )? Rank (?P<local>\d{1,6}) \]"""
RECORD = re.compile(rf"(?=\[) (?:{_HEAD})? {_GROUP}", re.VERBOSE | re.ASCII)
NEW_RECORD = re.compile(r"\[rank\d+\[?\]:|\[[EWIF][\d ]|what\(\):")

_ENDED = r"(?: Process group | NCCL ) watchdog thread terminated with exception:"
_BODIES = {
    # Watchdog caught collective operation timeout: WorkNCCL(SeqNum=412, OpType=ALLREDUCE, NumelIn=1024, NumelOut=1024,
    #   Timeout(ms)=1800000) ran for 1800123 milliseconds before timing out.
    # Work WorkNCCL(SeqNum=412, ...) timed out in blocking wait.
    # Collective WorkNCCL(SeqNum=412, ...) raised the following async exception: NCCL error: ...
    "work": rf"""(?P<again> {_ENDED} \[Rank \d+\] )?
        (?: Watchdog caught collective operation timeout: | Work | Collective )
        WorkNCCL\( (?: SeqNum=(?P<number>\d{{1,18}}), )? OpType=(?P<function>[A-Z_]{{1,40}}),
        (?: NumelIn=(?P<into>\d{{1,20}}), NumelOut=(?P<out>\d{{1,20}}), | TensorShape=[\[\],\d]{{0,200}} )?
        Timeout\(ms\)=(?P<limit>\d{{1,15}})\) (?: ran for (?P<ms>\d{{1,15}}) m | (?P<blocking>timed out) | raised )""",
    # Timeout at NCCL work: 412, last enqueued NCCL work: 415, last completed NCCL work: 411.
    # Exception (either an error or timeout) detected by watchdog at work: 412, last enqueued NCCL work: 415, ...
    # failure detected by watchdog at work sequence id: 412 PG status: last enqueued work: 415, last started work: 412
    #   (ALLREDUCE), last completed work: 411
    # Received a dump signal due to a collective timeout from  rank 11 and we will try our best to dump the debug info.
    #   Last enqueued NCCL work: 90, last completed NCCL work: 90.This is most likely ...
    "counts": r"""(?: (?: Timeout at NCCL work | (?: Exception \(either an error or timeout\) | failure )
            detected by watchdog at work (?: sequence id )? ) : (?P<failed>\d{1,18}) (?: , | PG status: )
        | Received a (?: global )? (?: dump | timeout ) (?: signal )? (?: due to a collective timeout )?
            from (?: (?:another)? rank (?P<teller>\d{1,6})? | (?P<itself>this local rank) ) [a-z,]{0,80} \. )
        [Ll]ast enqueued (?:NCCL)? work: (?P<enqueued>-?\d{1,20}),
        (?: last started work: (?P<started>-?\d{1,20}) (?: \(\w{0,40}\) )? , )?
        last completed (?:NCCL)? work: (?P<completed>-?\d{1,20}) (?(failed) (?P<whole>\.)? | \. )""",
    # Process group watchdog thread terminated with exception: CUDA error: an illegal memory access was encountered
    "cuda": rf"{_ENDED} (?: CUDA | HIP ) error:",
    # NCCL watchdog thread terminated with exception: NCCL error: remote process exited or there was a network error
    # found async exception when checking for NCCL errors: NCCL error: ...
    "nccl": rf"{_ENDED} NCCL | found async exception",
    # ProcessGroupNCCL's watchdog got stuck for 480 seconds without making progress in monitoring enqueued collectives.
    # Heartbeat monitor timed out! Process will be terminated after dumping debug info. workMetaList_.size()=7
    "stuck": r"ProcessGroupNCCL.s watchdog got stuck for (?P<seconds>\d{1,9}) s | Heartbeat monitor timed out",
    # Could not acquire GIL within 300 ms on exit, possible GIL induced hang
    "gil": r"Could not acquire GIL",
    # Observed flight recorder dump signal from another rank via TCPStore.
    "signal": r"Observed flight recorder dump signal",
    # ProcessGroupNCCL initialization options: size: 8, global rank: 11, TIMEOUT(ms): 600000, ...
    "options": r"ProcessGroupNCCL initialization options: size: (?P<size>\d{1,6}), global rank: (?P<rank>\d{1,6}),",
}
BODIES = {kind: re.compile(pattern, re.VERBOSE | re.ASCII) for kind, pattern in _BODIES.items()}
# [rank3]:[E309 10:15:02.123456789 ProcessGroupNCCL.cpp:733] Stack trace of the failed collective:
STACK = re.compile(r"\[rank(\d{1,6})\[?\]:\[E[^\]]{0,80}\] Stack trace of the failed collective:$", re.ASCII)
# #0 broadcast from /opt/app/lib/example.py:123
FRAME = re.compile(r"#(\d{1,4}) (\S+) from (.+:\d+)$", re.ASCII)
# - [1, 7] finished collective #182, but didn't join collective #183 (count from 1)
DESYNC = re.compile(r"\[([\d, ]+)\] finished collective #\d+, but didn.t join collective #(\d{1,18}) ", re.ASCII)
# [3] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d key-value store by key '0', but ...
CONNECTING = re.compile(r"\[\d+\] is setting up NCCL communicator.*", re.ASCII)
