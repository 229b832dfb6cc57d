"""The DeepSpeed launcher's line on a process that failed."""

from ..pattern import EXIT_KEYWORD, LogPattern, launcher_says

PATTERNS = (
    LogPattern(
        EXIT_KEYWORD,
        r"exits with return code = -?[1-9]\d*",
        launcher_says,
        ("[ERROR] [launch.py:325:sigkill_handler] ['python', 'train.py'] exits with return code = -11",),
    ),
)
