"""Replays a trace of a real GPU job through the analyzer, and prints the report.

FILE is a Parquet file in the format of ByteDance-Seed/StragglerAnalysis. Only its communication rows are used, since
a probe sees nothing else. Example: .venv/bin/python benchmarks/replay_trace.py trace-ST.parquet
"""

import argparse
import sys
from pathlib import Path

from rich.text import Text
from traces import agent, probe, reading, untraced

from ccld.output.terminal import plain, show, verdict
from ccld_analyzer.ingest.attempts import Attempts
from ccld_analyzer.monitor.ledger import Ledger
from ccld_analyzer.schema.report import Report, moment
from support.batches import apply_batch


def replay(job: str, rings: list[probe.Ring]) -> Report:
    """Its times count from the Unix epoch, and diagnoses stay as they stood when the trace ended."""
    attempts, ledger = Attempts(), None
    for now, batch in enumerate(agent.batches(job, rings), start=1):
        apply_batch(attempts, batch, now)
        (attempt,) = attempts
        ledger = ledger or Ledger(attempt.job, attempt.launch)
        ledger.review(now, now, ended=False)
    return Report(
        job=attempt.job.key,
        name=attempt.name,
        attempt=attempt.job.attempt,
        ranks_seen=len(attempt.job.ranks),
        operations=sum(rank.operations for rank in attempt.job.ranks.values()),
        started_at=moment(0),
        ended_at=moment(now),
        diagnoses=sorted(ledger.diagnoses, key=lambda diagnosis: diagnosis.state == "open")[::-1],
    )


def print_report(report: Report, steps: int) -> None:
    print(
        f"{report.job}: {report.ranks_seen} ranks, {steps} steps, {report.operations:,} operations, "
        f"{report.ended_at.timestamp():.0f} s. A trace has no hosts and no sizes, so any size below is made up."
    )
    if all(diagnosis.state != "open" for diagnosis in report.diagnoses):
        print("No diagnosis was open when the trace ended.")
    for diagnosis in report.diagnoses:
        found = f"found at {diagnosis.detected_at.timestamp():.0f} s"
        if diagnosis.resolved_at is None:
            print(f"\nOpen when the trace ended ({found}):")
        else:
            print(f"\nEarlier ({found}, over at {diagnosis.resolved_at.timestamp():.0f} s):")
        path = (f"\n  {'' if place else 'Path:':<9}{plain(line)}" for place, line in enumerate(diagnosis.path))
        show(Text.assemble(verdict(diagnosis.model_dump(mode="json")), *path), sys.stdout)


def main(arguments: list[str] | None = None) -> int:
    limits = (
        f"Limits: {reading.MOST_ROWS:,} rows, {reading.MAX_RANKS:,} ranks, {reading.MOST_SECONDS:,} s of steps, and "
        f"{reading.MOST_RANK_SECONDS:,} ranks times seconds."
    )
    parser = argparse.ArgumentParser(description=__doc__, epilog=limits)
    parser.add_argument("file", metavar="FILE", type=Path)
    parser.add_argument("--json", action="store_true", help="print the report object")
    parser.add_argument("--as-traced", action="store_true", help="do not add the waits that traces have no rows for")
    options = parser.parse_args(arguments)
    try:
        rows, notes = reading.read(options.file)
    except (reading.BadTrace, OSError) as error:
        print(plain(f"Cannot replay {options.file}: {error}."), file=sys.stderr)
        return 2
    rows, additions = (rows, []) if options.as_traced else untraced.with_loss_waits(rows)
    for note in notes + additions:
        print(plain(note), file=sys.stderr)
    report = replay(plain(options.file.stem), probe.rings(rows))
    if options.json:
        print(report.model_dump_json(indent=2))
    else:
        print_report(report, int(rows["step"].max()) + 1)
    return 0


if __name__ == "__main__":
    sys.exit(main())
