"""Events, which tell actions such as the webhook that a diagnosis was opened, updated or resolved."""

import json
import uuid
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

from .report import Diagnosis
from .resolutions import resolve


class Event(NamedTuple):
    id: str  # the same in every retry, from any analyzer
    diagnosis: str  # the diagnosis's id
    body: bytes  # JSON: {"event": "opened", "updated" or "resolved", "diagnosis": {...}}

    @classmethod
    def of(cls, kind: str, diagnosis: Diagnosis) -> Self:
        body = f'{{"event":"{kind}","diagnosis":{diagnosis.model_dump_json()}}}'
        return cls(uuid.uuid4().hex, diagnosis.id, body.encode())

    def parse_diagnosis(self) -> Diagnosis:
        return Diagnosis.model_validate(json.loads(self.body)["diagnosis"])


class Change(NamedTuple):
    kind: str  # opened, updated or resolved
    diagnosis: Diagnosis


def changes(announced: Mapping[str, Diagnosis], present: Mapping[str, Diagnosis]) -> Iterator[Change]:
    """Yield the changes from the `announced` diagnoses to the `present` ones. New figures alone are no change."""
    for id, shown in present.items():
        earlier = announced.get(id)
        if earlier is shown or (earlier and (earlier.headline(), earlier.remedy) == (shown.headline(), shown.remedy)):
            continue
        if earlier is None or (earlier.state, shown.state) == ("resolved", "open"):
            yield Change("opened", shown)
        elif earlier.state == shown.state:
            yield Change("updated", shown)
        if shown.state == "resolved" and (earlier is None or earlier.state == "open"):
            yield Change("resolved", shown)
    for id, earlier in announced.items():
        if id not in present and earlier.state == "open":  # found in an outage, and stored under another id
            at = earlier.updated_at.timestamp()
            yield Change("resolved", resolve(earlier, "superseded", at, at))
