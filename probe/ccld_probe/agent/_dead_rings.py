"""When a dead rank's file is no longer needed."""

from . import _ring_format as layout
from ._rank import Rank


def exited_cleanly(rank: Rank) -> bool:
    """A rank that ends by `os._exit` notes no ending, but may have destroyed its world in good order."""
    ending, departure = int(rank.header["ending"]), int(rank.header["departure"])
    exited = ending in (layout.ENDING_EXIT, layout.ENDING_EXIT_WITH_HANDLER)
    left = ending == layout.ENDING_NONE and departure == layout.DEPARTURE_ORDERLY
    failed = rank.header["exception"] or departure == layout.DEPARTURE_LET_DOWN or (rank.exit and rank.exit.status)
    return rank.dead and (exited or left) and not failed


def free_if_unlinked(rank: Rank) -> None:
    """An open file keeps its memory, also after a new rank has removed it to make room. A dead one has been read."""
    if rank.dead and not rank.ring.closed and rank.ring.is_unlinked():
        rank.ring.close()
