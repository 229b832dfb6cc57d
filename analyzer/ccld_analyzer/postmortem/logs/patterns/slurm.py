"""The lines of srun and slurmstepd on failed tasks and cancelled jobs. A task may be a whole host, not one rank."""

import re

from ..pattern import ERROR_KEYWORD, LogPattern, launcher_says
from ..scan import Line
from ..timeline import Timeline


def _cancelled(match: re.Match[str], line: Line, timeline: Timeline) -> None:
    timeline.cancelled = True
    if match["failure"]:
        launcher_says(match, line, timeline)


PATTERNS = (
    LogPattern(
        b" CANCELLED AT ",
        r"\*\*\* (?:JOB|STEP) \S+ (?:ON \S+ )?CANCELLED AT (?P<failure>\S+ DUE TO NODE FAILURE.*)?",
        _cancelled,
        (
            "slurmstepd: error: *** JOB 8841 ON node-a CANCELLED AT 2026-03-09T10:15:02 DUE TO TIME LIMIT ***",
            "slurmstepd: error: *** JOB 8841 ON node-a CANCELLED AT 2026-03-09T10:15:02 DUE TO NODE FAILURE, SEE ***",
        ),
    ),
    LogPattern(
        ERROR_KEYWORD,
        r"srun: error: (?:\S+ tasks? [\d,-]+: (?P<kind>Killed|Out Of Memory|Segmentation fault|Bus error"
        r"|Aborted|Illegal instruction|Floating point exception|Exited with exit code)|Node failure).*",
        launcher_says,
        ("srun: error: node-b: task 3: Out Of Memory", "srun: error: node-b: task 5: Exited with exit code 1"),
    ),
    LogPattern(
        ERROR_KEYWORD,
        r"Detected \d+ oom[-_]kill event.*",
        launcher_says,
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=8841.0. Some of the step tasks have been OOM Killed",),
    ),
)
