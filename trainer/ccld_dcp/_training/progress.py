"""A run's position in its data, which a checkpoint must hold for training to resume with the same steps."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .._errors import TrainerError

VERSION = 2  # it adds a stream's fields; a state without them is written as version 1
STREAM = "stream "  # `Progress.data` of a stream starts with this
_OF_STREAMS = ("place", "digest", "mark", "demands")


@dataclass(frozen=True)
class Progress:
    steps: int = 0  # over all epochs
    # The other fields describe the latest epoch. Steps that were only prefetched do not count as done.
    seed: int = 0
    epoch: int = 0
    tokens_per_step: int = 0
    data: str = ""  # a digest of the samples' lengths, or of a stream's first step; empty before the first epoch
    done: int = 0
    total: int = 0  # for a stream, one more than `done` until its last step
    # A stream's `Bookmark`, and the `Demands` that its profile has grown to.
    place: int = 0
    digest: str = ""
    mark: str = ""
    demands: str = ""

    def saved(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        if self.place:
            return {"version": VERSION, **fields}
        return {"version": 1, **{name: value for name, value in fields.items() if name not in _OF_STREAMS}}

    def at(self, done: int) -> "Progress":
        return dataclasses.replace(self, steps=self.steps + done - self.done, done=done)

    def resumed_in(self, fresh: "Progress") -> "Progress | None":
        """Return where to resume in the epoch that `fresh` starts, or None if this saved state is past that epoch."""
        if not self.data:
            return fresh
        if fresh.epoch < self.epoch:
            return None
        differing = [
            name for name in ("epoch", "seed", "tokens_per_step", "data") if getattr(self, name) != getattr(fresh, name)
        ]
        if not differing:
            return self
        if self.done == self.total:
            return fresh
        data = "another stream" if self.data.startswith(STREAM) else "other sample lengths"
        what = data if differing[0] == "data" else f"{differing[0]}={getattr(self, differing[0])}"
        raise TrainerError(
            f"The loaded state was saved after {self.done}{'' if self.place else f' of {self.total}'} steps, "
            f"with {what}. Finish that epoch as it began, or some samples would be used twice and others never."
        )


def restore(state: Any) -> Progress:
    if not isinstance(state, Mapping) or type(state.get("version")) is not int:
        raise TrainerError("This is not what run.state_dict() returns: it has no version.")
    if state["version"] > VERSION:
        raise TrainerError(f"The state has version {state['version']}, and this release reads {VERSION}. Upgrade ccld.")
    unsaved = _OF_STREAMS if state["version"] == 1 else ()
    fresh = {name: blank for name, blank in dataclasses.asdict(Progress()).items() if name not in unsaved}
    if bad := [name for name, blank in fresh.items() if type(state.get(name)) is not type(blank)]:
        raise TrainerError(f"The state is damaged: {', '.join(bad)} missing or of the wrong type.")
    progress = Progress(**{name: state[name] for name in fresh})
    if not 0 <= progress.done <= min(progress.total, progress.steps):
        raise TrainerError(f"The state is damaged: it is at step {progress.done} of {progress.total}.")
    return progress
