"""Finds rings as they appear, shares the agent among their owners, and removes files that are long let go."""

import contextlib
import logging
import math
import os
import time
from collections import Counter, defaultdict
from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path

from ccld_proto.runs import run_digest

from ._dead_rings import exited_cleanly, free_if_unlinked
from ._directory import Directory, Entry
from ._exits import Exits
from ._rank import Rank
from ._ring import BadRing, UnfinishedRing
from ._tally import Tally

_log = logging.getLogger("ccld.agent")

# Each ring holds a descriptor, of the 1,024 that a process usually has.
MOST_RINGS = 512
# Counted while the analyzer is there: long enough for one that has just come back to learn why a job died.
DEAD_RING_KEPT_S = 600.0
# A second agent, such as that of a `ccld run` which is still starting, has this long to open a short job's ring.
CLEAN_RING_KEPT_S = 3.0
# What one user's files may cost, so that they cannot delay another's. Eight busy ranks take a tenth of this time.
_OPENED_PER_LOOK = 128
_CPU_PER_READ_S = 0.2
# Room for 21 rings with full tables, or 128 ranks with 60 communicators and 500 peers each.
_MOST_PEERS, _PEERS_PER_COMMUNICATOR = 1 << 17, 8
# Files that are not being read are looked at this often, or sooner while they are new. Past so many, the rest are
# neither remembered nor removed until those have gone.
_STRAY_LOOK_EVERY_S = 10.0
_MOST_STRAYS = 16384
_WARNINGS_PER_HOUR = 50


@dataclass(slots=True)
class _Stray:
    """A file that is named like a ring, and is not being read."""

    found_at: float
    lap: int  # the latest listing that had it
    look_at: float
    held_at: float
    refused: bool = False  # for good
    warned: bool = False


class Rings:
    """The ranks whose rings are in a directory, or with `run` only those that one `ccld run` started."""

    def __init__(
        self, path: Path, run: str | None = None, exits: Exits | None = None, tally: Tally | None = None
    ) -> None:
        self.path, self._exits, self._tally = path, exits, tally or Tally()
        self._run = None if run is None else run_digest(run)
        self._directory = Directory(path)
        self._ranks: dict[Entry, Rank] = {}  # the longest unread first
        self._strays: dict[Entry, _Stray] = {}
        self._warned_at: list[float] = []
        self._warned_of_user = False
        self._unlisted = False
        self.unheard_at = -math.inf  # when the agent last had no analyzer to tell
        self._saw_ranks = False
        self._unreadable: Exception | None = None
        # `ccld run` may have only one read in which to find its ranks, so its own user's files are not rationed.
        self._favoured = None if run is None else os.geteuid()

    @property
    def listed(self) -> bool:
        """Whether the directory could be read, at the latest look."""
        return not self._unlisted

    def read(self, now: float) -> list[Rank]:
        self._discover(now)
        spent_s: dict[int, float] = defaultdict(float)
        for entry, rank in list(self._ranks.items()):
            rank.skipped = spent_s[rank.ring.owner] > _CPU_PER_READ_S and rank.ring.owner != self._favoured
            if not rank.skipped:
                began_s = time.thread_time()
                self._read(entry, now)
                spent_s[rank.ring.owner] += time.thread_time() - began_s
        self._disown_runs(now)
        self._limit_rows(now)
        self._count(now)
        self._saw_ranks |= bool(self._ranks)
        return list(self._ranks.values())

    def glance(self, now: float) -> bool:
        """Whether a rank has died, or a ring has appeared, since the last read."""
        self._discover(now)
        news = False
        for rank in self._ranks.values():
            with contextlib.suppress(BadRing, OSError):  # the next read says why
                news |= not rank.skipped and rank.glance(now)
        return news

    def remove_clean(self, delivered: Set[int], now: float) -> None:
        """Remove the files of these processes if they exited cleanly. The ranks stay, for an analyzer that restarts."""
        for entry, rank in self._ranks.items():
            due = rank.process in delivered and not rank.ring.closed and now - rank.found_at >= CLEAN_RING_KEPT_S
            if due and exited_cleanly(rank):
                self._directory.remove(entry, rank.ring.file)
                free_if_unlinked(rank)

    def warn_if_shut_out(self) -> None:
        """Tell a `ccld run` that saw no rank about rings that it could not open, which may have been its own."""
        if self._run is not None and self._unreadable and not self._saw_ranks:
            _log.warning("no rank was seen, and a ring in %s could not be read: %s.", self.path, self._unreadable)

    def close(self, *, remove_dead: bool = False) -> None:
        while self._ranks:
            entry, rank = self._ranks.popitem()
            if remove_dead and rank.dead and rank.identity is not None and not rank.ring.closed:
                self._directory.remove(entry, rank.ring.file)
            rank.ring.close()
        self._directory.close()

    def _read(self, entry: Entry, now: float) -> None:
        rank = self._ranks[entry] = self._ranks.pop(entry)
        passed, dropped = rank.ring.next_record, rank.ring.dropped
        try:
            rank.read(now)
            free_if_unlinked(rank)
        except (BadRing, OSError) as error:
            self._pass_over(entry, now, error)
        except Exception as error:
            _log.exception("Reading %r failed. Please report this.", str(self.path / entry.name))
            self._pass_over(entry, now, error)
        else:
            lost = rank.ring.dropped - dropped
            self._tally.records += rank.ring.next_record - passed - lost
            self._tally.dropped_records += lost
            if rank.dead and now - max(rank.liveness_at, rank.found_at, self.unheard_at) > DEAD_RING_KEPT_S:
                self._remove(entry, now)

    def _count(self, began_at: float) -> None:
        tally, deaths = self._tally, [rank.dead for rank in self._ranks.values() if not rank.ring.closed]
        tally.live_rings, tally.dead_rings = deaths.count(False), deaths.count(True)
        tally.refused_rings = sum(stray.warned for stray in self._strays.values())
        tally.read_at = time.monotonic()
        tally.reads, tally.read_s = tally.reads + 1, tally.read_s + tally.read_at - began_at

    def _disown_runs(self, now: float) -> None:
        """Leave a run to the first user who names it. Another user's job must not get that run stopped."""
        named = [(entry, rank, rank.identity) for entry, rank in self._ranks.items() if rank.identity is not None]
        claims: dict[str, dict[int, tuple[bool, float]]] = defaultdict(dict)
        for _, rank, identity in named:
            claim, known = (rank.ring.owner != self._favoured, rank.run_seen_at), claims[identity.run]
            known[rank.ring.owner] = min(claim, known.get(rank.ring.owner, claim))
        for entry, rank, identity in named:
            if identity.run and claims[identity.run][rank.ring.owner] > min(claims[identity.run].values()):
                if identity.run == self._run and not self._warned_of_user:
                    self._warned_of_user = True
                    _log.warning(
                        "some ranks run as uid %d and earlier ones did not, so they are not watched. Give each "
                        "user's command a `ccld run` of its own.",
                        rank.ring.owner,
                    )
                identity.run = ""
            if self._run not in (None, identity.run):
                self._pass_over(entry, now)

    def _limit_rows(self, now: float) -> None:
        rows: Counter[int] = Counter()
        for entry, rank in sorted(self._ranks.items(), key=lambda item: (item[1].dead, item[1].found_at)):
            rows[rank.ring.owner] += len(rank.peers) + _PEERS_PER_COMMUNICATOR * len(rank.communicators)
            if rows[rank.ring.owner] > _MOST_PEERS:
                self._pass_over(entry, now, BadRing("its user's rings have too many communicators and peers"))

    def _discover(self, now: float) -> None:
        lap = self._directory.laps
        try:
            entries, self._unlisted = self._directory.look(), False
        except OSError as error:
            if not self._unlisted and not isinstance(error, FileNotFoundError):
                self._warn(self.path, error, now)
            self._unlisted = True
            return
        if lap != self._directory.laps:
            self._strays = {entry: stray for entry, stray in self._strays.items() if stray.lap == lap}
        opened: Counter[int] = Counter()
        # A ring that is unlinked under a live rank is still read, through its descriptor.
        for entry in sorted(set(entries) - self._ranks.keys()):
            if stray := self._strays.get(entry):
                stray.lap = self._directory.laps
                if now < stray.look_at:
                    continue
            with contextlib.suppress(OSError):  # it has gone
                owner = self._directory.status(entry).st_uid
                opened[owner] += 1
                if opened[owner] <= _OPENED_PER_LOOK or owner == self._favoured:
                    self._look_at(entry, now)

    def _look_at(self, entry: Entry, now: float) -> None:
        stray = self._strays.get(entry)
        if not (stray and stray.refused):
            try:
                if self._admit(entry, now):
                    return
                self._pass_over(entry, now, for_good=False)
            except UnfinishedRing:
                self._pass_over(entry, now, for_good=False)
            except PermissionError:
                self._unreadable = OSError(
                    "a ring is closed to all but its owner and root. Run `ccld agent` as root, with CAP_DAC_READ_SEARCH"
                )
                self._pass_over(entry, now, self._unreadable, for_good=False)
            except (BadRing, OSError) as error:
                # The agent may be short of descriptors.
                self._pass_over(entry, now, error, for_good=isinstance(error, BadRing))
        if stray is not None:
            stray.look_at = now + min((now - stray.found_at) / 2, _STRAY_LOOK_EVERY_S)
            if self._directory.may_be_held(entry):
                stray.held_at = now
            elif now - stray.held_at > DEAD_RING_KEPT_S:
                self._directory.remove(entry)
                stray.held_at = now  # the name may stay, if it is another user's

    def _admit(self, entry: Entry, now: float) -> bool:
        ring = self._directory.open(entry)
        try:
            # Anybody may have given a ring a second name. A closed one's inode may be a new file's by now.
            is_new = all(rank.ring.closed or ring.file != rank.ring.file for rank in self._ranks.values())
            if is_new and self._make_room(ring.owner, now):
                self._ranks[entry] = Rank(ring, now, self._exits, own_agent=self._run is not None)
                self._strays.pop(entry, None)
        finally:
            if entry not in self._ranks:
                ring.close()
        return entry in self._ranks

    def _make_room(self, owner: int, now: float) -> bool:
        """At the cost of the user who has most."""
        if len(self._ranks) < MOST_RINGS:
            return True
        counts = Counter(rank.ring.owner for rank in self._ranks.values())
        largest = max(counts, key=lambda user: counts[user] + 1.5 * (user == owner))
        theirs = {entry: rank for entry, rank in self._ranks.items() if rank.ring.owner == largest}
        crowded = OSError(f"the directory has more than {MOST_RINGS} rings, and this one's user has the most")
        if dead := [entry for entry, rank in theirs.items() if rank.dead]:
            least = min(dead, key=lambda entry: (not exited_cleanly(theirs[entry]), theirs[entry].liveness_at))
            self._remove(least, now)
        elif largest != owner:
            self._pass_over(max(theirs, key=lambda entry: theirs[entry].found_at), now, crowded, for_good=False)
        else:
            raise crowded
        return True

    def _remove(self, entry: Entry, now: float) -> None:
        if not (ring := self._ranks[entry].ring).closed:
            self._directory.remove(entry, ring.file)
        self._pass_over(entry, now)

    def _pass_over(self, entry: Entry, now: float, error: Exception | None = None, *, for_good: bool = True) -> None:
        stray = self._strays.get(entry) or _Stray(now, self._directory.laps, now, now)
        stray.refused = for_good
        if rank := self._ranks.pop(entry, None):
            rank.ring.close()
        # A ring that was being read is always remembered, or it would be found and read again.
        if rank or len(self._strays) < _MOST_STRAYS:
            self._strays[entry] = stray
        if error is not None and not stray.warned:
            stray.warned = True
            self._warn(self.path / entry.name, error, now)

    def _warn(self, path: Path, error: Exception, now: float) -> None:
        self._warned_at = [at for at in self._warned_at if now - at < 3600]
        if self._run is None and len(self._warned_at) < _WARNINGS_PER_HOUR:
            self._warned_at.append(now)
            last = " No more such warnings for now." if len(self._warned_at) == _WARNINGS_PER_HOUR else ""
            _log.warning("Not reading %r: %s.%s", str(path), getattr(error, "strerror", None) or error, last)
