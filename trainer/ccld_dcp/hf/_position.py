"""The file in a checkpoint that says which samples the training has seen."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import TrainerError

_FILE = "ccld_dcp_state.json"
_CURE = "To begin its epoch again, set ignore_data_skip=True."


class Epoch(NamedTuple):
    number: int
    steps_before: int
    steps: int | None  # unknown in a stream

    def next_after(self, steps: int) -> tuple[int, int]:
        """Return the epoch of the step that follows `steps` in all, and how many of that epoch's are done."""
        done = steps - self.steps_before
        return (self.number + 1, 0) if done == self.steps else (self.number, done)


def save_position(folder: Path, order: dict[str, Any], epoch: int, done: int, run: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _FILE).write_text(json.dumps({"order": order, "epoch": epoch, "steps_in_epoch": done, "run": run}))


def load_position(folder: Path, order: dict[str, Any]) -> tuple[int, int, dict[str, Any]]:
    """Return the epoch, its finished steps and the run's state. The checkpoint must have the settings `order`."""
    try:
        saved = json.loads((folder / _FILE).read_text())
        changed = [f"{name}={saved['order'][name]}" for name in order if saved["order"][name] != order[name]]
        position = int(saved["epoch"]), int(saved["steps_in_epoch"]), dict(saved["run"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise TrainerError(
            f"Could not read {folder / _FILE}, which says what samples the checkpoint has seen ({error!r}). {_CURE}"
        ) from None
    if changed:
        raise TrainerError(f"The checkpoint was trained with {', '.join(changed)}, and so in other steps. {_CURE}")
    return position
