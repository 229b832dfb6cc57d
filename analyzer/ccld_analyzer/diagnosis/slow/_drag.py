"""Communication that takes longer than it should, however that was found."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from ...state.ranks import Communicator, Rank

KEY = "drag"
# Below this share of step time, a slow transfer is not worth waking anyone.
LEAST_COST = 0.05
LASTING_S = 6.0


@dataclass(frozen=True, kw_only=True)
class Drag:
    cost: float  # as a share of step time
    ratio: float  # of its time to the usual
    since: float
    anchor: str
    slowed: tuple[Communicator, ...]  # the worst first
    culprits: frozenset[Rank] = frozenset()
    suspects: frozenset[Rank] = frozenset()
    nics: Mapping[int, str] = field(default_factory=dict)
    medium: Hashable = None  # of the link, as is the next
    usual_rate: float = 0.0  # in bytes a second
    before_s: float | None = None  # from one operation to the next, before it began
    symptom: str  # ends a sentence whose subject is the link, or else the communicator
    evidence: tuple[str, ...]
    path: tuple[str, ...]

    @property
    def communicator(self) -> Communicator | None:
        return self.slowed[0] if self.slowed else None

    @property
    def measured(self) -> bool:
        """On a link itself, and not inferred from operations."""
        return self.medium is not None
