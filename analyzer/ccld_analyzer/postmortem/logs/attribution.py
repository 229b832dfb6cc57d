"""Works out the rank and group of each line from PyTorch's watchdog. Two groups must never be mistaken for one."""

from collections import defaultdict

from ..evidence import WORLD, Call, Evidence, Group, Position
from .facts import Counts, Failure, GroupTag, Membership
from .processes import has_primary_death

# A rank may have enqueued this many operations behind one that hangs.
_MAX_QUEUED = 1000
TRANSFERS = ("SEND", "RECV", "RECVANYSOURCE")
_UNEVEN = (*TRANSFERS, "COALESCED")
_PRESUMED = (
    "Before PyTorch 2.2, the logs give a rank's number only within its group. ccld assumed that there is one group, "
    "so it blames no rank. A later PyTorch prints the global rank."
)


def complete_failures(failures: list[Failure], counts: list[Counts]) -> list[Failure]:
    """Fill in the group and rank of timeouts from other lines. A timeout has no group, and its repeats have no rank."""
    sources: dict[tuple[int, int], set[tuple[int | None, GroupTag | None]]] = defaultdict(set)
    found: dict[tuple[int, int, int | None], set[GroupTag]] = defaultdict(set)
    lines: list[Failure | Counts] = [*failures, *counts]
    for one in lines:
        number = one.number if isinstance(one, Failure) else one.failed or -1
        sources[one.local_rank, number].add((one.rank, one.group))
        if one.group:
            found[one.local_rank, number, one.rank].add(one.group)
    sure, guessed = [], []
    for failure in failures:
        found_on = sources[failure.local_rank, failure.number]
        if failure.group:
            sure.append(failure)
        elif failure.rank is not None:
            groups = found.get((failure.local_rank, failure.number, failure.rank), set())
            sure.append(failure._replace(group=next(iter(groups))) if len(groups) == 1 else failure)
        elif len(found_on) == 1:
            sure.append(failure)
        elif len(found_on) == 2:
            rank, group = next(source for source in found_on if source != (None, None))
            guessed.append(failure._replace(rank=rank, group=group))
    # A line with a guessed rank may be from a sibling group whose other lines are lost, so its call is not compared.
    siblings = any(rank not in (None, local) for (local, _), found_on in sources.items() for rank, _ in found_on)
    known = {(failure.rank, failure.local_rank, failure.number) for failure in sure}
    new = (failure for failure in guessed if (failure.rank, failure.local_rank, failure.number) not in known)
    return sure + [
        failure._replace(call=Call("")) if siblings and failure.call.function not in _UNEVEN else failure
        for failure in new
    ]


def presume_ranks(failures: list[Failure], counts: list[Counts], evidence: Evidence) -> list[Failure]:
    """Take the local rank as global for timeouts with no rank and no group, if there is no better evidence."""
    bare = [failure for failure in failures if failure.rank is None and failure.group is None]
    others = [failure for failure in failures if failure.rank is not None or failure.group]
    if others or counts or has_primary_death(evidence) or evidence.dumped_ranks():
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
    return other == first or (other.task == first.task and 0 < other.number - first.number <= _MAX_QUEUED)


class GroupResolver:
    """Finds the group and member in the evidence that a watchdog line refers to."""

    def __init__(self, evidence: Evidence, facts: list[Failure | Counts | Membership], *, dated: bool) -> None:
        self._evidence = evidence
        self._holders: dict[tuple[str, int], set[int]] = defaultdict(set)  # ranks by group key and local rank
        for fact in facts:
            if fact.group and fact.rank is not None:
                self._holders[fact.group.key, fact.local_rank].add(fact.rank)
        # Keys that may stand for several sibling groups.
        self._shared = {key for (key, _), ranks in self._holders.items() if len(ranks) > 1}
        self._shared |= {fact.group.key for fact in facts if fact.group and fact.group.bare and not dated}
        partial = {key for (key, local), ranks in self._holders.items() if ranks != {local}}
        self._whole: dict[int, set[GroupTag]] = defaultdict(set)  # groups whose ranks are global, by failed operation
        for fact in facts:
            number = fact.number if isinstance(fact, Failure) else fact.failed if isinstance(fact, Counts) else None
            if number and fact.group and fact.group.key not in partial:
                self._whole[number].add(fact.group)

    def group_of(self, fact: Failure | Counts | Membership) -> Group | None:
        if fact.group is None:
            return None
        key = fact.group.key
        if key in self._shared:
            # Sibling groups share a PG ID, but only the first of them has local ranks that equal the global ones.
            if fact.rank != fact.local_rank:
                return None
            key = WORLD if key == WORLD else f"id:{key}"
        group = self._evidence.group(key)
        group.name = group.name or ("default_pg" if key == WORLD else fact.group.name.replace("undefined", ""))
        return group

    def member_of(self, fact: Failure | Counts, number: int) -> tuple[Group, Position] | None:
        rank, local = fact.rank, fact.local_rank
        if fact.group is None and rank == local and len(tags := self._whole.get(number, ())) == 1:
            fact = fact._replace(group=next(iter(tags)))
        group = self.group_of(fact)
        if group and rank is None:
            rank = group.members.get(local, next(iter(self._holders.get((group.key, local), ())), None))
            if rank is None:
                return group, group.position(None, local)
        if rank is None:
            return None
        self._evidence.process(rank)
        if group is None:
            own = f"own:{rank}:{fact.group.key if fact.group else number}"
            group = self._evidence.group(f"seq:{number}" if rank == local and not fact.group else own)
        return group, group.position(rank, local)
