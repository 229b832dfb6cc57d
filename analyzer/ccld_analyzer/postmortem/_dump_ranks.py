"""Whose dump each one is. A dump does not say, but its groups often leave one rank, and its path has a number."""

import re
from collections.abc import Iterator, Sequence

from ._dump import Dump
from ._evidence import MAX_RANKS

_NUMBER = re.compile(r"\d+", re.ASCII)
_LABELLED = re.compile(r"(?<!local)(?<!local[-_])(?<!node[-_])rank[-_= ]?(\d+)", re.ASCII | re.IGNORECASE)
_BEFORE_A_RANK = re.compile(r"(?:^|/|dumps?|traces?|record(?:er)?|nccl|(?<![a-z])f?r)[-_.]?$", re.IGNORECASE)
# Where the size of the job is unknown, a number beyond so many times the count of the dumps is a pid or a date.
_SPARSEST, _SMALL_JOB = 4, 64
_MOST_NUMBERS = 12


def settle_ranks(dumps: Sequence[Dump]) -> None:
    """Fills `groups`, and `rank` where it can be told."""
    parsed: dict[str, tuple[tuple[int, ...], frozenset[int]]] = {}
    possible: list[frozenset[int]] = []
    for dump in dumps:
        for name, (_, written) in dump.tables.items():
            if written not in parsed:
                ranks = tuple(dict.fromkeys(int(one[:7]) for one in _NUMBER.findall(written)))
                ranks = ranks if max(ranks, default=0) < MAX_RANKS else ()
                parsed[written] = ranks, frozenset(ranks)
            if parsed[written][0]:
                dump.groups[name] = parsed[written][0]
        sets = sorted((parsed[dump.tables[name][1]][1] for name in dump.groups), key=len)
        possible.append(sets[0].intersection(*sets[1:]) if len(sets) > 1 else sets[0] if sets else frozenset())
        if dump.rank is None and len(possible[-1]) == 1:
            (dump.rank,) = possible[-1]
    labelled, *others = _readings(dumps)
    limit = max(_SPARSEST * len(dumps), _SMALL_JOB)
    fitting = [
        [_fitting(number, ranks, most) for number, ranks in zip(reading, possible, strict=True)]
        for reading, most in ((labelled, MAX_RANKS), *((reading, limit) for reading in others))
    ]

    def merit(place: int) -> int:
        """A reading that gives some dump an impossible rank is one of something else, as of a count from 1."""
        given = zip([labelled, *others][place], fitting[place], dumps, strict=True)
        wrong = any(read is not None and dump.rank in (None, read) and fit is None for read, fit, dump in given)
        distinct = len(set(fitting[place]) - {None})
        # As many dumps as ranks, and only a few numbers: those are local ranks, or hosts.
        return 0 if wrong or (2 * distinct <= len(dumps) and set(map(len, possible)) == {len(dumps)}) else distinct

    best = max(range(len(fitting)), key=merit)
    # One number for all of several dumps tells nothing, unless it is called a rank.
    if merit(best) >= (min(2, len(dumps)) if best else 1):
        sure = not best or _is_borne_out(fitting[best], possible)
        for dump, number in zip(dumps, fitting[best], strict=True):
            if dump.rank is None:
                dump.rank, dump.rank_guessed = number, not (sure or _names_the_dump(dump.name, best - 1))


def _is_borne_out(numbers: list[int | None], possible: list[frozenset[int]]) -> bool:
    """They are all of the job's ranks, or they fit groups that differ from dump to dump."""
    distinct = set(numbers) - {None}
    return distinct == set(range(max(len(distinct), *map(len, possible)))) or len(set(possible) - {frozenset()}) > 1


def _names_the_dump(name: str, place: int) -> bool:
    """Whether that number from the end stands as in trace_3 or 3.json, and not as in node03 or worker-3."""
    numbers = list(_NUMBER.finditer(name.removesuffix(".bz2")))
    return place < len(numbers) and bool(_BEFORE_A_RANK.search(name[: numbers[-1 - place].start()]))


def _fitting(number: int | None, possible: frozenset[int], limit: int) -> int | None:
    return number if number is not None and (number in possible if possible else number < limit) else None


def _readings(dumps: Sequence[Dump]) -> Iterator[list[int | None]]:
    """By dump: the number after "rank", and then each number of the path, from its end."""
    yield [int(found[-1][:9]) if (found := _LABELLED.findall(dump.name)) else None for dump in dumps]
    names = [re.sub(r"\.bz2$", "", dump.name) for dump in dumps]
    numbers = [[int(one[:9]) for one in reversed(_NUMBER.findall(name))] for name in names]
    for place in range(_MOST_NUMBERS):
        yield [own[place] if place < len(own) else None for own in numbers]
