"""What each rank's probe would have recorded: its communicators, and its running totals as each operation ended."""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from ccld_proto.tables import TIMING
from ccld_proto.v1 import telemetry_pb2 as wire

from .reading import LOSS_MEAN, OPERATIONS

GROUPS = ("data", "tensor", "embedding", "model", "pipeline")  # a rank's number for a communicator is its place here
PIPELINE = GROUPS.index("pipeline")
# A trace has no sizes. Made-up ones, a quarter of an octave apart, let the analyzer tell which operations are alike.
_NOMINAL_BYTES, _NOMINAL_SIZES, _SCALAR_BYTES = 1 << 24, 32, 4
_GROUP_OF = np.array([GROUPS.index(optype.group) for optype in OPERATIONS])
_FUNCTION_OF = np.array([optype.function for optype in OPERATIONS])
_TOWARDS = np.array([optype.towards for optype in OPERATIONS])
TIMING_COLUMNS = [name for name in TIMING.names if name not in ("rank", "spare")]
_RECORD = np.dtype([(name, np.int64) for name in (*TIMING_COLUMNS, "peer")])


class Ring(NamedTuple):
    rank: int
    memberships: list[wire.Membership]
    records: np.ndarray  # in order of their ends
    step_ends_ns: np.ndarray
    paces: np.ndarray  # totals at each step's end: clock, idle, longest operation, longest gap, operations


def rings(rows: np.ndarray) -> list[Ring]:
    # Only a pipeline's ends share the embedding. On other stages such a row times nothing.
    ends = np.isin(rows["stage"], (rows["stage"].min(), rows["stage"].max()))
    rows = rows[ends | (_GROUP_OF[rows["optype"]] != GROUPS.index("embedding"))]
    rows = rows[np.lexsort([rows[name] for name in ("optype", "end_ns", "start_ns", "rank")])]
    ranks, firsts = np.unique(rows["rank"], return_index=True)
    by_rank = dict(zip(ranks.tolist(), np.split(rows, firsts[1:]), strict=True))
    records = {rank: _records(own) for rank, own in by_rank.items()}
    memberships, stages = defaultdict(list), max(int(rows["stage"].max()) + 1, 2)
    for place, ((number, name), members) in enumerate(_communicators(by_rank).items()):
        if number != PIPELINE:
            _number_collectives(number, [(by_rank[rank], records[rank]) for rank in members])
        for local_rank, rank in enumerate(members):
            told = wire.Membership(number=number, id=place + 1, name=name, gpu_clock=True)
            told.local_rank, told.size = local_rank, len(members)
            if number == PIPELINE:
                told.local_rank, told.size = int(by_rank[rank]["stage"][0]), stages
                # With interleaved stages, the last one sends on to the first.
                towards = _TOWARDS[by_rank[rank]["optype"]]
                records[rank]["peer"] = np.where(towards, (told.local_rank + towards) % stages, -1)
            memberships[rank].append(told)
    return [Ring(rank, memberships[rank], _totalled(records[rank]), *_paces(own)) for rank, own in by_rank.items()]


def _communicators(by_rank):
    """Members by (number, name). Ranks with one stage of one replica are its tensor-parallel shards."""
    members, shards = defaultdict(list), Counter()
    for rank, rows in by_rank.items():
        replica, stage = int(rows["dp_rank"][0]), int(rows["stage"][0])
        shard = f" shard {shards[replica, stage]}" * bool(shards[replica, stage])
        shards[replica, stage] += 1
        names = (
            f"data parallel of stage {stage}{shard}",
            f"tensor parallel of replica {replica} stage {stage}",
            f"embedding of replica {replica}{shard}",
            f"model parallel of replica {replica}",
            f"pipeline of replica {replica}{shard}",
        )
        for number in np.unique(_GROUP_OF[rows["optype"]]).tolist():
            members[number, names[number]].append(rank)
    return members


def _records(rows):
    records = np.zeros(len(rows), _RECORD)
    records["communicator"], records["function"] = _GROUP_OF[rows["optype"]], _FUNCTION_OF[rows["optype"]]
    records["clock_ns"], records["step"] = rows["end_ns"], rows["step"]
    records["idle_ns"] = np.cumsum(_gaps_ns(rows))[np.searchsorted(rows["start_ns"], rows["end_ns"], "right") - 1]
    for number in np.unique(records["communicator"]):
        own = rows[inside := records["communicator"] == number]
        outside_ns = np.cumsum(_gaps_ns(own))[np.searchsorted(own["start_ns"], own["end_ns"], "right") - 1]
        records["busy_ns"][inside] = own["end_ns"] - own["start_ns"][0] - outside_ns
        records["duration_ns"][inside] = np.maximum(own["end_ns"] - np.maximum(own["start_ns"], _freed_ns(own)), 0)
    return records


def _freed_ns(rows):
    """When all that started before each operation had ended."""
    return np.concatenate([rows["start_ns"][:1], np.maximum.accumulate(rows["end_ns"])[:-1]])


def _gaps_ns(rows):
    """The time with nothing running before each operation."""
    return np.maximum(rows["start_ns"] - _freed_ns(rows), 0)


def _number_collectives(number, members):
    """The members' nth operations of one optype in one step are one collective."""
    keys, ended_ns = [], {}
    for rows, records in members:
        seen, own = Counter(), []
        for step, optype, end_ns in rows[records["communicator"] == number][["step", "optype", "end_ns"]].tolist():
            seen[step, optype] += 1
            own.append(key := (step, optype, seen[step, optype]))
            ended_ns[key] = max(ended_ns.get(key, 0), end_ns)
        keys.append(own)
    sequences = {key: place + 1 for place, key in enumerate(sorted(ended_ns, key=ended_ns.get))}
    for own, (_, records) in zip(keys, members, strict=True):
        inside = records["communicator"] == number
        records["sequence"][inside] = [sequences[key] for key in own]
        records["size"][inside] = [_size(optype, nth) for _, optype, nth in own]


def _size(optype, nth):
    if optype == LOSS_MEAN or OPERATIONS[optype].group == "model":
        return _SCALAR_BYTES
    return _NOMINAL_BYTES * 2 ** ((nth - 1) % _NOMINAL_SIZES / 4)


def _totalled(records):
    records = records[np.argsort(records["clock_ns"], kind="stable")]
    for number in np.unique(records["communicator"]):
        inside = records["communicator"] == number
        records["bytes"][inside] = np.cumsum(records["size"][inside])
    return records


def _paces(rows):
    _, firsts, counts = np.unique(rows["step"], return_index=True, return_counts=True)
    ends_ns, gaps_ns = np.maximum.reduceat(rows["end_ns"], firsts), _gaps_ns(rows)
    longest_ns = np.maximum.reduceat(rows["end_ns"] - rows["start_ns"], firsts)
    idle_ns, longest_gaps_ns = np.add.reduceat(gaps_ns, firsts), np.maximum.reduceat(gaps_ns, firsts)
    steps = np.column_stack([np.diff(ends_ns, prepend=0), idle_ns, longest_ns, longest_gaps_ns, counts])
    steps[0] = 0  # its beginning was not seen
    return ends_ns, steps.cumsum(axis=0)
