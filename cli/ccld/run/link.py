"""The one-byte messages that the parent and the watcher send each other over their socket."""

import enum

# From the parent, when the job has ended.
JOB_SUCCEEDED, JOB_FAILED = b"0", b"1"


class StopState(bytes, enum.Enum):
    """How far `--on-hang stop` has got. The watcher sends this to the parent, which chooses the exit status by it."""

    NONE = b"n"
    ORDERED = b"o"  # the analyzer has asked for a stop, and may still cancel it
    STOPPING = b"s"
