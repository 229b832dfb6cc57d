"""Converts a rule's finding to a diagnosis, and keeps what an earlier version of that diagnosis knew."""

from typing import Any

from ..diagnosis.finding import Finding
from ..schema.report import CodePlace, Diagnosis, NamedRank, RankSet, Waiting, moment
from ..schema.stacks import other_threads
from ..schema.verdicts import Severity
from ..state.job import Job
from ..state.ranks import unheard


def describe(id: str, job: Job, finding: Finding, now: float, unix_s: float) -> Diagnosis:
    return Diagnosis(
        id=id,
        job=job.key,
        attempt=job.attempt,
        started_at=moment(max(unix_s - (now - finding.since), 0)),
        detected_at=moment(unix_s),
        updated_at=moment(unix_s),
        culprits=[_name(job, rank, finding) for rank in finding.culprits],
        suspects=[_name(job, rank, finding) for rank in finding.suspects],
        slowdown=finding.slowdown,
        **opened_from(finding),
        witness=finding.witness,
    )


def opened_from(finding: Finding) -> dict[str, Any]:
    """Return the fields that a new diagnosis copies from its finding. Live jobs and post-mortem reports share them."""
    copied = ("kind", "cause", "severity", "remedy", "communicator", "summary", "action")
    return (
        {name: getattr(finding, name) for name in copied}
        | {"waiting": list(finding.waiting), "evidence": list(finding.evidence), "path": list(finding.path)}
        | {"where": [CodePlace(**where._asdict()) for where in finding.where]}
        | {"state": "open", "resolution": None, "resolved_at": None}
    )


def _name(job: Job, number: int, finding: Finding) -> NamedRank:
    rank = job.ranks.get(number) or job.latecomers.get(number) or unheard(number)
    uuid, index, pci = rank.gpu or (None, None, None)
    stack = list(rank.examination.stack) if rank.examination and finding.slowdown is None else None
    nic, host, pid = finding.nics.get(number), rank.host, rank.pid
    return NamedRank(rank=number, host=host, pid=pid, gpu=uuid, gpu_index=index, pci=pci, nic=nic, stack=stack or None)


def waits_of(finding: Finding) -> list[Waiting]:
    """Work out who waits for whom in a hang, in the report's form."""
    return [
        Waiting(
            depth=hop.depth,
            ranks=RankSet.of(hop.ranks.tolist()),
            operation=hop.operation,
            operations=hop.operations,
            awaited=RankSet.of(hop.awaited.tolist()),
        )
        for hop in finding.trace()
    ]


def with_waits(diagnosis: Diagnosis, finding: Finding, earlier: list[Waiting]) -> Diagnosis:
    """Add who waits for whom to a diagnosis. Keep the `earlier` list if the waiting ranks have since been killed."""
    return diagnosis.model_copy(update={"waits": waits_of(finding) or (earlier if finding.waiting else [])})


def continued(new: Diagnosis, old: Diagnosis) -> Diagnosis:
    """Return the new version of a diagnosis, with the old version's id and start times.

    Also keep the old stacks and places if there are no new ones, because a rank that has died cannot be examined again.
    """
    kept: dict[str, Any] = {"id": old.id, "started_at": old.started_at, "detected_at": old.detected_at}
    kept["info_until"] = new.updated_at if old.severity == Severity.INFO != new.severity else old.info_until
    if _knew_places_better(old, new):
        kept["where"] = old.where
    if stacks := {named.rank: named.stack for named in old.culprits + old.suspects if named.stack}:
        for side, ranks in (("culprits", new.culprits), ("suspects", new.suspects)):
            kept[side] = [named.model_copy(update={"stack": named.stack or stacks.get(named.rank)}) for named in ranks]
    return new.model_copy(update=kept)


def _knew_places_better(old: Diagnosis, new: Diagnosis) -> bool:
    """Return whether the old `where` should stay. The new one says less if a rank has died, and its stack is gone."""
    stacks = {named.rank: named.stack for named in new.culprits + new.suspects}
    if not (new.where and old.where):
        return any(stacks.keys() & place.ranks for place in old.where)
    # Only a victim's stack tells which of a culprit's other threads is the one that holds the job up.
    unmoved = (one.stack for one in old.culprits if one.stack and one.stack == stacks.get(one.rank))
    return any(old.where[0].frame in thread.frames for stack in unmoved for thread in other_threads(stack))
