"""What was really wrong with a run, and whether a verdict says so."""

from dataclasses import dataclass

from support.faults.watch import ranks


@dataclass(frozen=True)
class Truth:
    name: str
    family: str = "healthy"
    kind: str | None = None  # the class
    cause: str | None = None
    culprits: tuple[int, ...] = ()
    suspects: tuple[int, ...] = ()
    onset: float | None = None  # by time.monotonic()
    cost: float | None = None  # the share of step time lost
    limit_s: float | None = None

    def matching(self, diagnoses):
        wanted = self.kind, self.cause, "open"
        return [one for one in diagnoses if (one["class"], one["cause"], one["state"]) == wanted]

    def is_right(self, diagnoses):
        """Any other diagnosis above info is wrong, even a resolved one."""
        matching = self.matching(diagnoses)
        if any(one["severity"] != "info" and one not in matching for one in diagnoses):
            return False
        named = [set(ranks(matching, side)) for side in ("culprits", "suspects")]
        return bool(matching) == bool(self.kind) and named == [set(self.culprits), set(self.suspects)]

    def innocent(self, diagnoses):
        """A healthy job's rank may be named at info, as one that writes a checkpoint is."""
        accusing = [one for one in diagnoses if self.kind or one["severity"] != "info"]
        return [rank for rank in ranks(accusing, "culprits") if rank not in self.culprits]
