"""Whose a watchdog's line is, and of which group. Two groups must never be taken for one."""

from collections import defaultdict

from .._evidence import WORLD, Call, Evidence, Group, Position
from ._facts import Counts, Failure, GroupTag, Membership
from ._processes import has_own_death

# As many operations as a host may have enqueued behind one that hangs.
_QUEUED = 1000
TRANSFERS = ("SEND", "RECV", "RECVANYSOURCE")
_UNEVEN = (*TRANSFERS, "COALESCED")
_PRESUMED = (
    "These lines give only a rank's place in its group, as before PyTorch 2.2, and are read as if there were one "
    "group. So nobody is convicted. A later PyTorch prints the global rank."
)


def attributed(failures: list[Failure], counts: list[Counts]) -> list[Failure]:
    """The line of a timeout has no group, and its repeats have no global rank. The lines around it may tell them."""
    told: dict[tuple[int, int], set[tuple[int | None, GroupTag | None]]] = defaultdict(set)
    for failure in failures:
        told[failure.local_rank, failure.number].add((failure.rank, failure.group))
    for one in counts:
        told[one.local_rank, one.failed or -1].add((one.rank, one.group))
    found: dict[tuple[int, int, int | None], set[GroupTag]] = defaultdict(set)
    for key, tellers in told.items():
        for rank, group in tellers:
            if group:
                found[*key, rank].add(group)
    sure, guessed = [], []
    for failure in failures:
        tellers = told[failure.local_rank, failure.number]
        if failure.group:
            sure.append(failure)
        elif failure.rank is not None:
            groups = found.get((failure.local_rank, failure.number, failure.rank), set())
            sure.append(failure._replace(group=next(iter(groups))) if len(groups) == 1 else failure)
        elif len(tellers) == 1:
            sure.append(failure)
        elif len(tellers) == 2:
            rank, group = next(teller for teller in tellers if teller != (None, None))
            guessed.append(failure._replace(rank=rank, group=group))
    # It may be a sibling group's, whose other lines are lost.
    siblings = any(rank not in (None, local) for (local, _), tellers in told.items() for rank, _ in tellers)
    known = {(failure.rank, failure.local_rank, failure.number) for failure in sure}
    new = (failure for failure in guessed if (failure.rank, failure.local_rank, failure.number) not in known)
    return sure + [
        failure._replace(call=Call("")) if siblings and failure.call.function not in _UNEVEN else failure
        for failure in new
    ]


def presumed(failures: list[Failure], counts: list[Counts], evidence: Evidence) -> list[Failure]:
    """For lines with neither a global rank nor a group. They are used only where there is nothing better."""
    bare = [failure for failure in failures if failure.rank is None and failure.group is None]
    others = [failure for failure in failures if failure.rank is not None or failure.group]
    if others or counts or has_own_death(evidence) or any(process.dumped for process in evidence.processes.values()):
        # A line that has lost its start can clear a rank of which nothing else is known, but its call is not compared.
        known = {fact.rank for fact in others} | {fact.rank for fact in counts}
        numbers = {failure.number for failure in others}
        numbers -= {failure.number for failure in others if failure.rank != failure.local_rank}
        headless = (failure for failure in bare if failure.number in numbers and failure.local_rank not in known)
        return others + [failure._replace(rank=failure.local_rank, call=Call("")) for failure in headless]
    # Old releases report every operation that was queued behind the first.
    firsts = {failure.local_rank: failure for failure in sorted(bare, key=lambda failure: -failure.number)}
    if not all(_may_follow(firsts[failure.local_rank], failure) for failure in bare):
        evidence.symptoms.append(
            "Operations timed out in several groups, and the lines give neither the group nor the "
            "global rank. PyTorch 2.4 and later print both."
        )
        return []
    by_launcher = len(firsts) > 1 and all(failure.task == failure.local_rank for failure in bare)
    if not (by_launcher or (max(firsts) + 1 == evidence.world_size and len(firsts) == len(bare))):
        evidence.unsure = True
        evidence.caveats.append(_PRESUMED)
    return [failure._replace(rank=failure.local_rank) for failure in firsts.values()]


def _may_follow(first: Failure, other: Failure) -> bool:
    return other == first or (other.task == first.task and 0 < other.number - first.number <= _QUEUED)


class Places:
    def __init__(self, evidence: Evidence, facts: list[Failure | Counts | Membership], *, dated: bool) -> None:
        self._evidence = evidence
        holders: dict[tuple[str, int], set[int]] = defaultdict(set)
        for fact in facts:
            if fact.group and fact.rank is not None:
                holders[fact.group.key, fact.local_rank].add(fact.rank)
        self._holders = holders
        self._shared = {key for (key, _), ranks in holders.items() if len(ranks) > 1}
        self._shared |= {fact.group.key for fact in facts if fact.group and fact.group.bare and not dated}
        partial = {key for (key, local), ranks in holders.items() if ranks != {local}}
        self._whole: dict[int, set[GroupTag]] = defaultdict(set)
        for fact in facts:
            number = fact.number if isinstance(fact, Failure) else fact.failed if isinstance(fact, Counts) else None
            if number and fact.group and fact.group.key not in partial:
                self._whole[number].add(fact.group)

    def named(self, fact: Failure | Counts | Membership) -> Group | None:
        if fact.group is None:
            return None
        key = fact.group.key
        if key in self._shared:
            # Siblings share a PG ID. But only one of them holds the first ranks, in which local is global.
            if fact.rank != fact.local_rank:
                return None
            key = WORLD if key == WORLD else f"id:{key}"
        group = self._evidence.group(key)
        group.name = group.name or ("default_pg" if key == WORLD else fact.group.name.replace("undefined", ""))
        return group

    def of(self, fact: Failure | Counts, number: int) -> tuple[Group, Position] | None:
        rank, local = fact.rank, fact.local_rank
        if fact.group is None and rank == local and len(tags := self._whole.get(number, ())) == 1:
            fact = fact._replace(group=next(iter(tags)))
        group = self.named(fact)
        if group and rank is None:
            rank = group.members.get(local, next(iter(self._holders.get((group.key, local), ())), None))
            if rank is None:
                return group, group.unplaced.setdefault(local, Position())
        if rank is None:
            return None
        self._evidence.process(rank)
        if group is None:
            own = f"own:{rank}:{fact.group.key if fact.group else number}"
            group = self._evidence.group(f"seq:{number}" if rank == local and not fact.group else own)
        return group, group.position(rank, local)
