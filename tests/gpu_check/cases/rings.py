"""Reads a run's rings, as they were before the ranks destroyed their groups."""

import contextlib
from typing import Any, NamedTuple

from runs import Run


class Ring(NamedTuple):
    followed: Any  # the hook's communicators
    observed: Any  # the plugin's
    finished: Any
    links: Any

    def records(self, communicators: Any, name: str | None = None) -> Any:
        """Return the finished operations of these communicators, or of the one with this name."""
        numbers = [row["number"] for row in communicators if name in (None, name_of(row))]
        return self.finished[[number in numbers for number in self.finished["communicator"]]]


def name_of(communicator: Any) -> str:
    return communicator["name"].partition(b"\0")[0].decode()


def trusted(records: Any) -> Any:
    from ccld_proto.codes import UNTIMED

    return records[records["flags"] & UNTIMED == 0]


def read(run: Run) -> list[Ring]:
    """Return the rings by rank. ccld can be imported only once it is installed."""
    from ccld_probe.agent.ring import reader
    from ccld_probe.agent.ring.layout import RECORD_FINISH
    from ccld_proto.codes import COMMUNICATOR_FOLLOWED

    rings = {}
    for path in run.folder.glob("*.ring"):
        with contextlib.closing(reader.Ring(path)) as ring:
            header = ring.header()
            records, communicators = ring.new_records(header, last_time=True), ring.communicators(header)
            followed = communicators["flags"] & COMMUNICATOR_FOLLOWED != 0
            finished = records[records["kind"] == RECORD_FINISH]
            rings[int(header["rank"])] = Ring(communicators[followed], communicators[~followed], finished, ring.links())
    assert sorted(rings) == [0, 1], f"logs/{run.folder.name} has the rings of ranks {sorted(rings)}"
    return [rings[0], rings[1]]
