"""Writes the lines that PyTorch's releases, NCCL, torchrun and the kernel print, for made-up jobs."""

import json
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

NOON = datetime(2026, 3, 9, 12)
PER_HOST = 4
VERSIONS = ("1.13", "2.1", "2.2", "2.3", "2.4", "2.5", "2.6", "2.14")


def host_of(rank):
    number = rank // PER_HOST
    return f"node-{'abcdefgh'[number] if number < 8 else number}"


def pid_of(rank, attempt=0):
    return 4000 + 100 * attempt + rank


@dataclass(frozen=True)
class Torch:
    """One release, in one group. With no `members`, that is the default group."""

    version: str = "2.6"
    members: tuple[int, ...] = ()
    guid: int = 0
    at: datetime = NOON

    def since(self, version):
        return VERSIONS.index(self.version) >= VERSIONS.index(version)

    def later(self, **delta):
        return replace(self, at=self.at + timedelta(**delta))

    def local(self, rank):
        return self.members.index(rank) if self.members else rank

    def head(self, rank):
        stamp = f"{self.at.month}{self.at:%d %H:%M:%S}.{999_999_999 - rank}" if self.since("2.4") else ""
        return f"[rank{rank}]:" * self.since("2.2") + f"[E{stamp} ProcessGroupNCCL.cpp:632]"

    def tag(self, rank):
        number, name = (1, "") if self.members else (0, "(default_pg)")
        groups = {"2.5": f"PG ID {number} PG GUID {self.guid}{name} ", "2.4": f"PG {self.guid} {name} "}
        group = next((text for version, text in {**groups, "2.3": f"PG {number} "}.items() if self.since(version)), "")
        return f"[{group.replace('  ', ' ')}Rank {self.local(rank)}]"

    def timeout(self, rank, number=412, function="ALLREDUCE", elements=5164000, enqueued=None):
        """All that one rank prints, from its timeout to its abort."""
        head, tag, bare = self.head(rank), self.tag(rank), f"[Rank {self.local(rank)}]"
        sizes = f"NumelIn={elements}, NumelOut={elements}, " * self.since("2.1")
        caught = (
            f"{bare} Watchdog caught collective operation timeout: WorkNCCL(SeqNum={number}, OpType={function}, "
            f"{sizes}Timeout(ms)=600000) ran for 6000{rank % 100:02} milliseconds before timing out."
        )
        last, done = enqueued or number, number - 1 or -1
        old = f"{number}, last enqueued NCCL work: {last}, last completed NCCL work: {done}."
        started = f"last started work: {number} ({function}), " * self.since("2.14")
        statuses = {
            "2.6": f" failure detected by watchdog at work sequence id: {number} PG status: last enqueued work: "
            f"{last}, {started}last completed work: {done}",
            "2.4": f"Exception (either an error or timeout) detected by watchdog at work: {old}",
            "2.3": f"Timeout at NCCL work: {old}",
        }
        status = [f"{head} {tag} {text}" for version, text in statuses.items() if self.since(version)][:1]
        ended = f"{tag} {'Process group' if self.since('2.3') else 'NCCL'} watchdog thread terminated with exception: "
        return [
            f"{head} {caught}",
            *status,
            f"{head} {bare} To avoid data inconsistency, we are taking the entire process down.",
            *[f"{self.later(seconds=60).head(rank)} {ended}{caught}"] * self.since("2.1"),
            "terminate called after throwing an instance of 'c10::DistBackendError'",
            f"  what():  {ended * self.since('2.1')}{caught}",
        ]

    def timeouts(self, ranks, *details, **more):
        return [line for rank in ranks for line in self.timeout(rank, *details, **more)]

    def signalled(self, rank, by, enqueued, completed):
        return [
            f"{self.head(rank)} {self.tag(rank)} Received a dump signal due to a collective timeout from  rank {by} "
            f"and we will try our best to dump the debug info. Last enqueued NCCL work: {enqueued}, last completed "
            f"NCCL work: {completed}.This is most likely caused by incorrect usages of collectives"
        ]


def traceback(rank, exception):
    lines = ["Traceback (most recent call last):", '  File "/src/train.py", line 49, in train', "    step()"]
    return [f"[rank{rank}]: {line}" for line in [*lines, '  File "/src/train.py", line 35, in step', exception]]


def torchrun(statuses, at=NOON, attempt=0, final=True):
    """One node's launcher. `statuses` is by rank, with the first to end first."""
    stamp = f"{at:%m%d %H:%M:%S}.123000 7 torch/distributed/elastic/multiprocessing/api.py:1002]"
    first, *others = statuses

    def entry(index, rank):
        return [
            f"[{index}]:",
            f"  time      : {at:%Y-%m-%d_%H:%M:%S}",
            f"  host      : {host_of(rank)}.cluster.example",
            f"  rank      : {rank} (local_rank: {rank % PER_HOST})",
            f"  exitcode  : {statuses[rank]} (pid: {pid_of(rank, attempt)})",
            "  error_file: <N/A>",
        ]

    lines = [f"W{stamp} Sending process {pid_of(rank, attempt)} closing signal SIGTERM" for rank in others]
    worker = f"local_rank: {first % PER_HOST} (pid: {pid_of(first, attempt)})"
    lines.append(f"E{stamp} failed (exitcode: {statuses[first]}) {worker} of binary: /usr/bin/python")
    table = [line for index, rank in enumerate(others, 1) for line in entry(index, rank)]
    return lines + ["Failures:", *table, "Root Cause (first observed failure):", *entry(0, first)] * final


def nccl(rank, text, attempt=0):
    return f"{host_of(rank)}:{pid_of(rank, attempt)}:4999 [{rank % PER_HOST}] {text}"


def started(size, attempt=0, ranks=None):
    """What NCCL_DEBUG=INFO prints. Each host's GPUs are at 0000:1b:00.0, 0000:2b:00.0 and so on."""
    lines = []
    for rank in ranks or range(size):
        gpu = rank % PER_HOST
        seat = f"cudaDev {gpu} nvmlDev {gpu} busId {gpu + 1}b000"
        texts = [
            f"Bootstrap: Using eth0:10.0.0.{rank // PER_HOST + 1}<0>",
            f"ncclCommInitRankConfig comm 0x1234 rank {rank} nranks {size} {seat} commId 0xabcd - Init COMPLETE",
            f"ncclCommInitRankConfig comm 0x5678 rank {rank % 2} nranks 2 {seat} commId 0x{rank // 2} - Init COMPLETE",
        ]
        lines += [nccl(rank, f"NCCL INFO {text}", attempt) for text in texts]
    return lines


def warning(rank, text):
    return ["", nccl(rank, f"transport/net_ib.cc:1234 NCCL WARN {text}")]


def xid(code, bus="3b", host="node-b", at=NOON - timedelta(minutes=10)):
    return [
        f"{at:%b %d %H:%M:%S} {host} kernel: NVRM: Xid (PCI:0000:{bus}:00): {code}, pid='<unknown>', name=<unknown>"
    ]


def ras(counts, at="2026-03-09 12:00:00", missing=None, subgroups=(), world=True):
    """`counts` has each rank's all-reduces, or its counts by function. `missing` has (unresponsive, dead) by rank."""

    def member(local, rank):
        place = {
            "host": f"10.0.0.{rank // PER_HOST + 1}",
            "pid": pid_of(rank),
            "cuda_dev": 0,
            "nvml_dev": rank % PER_HOST,
        }
        if rank in (missing or {}):
            return {
                "rank": local,
                **place,
                "status": dict(zip(("unresponsive", "considered_dead"), missing[rank], strict=True)),
            }
        made = counts[rank] if isinstance(counts[rank], dict) else {"AllReduce": counts[rank]}
        status = {"init_state": 0, "async_error": 0, "abort_flag": False}
        return {"rank": local, **place, "status": status, "collective_counts": {"AllGather": 0, "AllReduce": 0, **made}}

    def communicator(ranks):
        members = [member(local, rank) for local, rank in enumerate(ranks)]
        return {
            "hash": f"0x{len(ranks)}abc",
            "secondary_hash": f"0x1:0x{ranks[0]}",
            "size": len(ranks),
            "ranks": [one for one in members if "collective_counts" in one],
            "missing_ranks": [one for one in members if "collective_counts" not in one],
        }

    groups = [*subgroups, *[range(len(counts))] * world]
    return json.dumps(
        {"nccl_version": "2.30.7", "timestamp": at, "communicators": list(map(communicator, groups))}, indent=2
    )
