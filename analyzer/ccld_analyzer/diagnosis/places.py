"""Where in the code a quiet rank is, from its stack."""

from functools import lru_cache
from typing import NamedTuple

from ..schema.stacks import function_and_file, user_frames, waiting_threads
from ..state.answers import Examination

# Every review asks again, and the ranks of a job share few stacks.
_STACKS_REMEMBERED = 1024
DATA_LOADER = "its DataLoader"
_DATA_LOADERS = ("torch/utils/data/dataloader.py", "torchdata/stateful_dataloader/stateful_dataloader.py")
_FETCHING = ("__next__", "_next_data", "_reset")


class Place(NamedTuple):
    """Where a rank is. Each frame reads "function (file:line)", and each tuple starts with the innermost frame."""

    frame: str  # the user's frame that is stuck, in whichever thread or worker; or the innermost, if none is the user's
    chain: tuple[str, ...]  # the training thread's user frames, or all if it has none: the same at each visit
    frames: tuple[str, ...]  # all of the training thread's frames
    awaited: tuple[str, ...]  # all frames of the threads and processes that it waits for
    waits_for: str  # such as "its DataLoader" or "thread uploader"; or empty


def place_of(examination: Examination | None) -> Place | None:
    """Return where an examined rank is, or None if there is no stack."""
    return _place(examination.stack) if examination and examination.stack else None


@lru_cache(_STACKS_REMEMBERED)
def _place(stack: tuple[str, ...]) -> Place | None:
    training, *others = waiting_threads(stack)
    if not training.frames:
        return None
    chain = user_frames(training.frames)
    awaited = tuple(frame for thread in reversed(others) for frame in thread.frames)
    stuck = next(filter(None, (user_frames(thread.frames) for thread in reversed(others))), chain)
    loading = any(map(_is_fetching, training.frames + awaited))
    waits_for = DATA_LOADER if loading else others[0].name if others else ""
    frame = (stuck or awaited or training.frames)[0]
    return Place(frame, chain or training.frames, training.frames, awaited, waits_for)


def _is_fetching(frame: str) -> bool:
    function, file = function_and_file(frame)
    return function in _FETCHING and file.endswith(_DATA_LOADERS)
