"""mpirun's lines on processes that failed."""

from ..pattern import EXIT_KEYWORD, LogPattern, launcher_says

PATTERNS = (
    LogPattern(
        EXIT_KEYWORD,
        r"(?:process rank \d+ with PID \d+ on node \S+ )?exited on signal \d+.*"
        r"|one or more processes exited with non-zero status",
        launcher_says,
        (
            "mpirun noticed that process rank 5 with PID 4321 on node node-b exited on signal 9 (Killed).",
            "mpirun detected that one or more processes exited with non-zero status, thus causing",
        ),
    ),
)
