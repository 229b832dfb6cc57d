"""benchmarks/replay_trace.py, on made-up traces and on the public ones."""

import importlib
import json
import math
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.paths import ROOT

PUBLIC = ROOT.parent / "shared" / "data" / "straggler-traces"
COLUMNS = ("rank", "dp_rank", "stage", "step", "optype", "start_ts", "duration")
TRANSFER_S = 0.02


@pytest.fixture
def replay(monkeypatch, capsys, tmp_path):
    """Takes a path or rows, and returns the status, the output and the messages."""

    def run(trace, *options):
        if not isinstance(trace, Path):
            pq.write_table(pa.Table.from_pylist(trace), trace := tmp_path / "trace.parquet")
        return importlib.import_module("replay_trace").main([str(trace), *options]), *capsys.readouterr()

    return run


def made_up(slow=None, steps=40, step_s=1.0):
    """Four replicas of one stage, of which only every second rank was traced."""
    rng, rows = random.Random(0), []
    for step in range(steps):
        work_s = {rank: step_s * rng.gauss(1, 0.01) * (1.5 if rank == slow else 1) for rank in (0, 2, 4, 6)}
        for rank, own_s in work_s.items():
            spans = {
                "params-all-gather": (0.0, TRANSFER_S),
                "forward-compute": (TRANSFER_S, own_s),
                "grads-reduce-scatter": (TRANSFER_S + own_s, max(work_s.values()) - own_s + TRANSFER_S),
            }
            for optype, span in spans.items():
                rows.append(dict(zip(COLUMNS, (rank, rank // 2, 0, 7 * step, optype, *span), strict=True)))
    return rows


def verdicts(output):
    return [
        (one["class"], one["cause"], *([named["rank"] for named in one[side]] for side in ("culprits", "suspects")))
        for one in json.loads(output)["diagnoses"]
        if one["state"] == "open"
    ]


def test_a_slow_rank_is_the_culprit(replay):
    status, output, _ = replay(made_up(slow=4), "--json")
    assert (status, verdicts(output)) == (0, [("computation_slow", "straggler", [4], [])])


def test_a_person_is_shown_the_verdict_and_its_path(replay):
    _, output, _ = replay(made_up(slow=4))
    assert all(words in output for words in ("Open when the trace ended", "Culprit: rank 4", "Path:"))


def test_long_steps_and_untraced_ranks_are_no_fault(replay):
    _, output, _ = replay(made_up(steps=3, step_s=400), "--json")
    report = json.loads(output)
    assert (report["ranks_seen"], report["operations"], report["diagnoses"]) == (4, 24, [])


def test_row_order_column_types_and_compute_rows_change_nothing(replay):
    rows = [row | {"rank": float(row["rank"]), "step": str(row["step"])} for row in made_up(slow=4)]
    random.Random(0).shuffle(rows)
    rows = [row | {"duration": math.nan} if row["optype"] == "forward-compute" else row for row in rows]
    assert replay(rows, "--json") == replay(made_up(slow=4), "--json")


def test_what_is_left_out_is_said(replay):
    rows = [row for row in made_up() if (row["rank"], row["step"]) != (2, 14)]
    status, output, messages = replay([*rows, rows[0] | {"optype": "teleport"}], "--json")
    assert (status, json.loads(output)["diagnoses"]) == (0, [])
    assert "unknown optypes: teleport" in messages and "lack some rank: 14" in messages


def test_a_rank_that_is_seldom_traced_does_not_cost_the_other_steps(replay):
    _, output, messages = replay([row for row in made_up() if row["rank"] != 2 or not row["step"]], "--json")
    assert json.loads(output)["operations"] == 3 * 40 * 2 and "many steps lack: 2" in messages


def with_a_logging_rank(steps=40):
    """Two stages of uneven replicas. The last stage and rank 0 wait for the mean loss, which has no row."""
    rng, rows = random.Random(0), []
    for step in range(steps):
        passes_s = [rng.uniform(0.3, 0.6) for _ in range(8)]
        released_s = 3 * max(passes_s)
        for replica, each_s in enumerate(passes_s):
            done_s = max(4 * each_s, released_s * (replica == 0))
            for stage, optype, start_s, end_s in (
                (0, "forward-send", each_s, each_s),
                (1, "forward-recv", 0.0, each_s),
                (1, "backward-send", 3 * each_s, 3 * each_s),
                (0, "backward-recv", each_s, 3 * each_s),
                (0, "grads-reduce-scatter", done_s, 4 * max(passes_s) + TRANSFER_S),
                (1, "grads-reduce-scatter", released_s, released_s + TRANSFER_S),
            ):
                values = 8 * stage + replica, replica, stage, step, optype, start_s, end_s - start_s
                rows.append(dict(zip(COLUMNS, values, strict=True)))
    return rows


def test_waits_that_have_no_rows_are_not_taken_for_work(replay):
    _, output, messages = replay(with_a_logging_rank(), "--json")
    assert "waits for the mean loss" in messages and not any(found[2] for found in verdicts(output))
    assert replay(with_a_logging_rank(), "--as-traced")[2] == ""


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda row: {name: row[name] for name in row if name != "stage"}, "column stage"),
        (lambda row: row | {"optype": "gc"}, "no communication rows"),
        (lambda row: row | {"duration": math.nan}, "duration holds nan"),
        (lambda row: row | {"start_ts": -1.0}, "start_ts holds -1"),
        (lambda row: row | {"rank": None}, "rank holds nan"),
        (lambda row: row | {"rank": "first"}, "rank should hold numbers"),
        (lambda row: row | {"rank": 0}, "more than one dp_rank"),
        (lambda row: row | {"duration": 80_000.0}, "the limit"),
    ],
)
def test_bad_rows_get_one_message(replay, spoil, words):
    status, output, messages = replay([spoil(row) for row in made_up(steps=2)])
    assert (status, output, messages.count("\n")) == (2, "", 1) and words in messages


@pytest.mark.parametrize(("path", "words"), [(ROOT / "nothing", "no such file"), (ROOT / "LICENSE", "as Parquet")])
def test_a_bad_file_gets_one_message(replay, path, words):
    status, output, messages = replay(path)
    assert (status, output, messages.count("\n")) == (2, "", 1) and words in messages


def public(replay, name):
    if not (path := PUBLIC / f"trace-{name}.parquet").exists():
        pytest.skip("the public traces are not beside this repository")
    _, output, _ = replay(path, "--json")
    assert not any(one["culprits"] or one["severity"] != "info" for one in json.loads(output)["diagnoses"])
    return verdicts(output)


def test_the_public_trace_with_a_heavy_last_stage(replay):
    assert public(replay, "ST") == [("computation_slow", "workload_imbalance", [], [6, 7])]


def test_the_public_trace_with_uneven_sequences(replay):
    assert {found[:3] == ("computation_slow", "workload_imbalance", []) for found in public(replay, "SE")} == {True}
