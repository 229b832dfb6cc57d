"""The webhook's events: which changes of a diagnosis are worth one, and what is posted."""

import json
import uuid
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

from .report import Diagnosis
from .resolutions import resolve


class Event(NamedTuple):
    id: str  # the same in each try, by whichever analyzer
    diagnosis: str  # its id
    body: bytes

    @classmethod
    def of(cls, kind: str, diagnosis: Diagnosis) -> Self:
        body = f'{{"event":"{kind}","diagnosis":{diagnosis.model_dump_json()}}}'
        return cls(uuid.uuid4().hex, diagnosis.id, body.encode())

    def parse_diagnosis(self) -> Diagnosis:
        return Diagnosis.model_validate(json.loads(self.body)["diagnosis"])


def changes(announced: Mapping[str, Diagnosis], present: Mapping[str, Diagnosis]) -> Iterator[tuple[str, Diagnosis]]:
    """Yield the kinds of event, with their diagnoses, that bring a receiver up to date."""
    for id, shown in present.items():
        earlier = announced.get(id)
        if earlier is shown or (earlier and (earlier.headline(), earlier.remedy) == (shown.headline(), shown.remedy)):
            continue
        if earlier is None or (earlier.state, shown.state) == ("resolved", "open"):
            yield "opened", shown
        elif earlier.state == shown.state:
            yield "updated", shown
        if shown.state == "resolved" and (earlier is None or earlier.state == "open"):
            yield "resolved", shown
    for id, earlier in announced.items():
        if id not in present and earlier.state == "open":  # found while the database was away, which had it already
            at = earlier.updated_at.timestamp()
            yield "resolved", resolve(earlier, "superseded", at, at)
