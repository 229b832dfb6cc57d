"""A Parquet file's communication rows, checked, with its sampled steps laid end to end."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ccld_proto.codes import ALL_GATHER, ALL_REDUCE, RECV, REDUCE_SCATTER, SEND

MOST_ROWS = 20_000_000
MAX_RANKS = 16_384
# A replay takes a batch for each second, with an update for each rank.
MOST_SECONDS, MOST_RANK_SECONDS = 86_400, 10_000_000
# Every rank is kept if that leaves this share of the steps whole.
_WHOLE_SHARE = 0.5
_STEP_GAP_NS = 1000
_NAMES_SHOWN = 8


class Optype(NamedTuple):
    group: str
    function: int
    towards: int = 0  # the other end's stage, less this one's


OPTYPES = {
    "params-all-gather": Optype("data", ALL_GATHER),
    "grads-reduce-scatter": Optype("data", REDUCE_SCATTER),
    "grads-all-reduce": Optype("data", ALL_REDUCE),
    "layernorm-grads-all-reduce": Optype("tensor", ALL_REDUCE),
    "embedding-grads-all-reduce": Optype("embedding", ALL_REDUCE),
    # It ends at the same moment on all stages of a replica: it is the all-reduce of the gradient's norm.
    "optimizer-clip-main-grad": Optype("model", ALL_REDUCE),
    "forward-send": Optype("pipeline", SEND, 1),
    "forward-recv": Optype("pipeline", RECV, -1),
    "backward-send": Optype("pipeline", SEND, -1),
    "backward-recv": Optype("pipeline", RECV, 1),
}
# What a row's `optype` is a place in. The last two are in no file.
OPERATIONS = (*OPTYPES.values(), Optype("data", ALL_REDUCE), Optype("pipeline", RECV))
LOSS_MEAN, LOSS_RECV = len(OPTYPES), len(OPTYPES) + 1
_UNSEEN_BY_PROBES = {"forward-compute", "backward-compute", "optimizer", "gc"}
_COUNTS = {"rank": 1 << 20, "dp_rank": 1 << 20, "stage": 1 << 12, "step": 1 << 53}  # with their bounds
_COLUMNS = [*_COUNTS, "optype", "start_ts", "duration"]
_ROW = np.dtype([(name, np.int64) for name in (*_COUNTS, "optype", "start_ns", "end_ns")])


class BadTrace(Exception):
    pass


def read(path: Path) -> tuple[np.ndarray, list[str]]:
    """Rows with steps numbered from 0, and notes on what was left out."""
    table, notes = _table(path), []
    optypes = _optypes(table, notes)
    if not (optypes >= 0).any():
        raise BadTrace(f"it has no communication rows; `optype` should be one of {', '.join(OPTYPES)}")
    table = table.filter(pa.array(optypes >= 0))
    rows = np.zeros(table.num_rows, _ROW)
    rows["optype"] = optypes[optypes >= 0]
    for name, bound in _COUNTS.items():
        rows[name] = _numbers(table, name, bound, whole=True)
    rows["start_ns"] = _numbers(table, "start_ts", MOST_SECONDS) * 1e9
    rows["end_ns"] = rows["start_ns"] + _numbers(table, "duration", MOST_SECONDS) * 1e9
    _check_places(rows)
    return _end_to_end(_whole_steps(rows, notes)), notes


def _table(path):
    if not path.is_file():
        raise BadTrace("there is no such file; give the path of a trace-*.parquet")
    try:
        with pq.ParquetFile(path) as file:
            if wrong := [name for name in _COLUMNS if file.schema_arrow.names.count(name) != 1]:
                raise BadTrace(f"it lacks or repeats the column {', '.join(wrong)}; a trace has {', '.join(_COLUMNS)}")
            if file.metadata.num_rows > MOST_ROWS:
                raise BadTrace(
                    f"it has {file.metadata.num_rows:,} rows, and the limit is {MOST_ROWS:,}; cut some steps"
                )
            return file.read(_COLUMNS)
    except (pa.ArrowException, OSError) as error:
        raise BadTrace(f"it cannot be read as Parquet ({' '.join(str(error).split())})") from None


def _optypes(table, notes):
    """Each row's place in OPTYPES, or -1."""
    try:
        column = table["optype"].cast(pa.string()).fill_null("null").combine_chunks().dictionary_encode()
    except pa.ArrowException:
        raise BadTrace("its column optype should hold text") from None
    names, places = column.dictionary.to_pylist(), {name: place for place, name in enumerate(OPTYPES)}
    if unknown := sorted(set(names) - OPTYPES.keys() - _UNSEEN_BY_PROBES):
        notes.append(f"Skipped the rows of unknown optypes: {_some(unknown)}.")
    return np.array([places.get(name, -1) for name in names], int)[column.indices.to_numpy()]


def _numbers(table, name, bound, whole=False):
    try:
        values = table[name].cast(pa.float64()).to_numpy()
    except pa.ArrowException:
        raise BadTrace(f"its column {name} should hold numbers") from None
    good = (values >= 0) & (values < bound) & ((values == np.floor(values)) | (not whole))
    if not good.all():
        wanted = "whole numbers" if whole else "seconds"
        raise BadTrace(f"its column {name} holds {values[~good][0]:g}; it should hold {wanted} from 0 to {bound:,}")
    return values


def _check_places(rows):
    _, first, which = np.unique(rows["rank"], return_index=True, return_inverse=True)
    if len(first) > MAX_RANKS:
        raise BadTrace(f"it has {len(first):,} ranks, and the limit is {MAX_RANKS:,}; cut some replicas")
    for name in ("dp_rank", "stage"):
        if (moved := rows[name] != rows[name][first][which]).any():
            raise BadTrace(f"rank {rows['rank'][moved][0]} has more than one {name}; a file should hold one job")


def _whole_steps(rows, notes):
    """A rank's totals cannot skip a step that its peers count, so either the step goes or the rank does."""
    ranks, rank_of = np.unique(rows["rank"], return_inverse=True)
    steps, step_of = np.unique(rows["step"], return_inverse=True)
    if len(ranks) * len(steps) > MOST_ROWS:
        raise BadTrace(f"it has {len(steps):,} steps of {len(ranks):,} ranks, and the limit is {MOST_ROWS:,} in all")
    present = np.zeros((len(ranks), len(steps)), bool)
    present[rank_of, step_of] = True
    order = np.argsort(-present.sum(axis=1), kind="stable")
    whole = np.logical_and.accumulate(present[order])
    count = len(ranks)
    if whole[-1].mean() < _WHOLE_SHARE:
        count = int(np.argmax(whole.sum(axis=1) * np.arange(1, count + 1))) + 1
        notes += [f"Left out ranks that many steps lack: {_some(sorted(ranks[order[count:]]))}."] * (count < len(ranks))
    if not (kept := whole[count - 1]).all():
        notes.append(f"Left out steps that lack some rank: {_some(steps[~kept])}.")
    return rows[np.isin(rank_of, order[:count]) & kept[step_of]]


def _end_to_end(rows):
    steps, rows["step"] = np.unique(rows["step"], return_inverse=True)
    starts, ends = np.full(len(steps), np.iinfo(np.int64).max), np.zeros(len(steps), np.int64)
    np.minimum.at(starts, rows["step"], rows["start_ns"])
    np.maximum.at(ends, rows["step"], rows["end_ns"])
    lengths = ends - starts + _STEP_GAP_NS
    seconds, ranks = lengths.sum(dtype=float) / 1e9, len(np.unique(rows["rank"]))
    if seconds > (most_s := min(MOST_SECONDS, MOST_RANK_SECONDS // ranks)):
        raise BadTrace(f"its steps last {seconds:,.0f} s, and the limit for {ranks} ranks is {most_s:,} s; cut some")
    shifts = (np.cumsum(lengths) - lengths - starts)[rows["step"]]
    rows["start_ns"] += shifts
    rows["end_ns"] += shifts
    return rows


def _some(names):
    more = len(names) - _NAMES_SHOWN
    return ", ".join(map(str, names[:_NAMES_SHOWN])) + (f" and {more} more" if more > 0 else "")
