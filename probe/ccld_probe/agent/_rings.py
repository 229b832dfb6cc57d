"""Finds rings as they appear, and removes them some time after their ranks have died."""

import contextlib
import logging
import os
from pathlib import Path

from ._exits import Exits
from ._rank import Rank
from ._ring import BadRing, Ring, UnfinishedRing

_log = logging.getLogger("ccld.agent")

# Each live ring holds a descriptor, of the 1,024 that a process usually has.
MOST_RINGS = 512
# Long enough for an analyzer that was down when a job died to come back and learn why.
DEAD_RING_KEPT_S = 600.0


class Rings:
    """The ranks whose rings are in a directory, or with `run` only those that one `ccld run` started."""

    def __init__(self, path: Path, run: str | None = None, exits: Exits | None = None) -> None:
        self.path, self._run, self._exits = path, run, exits
        self._ranks: dict[str, Rank] = {}
        self._passed_over: set[str] = set()
        self._full = False

    def read(self, now: float) -> list[Rank]:
        self._discover(now)
        for name, rank in list(self._ranks.items()):
            try:
                rank.read(now)
            except (BadRing, OSError) as error:
                self._pass_over(name, error)
                continue
            if self._run is not None and rank.identity is not None and rank.identity.run != self._run:
                self._pass_over(name)
            elif rank.dead and now - max(rank.liveness_at, rank.found_at) > DEAD_RING_KEPT_S:
                self._remove(name)
        return list(self._ranks.values())

    def glance(self, now: float) -> bool:
        """Whether a rank has died, or a ring has appeared, since the last read."""
        self._discover(now)
        news = False
        for rank in self._ranks.values():
            with contextlib.suppress(BadRing, OSError):  # the next read says why
                news |= rank.glance(now)
        return news

    def close(self, *, remove_dead: bool = False) -> None:
        for name, rank in list(self._ranks.items()):
            if remove_dead and rank.dead and rank.identity is not None:
                self._remove(name)
            else:
                self._pass_over(name)

    def _discover(self, now: float) -> None:
        try:
            names = {name for name in os.listdir(self.path) if name.endswith(".ring")}
        except OSError:
            names = set()
        self._passed_over &= names
        # A ring that is unlinked under a live rank is still read, through its descriptor.
        for name in sorted(names - self._ranks.keys() - self._passed_over):
            if len(self._ranks) >= MOST_RINGS and not self._make_room():
                return
            try:
                self._ranks[name] = Rank(Ring(self.path / name), now, self._exits)
            except (UnfinishedRing, FileNotFoundError):
                continue
            except (BadRing, OSError) as error:
                self._pass_over(name, error)

    def _make_room(self) -> bool:
        dead = [name for name, rank in self._ranks.items() if rank.dead]
        if dead:
            self._remove(min(dead, key=lambda name: self._ranks[name].liveness_at))
        elif not self._full:
            _log.warning("%s holds more than %d live rings, so the rest are not read.", self.path, MOST_RINGS)
        self._full = not dead
        return bool(dead)

    def _remove(self, name: str) -> None:
        self._pass_over(name)
        with contextlib.suppress(OSError):  # another user's, in a sticky directory
            (self.path / name).unlink()

    def _pass_over(self, name: str, error: Exception | None = None) -> None:
        self._passed_over.add(name)
        if rank := self._ranks.pop(name, None):
            rank.ring.close()
        if error is not None and self._run is None:
            _log.warning("Not reading %r: %s.", str(self.path / name), getattr(error, "strerror", None) or error)
