"""JSON responses, and paging of lists. One diagnosis can take 100 KB, so a page also has a limit in bytes."""

import json
from collections.abc import Callable, Sequence
from typing import TypeVar

from fastapi import Response
from pydantic import BaseModel

_Item = TypeVar("_Item", bound=BaseModel)
Fetch = Callable[[int, int | None], tuple[Sequence[_Item], int | None]]

# A page ends early once it has this many bytes, so that it is answered within 100 ms even during a review.
_FULL_PAGE_BYTES = 512 << 10
# Items are fetched in growing parts, since their size is not known beforehand.
_FIRST_PART, _GROWTH = 4, 4


def json_response(answer: BaseModel) -> Response:
    """Serialise with pydantic directly, which skips FastAPI's slower validation of a returned model."""
    return Response(answer.model_dump_json(), media_type="application/json")


def page(kind: str, fetch: Fetch[_Item], limit: int, cursor: str | None) -> Response:
    _, texts, before = _fill(fetch, limit, int(cursor) if cursor else None)
    following = json.dumps(str(before) if before else None)
    return Response(f'{{"{kind}":[{",".join(texts)}],"next":{following}}}', media_type="application/json")


def first_items(fetch: Fetch[_Item], limit: int) -> list[_Item]:
    return _fill(fetch, limit, None)[0]


def _fill(fetch: Fetch[_Item], limit: int, before: int | None) -> tuple[list[_Item], list[str], int | None]:
    taken: list[_Item] = []
    texts: list[str] = []
    part = min(limit, _FIRST_PART)
    while part > 0:
        items, before = fetch(part, before)
        taken += items
        texts += (item.model_dump_json() for item in items)
        if not before or not items:
            break
        room = (_FULL_PAGE_BYTES - sum(map(len, texts))) // max(map(len, texts))
        part = min(limit - len(texts), _GROWTH * len(texts), room)
    return taken, texts, before
