"""Works out which rank wrote each dump. A dump does not say, but its groups or a number in its path usually do."""

import re
from collections.abc import Iterator, Sequence

from ..evidence import MAX_RANKS
from .dump import Dump

_NUMBER = re.compile(r"\d+", re.ASCII)
_LABELLED = re.compile(r"(?<!local)(?<!local[-_])(?<!node[-_])rank[-_= ]?(\d+)", re.ASCII | re.IGNORECASE)
_BEFORE_A_RANK = re.compile(r"(?:^|/|dumps?|traces?|record(?:er)?|nccl|(?<![a-z])f?r)[-_.]?$", re.IGNORECASE)
# If the job's size is unknown, a number far above the count of dumps is probably a pid or a date.
_MAX_RANKS_PER_DUMP, _SMALL_JOB = 4, 64
_MAX_NUMBERS = 12


def infer_ranks(dumps: Sequence[Dump]) -> None:
    """Set each dump's `groups`, and its `rank` if that can be worked out."""
    parsed: dict[str, tuple[tuple[int, ...], frozenset[int]]] = {}
    possible: list[frozenset[int]] = []
    for dump in dumps:
        for name, written in dump.tables.items():
            if written not in parsed:
                ranks = tuple(dict.fromkeys(int(one[:7]) for one in _NUMBER.findall(written)))
                ranks = ranks if max(ranks, default=0) < MAX_RANKS else ()
                parsed[written] = ranks, frozenset(ranks)
            if parsed[written][0]:
                dump.groups[name] = parsed[written][0]
        sets = sorted((parsed[dump.tables[name]][1] for name in dump.groups), key=len)
        possible.append(sets[0].intersection(*sets[1:]) if len(sets) > 1 else sets[0] if sets else frozenset())
        if dump.rank is None and len(possible[-1]) == 1:
            (dump.rank,) = possible[-1]
    labelled, *others = _candidates(dumps)
    limit = max(_MAX_RANKS_PER_DUMP * len(dumps), _SMALL_JOB)
    fitting = [
        [_fitting(number, ranks, highest) for number, ranks in zip(candidate, possible, strict=True)]
        for candidate, highest in ((labelled, MAX_RANKS), *((candidate, limit) for candidate in others))
    ]

    def score(index: int) -> int:
        """Return how many ranks a way to number the dumps gives, or 0 if one is impossible, as in a count from 1."""
        given = zip([labelled, *others][index], fitting[index], dumps, strict=True)
        wrong = any(read is not None and dump.rank in (None, read) and fit is None for read, fit, dump in given)
        distinct = len(set(fitting[index]) - {None})
        # With one dump for each rank but only a few distinct numbers, the numbers are local ranks or hosts.
        return 0 if wrong or (2 * distinct <= len(dumps) and set(map(len, possible)) == {len(dumps)}) else distinct

    best = max(range(len(fitting)), key=score)
    # A number that all dumps share means nothing, unless it follows the word "rank".
    if score(best) >= (min(2, len(dumps)) if best else 1):
        sure = not best or _are_confirmed(fitting[best], possible)
        for dump, number in zip(dumps, fitting[best], strict=True):
            if dump.rank is None:
                dump.rank, dump.rank_guessed = number, not (sure or _names_the_dump(dump.name, best - 1))


def _are_confirmed(numbers: list[int | None], possible: list[frozenset[int]]) -> bool:
    """Return whether numbers from paths are surely ranks: they cover the job, or fit groups that differ by dump."""
    distinct = set(numbers) - {None}
    return distinct == set(range(max(len(distinct), *map(len, possible)))) or len(set(possible) - {frozenset()}) > 1


def _names_the_dump(name: str, index: int) -> bool:
    """Return whether a number in a path looks like a rank, as in trace_3 but not node03. `index` 0 is the last."""
    numbers = list(_NUMBER.finditer(name.removesuffix(".bz2")))
    return index < len(numbers) and bool(_BEFORE_A_RANK.search(name[: numbers[-1 - index].start()]))


def _fitting(number: int | None, possible: frozenset[int], limit: int) -> int | None:
    return number if number is not None and (number in possible if possible else number < limit) else None


def _candidates(dumps: Sequence[Dump]) -> Iterator[list[int | None]]:
    """Yield ways to number the dumps: by the number after "rank", then by each number of the path from its end."""
    yield [int(found[-1][:9]) if (found := _LABELLED.findall(dump.name)) else None for dump in dumps]
    numbers = [[int(one[:9]) for one in _NUMBER.findall(dump.name.removesuffix(".bz2"))[::-1]] for dump in dumps]
    for index in range(_MAX_NUMBERS):
        yield [own[index] if index < len(own) else None for own in numbers]
