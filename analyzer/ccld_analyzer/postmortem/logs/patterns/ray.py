"""Ray's suffix for a line that it printed in place of the lines of several workers."""

from ..facts import Deduplicated
from ..pattern import LogPattern

PATTERNS = (
    LogPattern(
        b"x across cluster]",
        r"(?:(?P<traceback>\[rank\d+\]: [\w.]+Error)|WorkNCCL|last completed).*\[repeated \d+x across",
        lambda match, line, timeline: timeline.note(Deduplicated(bool(match["traceback"]))),
        ("WorkNCCL(SeqNum=412) ran for 600012 milliseconds before timing out. [repeated 7x across cluster]",),
    ),
)
