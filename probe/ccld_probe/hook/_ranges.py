"""Sets of ranks as the ring spells them. Most groups are evenly spaced, and take one term whatever their size."""

from __future__ import annotations

from collections.abc import Iterable


def spell(ranks: Iterable[int]) -> bytes:
    terms: list[list[int]] = []
    for rank in sorted(set(ranks)):
        first, stride, count = terms[-1] if terms else (0, 0, 0)
        if count == 1:
            terms[-1] = [first, rank - first, 2]
        elif count and rank == first + stride * count:
            terms[-1][2] += 1
        else:
            terms.append([rank, 1, 1])
    return ",".join(":".join(map(str, term)) for term in terms).encode()
