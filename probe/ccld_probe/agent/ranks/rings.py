"""Finds and reads the rings in a directory, limits what each user's rings can cost, and removes old files."""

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

from ..exits import Exits
from ..ring.directory import Directory, Entry
from ..ring.reader import BadRing, UnfinishedRing
from ..tally import Tally
from .rank import Rank

_log = logging.getLogger("ccld.agent")

# Each ring holds a descriptor, of the 1,024 that a process usually has.
MAX_RINGS = 512
# Counted only while connected, so that an analyzer that has just restarted can still learn why a job died.
DEAD_RING_KEPT_S = 600.0
# A second agent, such as that of a `ccld run` which is still starting, has this long to open a short job's ring.
CLEAN_RING_KEPT_S = 3.0
# Limits for each user, so that one user's files cannot delay another's. Eight busy ranks take 0.02 s.
_OPENED_PER_LISTING = 128
_CPU_PER_READ_S = 0.2
# Room for 21 rings with full tables, or 128 ranks with 60 communicators and 500 peers each.
_MAX_PEERS, _PEERS_PER_COMMUNICATOR = 1 << 17, 8
# Skipped files are checked this often, or sooner while they are new. Beyond the max, further ones are neither tracked
# nor removed until some of the others are gone.
_RECHECK_EVERY_S = 10.0
_MAX_SKIPPED_FILES = 16384
_WARNINGS_PER_HOUR = 50


@dataclass(slots=True)
class _SkippedFile:
    """A *.ring file that the agent is not reading: it is invalid, unfinished, over a limit or another run's."""

    found_at: float
    listing: int  # the number of the latest listing that included it
    check_at: float
    locked_at: float
    refused: bool = False  # never to be opened again
    warned: bool = False


class Rings:
    """The ranks whose rings are in a directory, or with `run` only those that one `ccld run` started."""

    def __init__(
        self, path: Path, run: str | None = None, exits: Exits | None = None, tally: Tally | None = None
    ) -> None:
        self.path, self._exits, self._tally = path, exits, tally or Tally()
        self._run = None if run is None else run_digest(run)
        self._directory = Directory(path)
        self._ranks: dict[Entry, Rank] = {}  # the least recently read comes first
        self._skipped: dict[Entry, _SkippedFile] = {}
        self._warned_at: list[float] = []
        self._warned_of_user = False
        self.listed = True  # whether the latest attempt to list the directory succeeded
        self.disconnected_at = -math.inf  # when the agent last had no analyzer
        self._saw_ranks = False
        self._unreadable: Exception | None = None
        # `ccld run` may get only one read to find its ranks, so its own user's files have no limits.
        self._unlimited_user = None if run is None else os.geteuid()

    def read(self, now: float) -> list[Rank]:
        self._discover(now)
        spent_s: dict[int, float] = defaultdict(float)
        for entry, rank in list(self._ranks.items()):
            rank.skipped = spent_s[rank.ring.owner] > _CPU_PER_READ_S and rank.ring.owner != self._unlimited_user
            if not rank.skipped:
                began_s = time.thread_time()
                self._read(entry, now)
                spent_s[rank.ring.owner] += time.thread_time() - began_s
        self._reject_false_run_claims(now)
        self._limit_rows(now)
        self._count(now)
        self._saw_ranks |= bool(self._ranks)
        return list(self._ranks.values())

    def needs_read(self, now: float) -> bool:
        """Return whether a ring has appeared, or a rank has died or timed out, since the last read."""
        self._discover(now)
        changed = False
        for rank in self._ranks.values():
            with contextlib.suppress(BadRing, OSError):  # the next read says why
                changed |= not rank.skipped and rank.needs_read(now)
        return changed

    def remove_clean(self, delivered: Set[int], now: float) -> None:
        """Remove the rings of ranks whose clean exit the analyzer has confirmed. Keep their state for a new one."""
        for entry, rank in self._ranks.items():
            due = rank.process in delivered and not rank.ring.closed and now - rank.found_at >= CLEAN_RING_KEPT_S
            if due and rank.exited_cleanly:
                self._directory.remove(entry, rank.ring.file)
                rank.close_if_unlinked()

    def warn_if_shut_out(self) -> None:
        """Warn if a `ccld run` saw no rank and could not open some ring, which may have been its own."""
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
            rank.close_if_unlinked()
        except (BadRing, OSError) as error:
            self._skip(entry, now, error)
        except Exception as error:
            _log.exception("Reading %r failed. Please report this.", str(self.path / entry.name))
            self._skip(entry, now, error)
        else:
            lost = rank.ring.dropped - dropped
            self._tally.records += rank.ring.next_record - passed - lost
            self._tally.dropped_records += lost
            expired = now - max(rank.liveness_at, rank.found_at, self.disconnected_at) > DEAD_RING_KEPT_S
            if rank.dead and (expired or rank.is_helper):
                self._remove(entry, now)

    def _count(self, began_at: float) -> None:
        tally, deaths = self._tally, [rank.dead for rank in self._ranks.values() if not rank.ring.closed]
        tally.live_rings, tally.dead_rings = deaths.count(False), deaths.count(True)
        tally.refused_rings = sum(skipped.warned for skipped in self._skipped.values())
        tally.read_at = time.monotonic()
        tally.reads, tally.read_s = tally.reads + 1, tally.read_s + tally.read_at - began_at

    def _reject_false_run_claims(self, now: float) -> None:
        """Give each run id to the first user who claims it, so that another user cannot get that run stopped."""
        named = [(entry, rank, rank.identity) for entry, rank in self._ranks.items() if rank.identity is not None]
        claims: dict[str, dict[int, tuple[bool, float]]] = defaultdict(dict)
        for _, rank, identity in named:
            claim, known = (rank.ring.owner != self._unlimited_user, rank.run_seen_at), claims[identity.run]
            known[rank.ring.owner] = min(claim, known.get(rank.ring.owner, claim))
        for entry, rank, identity in named:
            if identity.run and claims[identity.run][rank.ring.owner] > min(claims[identity.run].values()):
                if identity.run == self._run and not self._warned_of_user:
                    self._warned_of_user = True
                    _log.warning(
                        "some ranks are not watched, because they run as uid %d and the first ranks did not. Give each "
                        "user's command a `ccld run` of its own.",
                        rank.ring.owner,
                    )
                identity.run = ""
            if self._run not in (None, identity.run):
                self._skip(entry, now)

    def _limit_rows(self, now: float) -> None:
        rows: Counter[int] = Counter()
        for entry, rank in sorted(self._ranks.items(), key=lambda item: (item[1].dead, item[1].found_at)):
            rows[rank.ring.owner] += len(rank.peers) + _PEERS_PER_COMMUNICATOR * len(rank.communicators)
            if rows[rank.ring.owner] > _MAX_PEERS:
                self._skip(entry, now, BadRing("its user's rings have too many communicators and peers"))

    def _discover(self, now: float) -> None:
        listing = self._directory.listings
        try:
            entries, self.listed = self._directory.list_next(), True
        except OSError as error:
            if self.listed and not isinstance(error, FileNotFoundError):
                self._warn(self.path, error, now)
            self.listed = False
            return
        if listing != self._directory.listings:
            self._skipped = {entry: skipped for entry, skipped in self._skipped.items() if skipped.listing == listing}
        opened: Counter[int] = Counter()
        # A ring that is unlinked under a live rank is still read, through its descriptor.
        for entry in sorted(set(entries) - self._ranks.keys()):
            if skipped := self._skipped.get(entry):
                skipped.listing = self._directory.listings
                if now < skipped.check_at:
                    continue
            with contextlib.suppress(OSError):  # it has gone
                owner = self._directory.status(entry).st_uid
                opened[owner] += 1
                if opened[owner] <= _OPENED_PER_LISTING or owner == self._unlimited_user:
                    self._check(entry, now)

    def _check(self, entry: Entry, now: float) -> None:
        skipped = self._skipped.get(entry)
        if not (skipped and skipped.refused):
            try:
                if self._admit(entry, now):
                    return
                self._skip(entry, now, permanently=False)
            except UnfinishedRing:
                self._skip(entry, now, permanently=False)
            except PermissionError:
                self._unreadable = OSError(
                    "only its owner and root can read a ring. Run `ccld agent` as root, with CAP_DAC_READ_SEARCH"
                )
                self._skip(entry, now, self._unreadable, permanently=False)
            except (BadRing, OSError) as error:
                # The agent may be short of descriptors.
                self._skip(entry, now, error, permanently=isinstance(error, BadRing))
        if skipped is not None:
            skipped.check_at = now + min((now - skipped.found_at) / 2, _RECHECK_EVERY_S)
            if self._directory.may_be_locked(entry):
                skipped.locked_at = now
            elif now - skipped.locked_at > DEAD_RING_KEPT_S:
                self._directory.remove(entry)
                skipped.locked_at = now  # the removal fails for another user's file

    def _admit(self, entry: Entry, now: float) -> bool:
        ring = self._directory.open(entry)
        try:
            # Anybody may have hard-linked a ring. The inode of a closed ring may belong to a new file by now.
            is_new = all(rank.ring.closed or ring.file != rank.ring.file for rank in self._ranks.values())
            if is_new:
                self._make_room(ring.owner, now)
                self._ranks[entry] = Rank(ring, now, self._exits, own_agent=self._run is not None)
                self._skipped.pop(entry, None)
        finally:
            if entry not in self._ranks:
                ring.close()
        return entry in self._ranks

    def _make_room(self, owner: int, now: float) -> None:
        """At the limit of rings, drop one of the user who has the most. Raise OSError if none can be dropped."""
        if len(self._ranks) < MAX_RINGS:
            return
        counts = Counter(rank.ring.owner for rank in self._ranks.values())
        largest = max(counts, key=lambda user: counts[user] + 1.5 * (user == owner))
        theirs = {entry: rank for entry, rank in self._ranks.items() if rank.ring.owner == largest}
        crowded = OSError(f"the directory has more than {MAX_RINGS} rings, and this one's user has the most")
        if dead := [entry for entry, rank in theirs.items() if rank.dead]:
            oldest = min(dead, key=lambda entry: (not theirs[entry].exited_cleanly, theirs[entry].liveness_at))
            self._remove(oldest, now)
        elif largest != owner:
            self._skip(max(theirs, key=lambda entry: theirs[entry].found_at), now, crowded, permanently=False)
        else:
            raise crowded

    def _remove(self, entry: Entry, now: float) -> None:
        if not (ring := self._ranks[entry].ring).closed:
            self._directory.remove(entry, ring.file)
        self._skip(entry, now)

    def _skip(self, entry: Entry, now: float, error: Exception | None = None, *, permanently: bool = True) -> None:
        skipped = self._skipped.get(entry) or _SkippedFile(now, self._directory.listings, now, now)
        skipped.refused = permanently
        if rank := self._ranks.pop(entry, None):
            rank.ring.close()
        # Always remember a ring that was being read, or it would be found and read again.
        if rank or len(self._skipped) < _MAX_SKIPPED_FILES:
            self._skipped[entry] = skipped
        if error is not None and not skipped.warned:
            skipped.warned = True
            self._warn(self.path / entry.name, error, now)

    def _warn(self, path: Path, error: Exception, now: float) -> None:
        self._warned_at = [at for at in self._warned_at if now - at < 3600]
        if self._run is None and len(self._warned_at) < _WARNINGS_PER_HOUR:
            self._warned_at.append(now)
            last = " Further warnings are suppressed." if len(self._warned_at) == _WARNINGS_PER_HOUR else ""
            _log.warning("Not reading %r: %s.%s", str(path), getattr(error, "strerror", None) or error, last)
