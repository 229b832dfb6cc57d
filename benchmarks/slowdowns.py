"""Real slow and healthy jobs at default settings: is the verdict right, is it soon, and is anyone wronged?

Record on an idle machine. Scoring replays the recordings through the rules as they are now.

    .venv/bin/python benchmarks/slowdowns.py record scoring build/scoring
    .venv/bin/python benchmarks/slowdowns.py score build/scoring
"""

import argparse
import re
import sys
from pathlib import Path

# Ahead of this folder, where the name `slowdowns` is this file's.
from healthy_runs import healthy_runs
from slowdown_cases import fitting, scoring
from slowdown_runs import of_case, record_all
from slowdown_scores import judge, report

from support.slowdowns.recordings import load
from support.system import network

LISTS = {
    "fitting": lambda: [of_case(case) for case in fitting()],
    "scoring": lambda: [of_case(case) for case in scoring()],
    "healthy": healthy_runs,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    record = commands.add_parser("record", help="run a list of jobs, and write a file for each")
    record.add_argument("list", choices=LISTS)
    record.add_argument("--at-once", type=int, default=4, metavar="RUNS", help="the most light runs side by side")
    score = commands.add_parser("score", help="judge the verdicts on a folder of such files")
    score.add_argument("--live", action="store_true", help="those given at the time, in place of a replay")
    for command in (record, score):
        command.add_argument("folder", type=Path)
        command.add_argument("--only", default="", metavar="PATTERN", help="the runs whose names have this in them")
    options = parser.parse_args()
    try:
        wanted = re.compile(options.only).search
    except re.error as error:
        parser.error(f"--only takes a regular expression: {error}")

    if options.command == "score":
        if not (paths := [path for path in sorted(options.folder.glob("*.xz")) if wanted(path.stem)]):
            parser.error(f"there is nothing to score in {options.folder}")
        sys.exit(0 if report([judge(load(path), live=options.live) for path in paths]) else 1)

    runs = [run for run in LISTS[options.list]() if wanted(run.name)]
    if reason := network.unavailable():
        print(f"Jobs on a network are left out: {reason}", file=sys.stderr)
        runs = [run for run in runs if not run.network]
    if not runs or options.at_once < 1:
        parser.error("there is nothing to run")
    sys.exit(0 if record_all(runs, options.folder, options.at_once) else 1)


if __name__ == "__main__":
    main()
