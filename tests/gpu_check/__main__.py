"""Checks ccld on a machine with one GPU and PyTorch. Exits with 0 if all passed, 1 if not, and 2 if it cannot run."""

import argparse
import os
import shutil
import signal
import sys
import time
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036
    print("gpu-check: ccld needs Python 3.11 or later. Choose another with PYTHON=.", file=sys.stderr)
    sys.exit(2)

import installation
from cases import CASES, Row
from machine import CannotRun, Machine, survey
from runs import Bench, OutOfTime

# With the last job's clean-up, that is under 8 minutes.
LIMIT_S = 450


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"all unless given: {', '.join(CASES)}")
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU with gloo")
    parser.add_argument("--limit", type=float, default=LIMIT_S, metavar="SECONDS", help="for all, default %(default)s")
    parser.add_argument("--env", action="append", default=[], metavar="NAME=VALUE", help="a variable for every job")
    parser.add_argument(
        "--prepare",
        metavar="X.Y",
        help=f"only download the wheels that an offline x86-64 machine with Python X.Y needs, to {installation.WHEELS}",
    )
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"no case is called {unknown[0]}. Choose from {', '.join(CASES)}.")
    if not all(setting.find("=") > 0 for setting in options.env):
        parser.error("--env needs NAME=VALUE.")
    return options


def table(machine: Machine, rows: list[tuple[str, Row]], took_s: float) -> str:
    lines = ["# gpu-check" if machine.gpu else "# gpu-check: a rehearsal on gloo, which shows nothing about a GPU", ""]
    lines += [f"- {name}: {value}" for name, value in machine.description.items()]
    lines += ["", "| Case | Check | Result | Seen |", "|---|---|---|---|"]
    lines += [f"| {case} | {check} | {result} | {seen.replace('|', '/')} |" for case, (check, result, seen) in rows]
    results = [row.result for _, row in rows]
    counts = ", ".join(f"{results.count(result)} {result}" for result in dict.fromkeys(results))
    return "\n".join([*lines, "", f"{counts}, in {took_s:.0f} s.", ""])


def check(options: argparse.Namespace) -> int:
    began = time.monotonic()
    machine = survey(rehearse=options.rehearse)
    installation.install()
    out = Path(os.environ.get("OUT") or installation.FOLDER)
    logs = installation.FOLDER / "logs"
    shutil.rmtree(logs, ignore_errors=True)
    logs.mkdir()
    out.mkdir(parents=True, exist_ok=True)
    bench = Bench(machine, logs, began + options.limit, dict(setting.split("=", 1) for setting in options.env))
    rows: list[tuple[str, Row]] = []

    def note(case: str, row: Row) -> None:
        rows.append((case, row))
        print(f"{time.monotonic() - began:4.0f} s  {row.result:8} {case}: {row.check}", file=sys.stderr, flush=True)

    for case in dict.fromkeys(options.cases or CASES):
        try:
            for row in CASES[case](bench):
                note(case, row)
        except OutOfTime:
            note(case, Row("it ran", "FAILED", "no time was left: run this case alone, or raise --limit"))
        except Exception as error:
            note(case, Row("it could be checked", "FAILED", repr(error)))
        finally:
            # After each case, because the machine may be taken away.
            text = table(machine, rows, time.monotonic() - began)
            (out / "gpu-check.md").write_text(text)
            archive = shutil.make_archive(str(out / "gpu-check-logs"), "gztar", logs.parent, logs.name)
    print(f"\n{text}\nThis table is in {out / 'gpu-check.md'}, and the logs are in {archive}.")
    return int(any(row.result == "FAILED" for _, row in rows))


def main() -> int:
    options = parse()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))  # which ends the running job on the way
    try:
        return installation.prepare(options.prepare) if options.prepare else check(options)
    except CannotRun as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        return 2


sys.exit(main())
