"""The check that stops one user from getting a host drained with forged telemetry.

Any user of a host can write rings that blame it. So `drain_host` needs one of: evidence that an agent read itself,
rings written by the host's root, or a job of a second tenant (a witness) that blames the same host. A tenant is a user
or a Kubernetes namespace. The agent, not the ring, says which tenant owns a ring.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from ..diagnosis.finding import Finding
from ..diagnosis.wording import MAX_EVIDENCE_LINES
from ..schema.report import Diagnosis
from ..schema.verdicts import Remedy
from ..state.job import Job

# How long a witness counts. A broken host soon fails its next job too, and older blame may predate a repair.
WITNESS_VALID_S = 86_400.0
# How long a witness is also kept in memory. Unless the database is down, it is saved long before that.
_REMEMBERED_S = 3600.0
_WHY_NOT = (
    "Only this job's own rings (its telemetry files) show the fault, and a job can forge them. "
    "No agent has seen the fault itself, and no other user's job has shown it."
)


class _Recent(NamedTuple):
    hosts: set[str]
    tenant: str
    noted_at: float


class Witnesses:
    """The tenants whose jobs have recently blamed each host for a hardware fault."""

    def __init__(self) -> None:
        self._stored: dict[str, set[str]] = {}
        self._recent: dict[str, _Recent] = {}  # by the diagnosis's id

    def recall(self, stored: Iterable[tuple[str, str]]) -> None:
        """Replace the saved witnesses with these (host, tenant) pairs from the database."""
        self._stored = defaultdict(set)
        for host, tenant in stored:
            self._stored[host].add(tenant)

    def note(self, changed: list[Diagnosis], now: float) -> None:
        """Count these diagnoses as witnesses at once, since the database may not have them yet."""
        if not changed:
            return
        self._recent = {id: one for id, one in self._recent.items() if now - one.noted_at < _REMEMBERED_S}
        for diagnosis in changed:
            if tenant := diagnosis.current_witness():
                self._recent[diagnosis.id] = _Recent(diagnosis.blamed_hosts(), tenant, now)
            else:
                self._recent.pop(diagnosis.id, None)

    def against(self, host: str) -> set[str]:
        return {one.tenant for one in self._recent.values() if host in one.hosts}.union(self._stored.get(host, ()))


def apply_drain_rule(finding: Finding, job: Job, witnesses: Witnesses) -> Finding:
    """Lower the remedy `drain_host` to `investigate` if one user could have forged the evidence. Keep the culprits."""
    if finding.remedy != Remedy.DRAIN_HOST:
        return finding
    ranks = job.ranks.values()
    tenants = {rank.tenant for rank in ranks}
    tenant = tenants.pop() if len(tenants) == 1 else ""  # any rank's ring may have supplied the evidence
    finding = replace(finding, witness=tenant or None)
    hosts = {host for number in finding.culprits or finding.suspects if (host := job.ranks[number].host)}
    hosts -= finding.seen_by_agents
    if not hosts or all(rank.host_root for rank in ranks):
        return finding
    doubted = sorted(host for host in hosts if not (tenant and witnesses.against(host) - {tenant}))
    if not doubted:
        return replace(
            finding, evidence=(*finding.evidence, f"Another user's job has also shown a fault on {_some(hosts)}.")
        )
    return replace(
        finding,
        remedy=Remedy.INVESTIGATE,
        evidence=(*finding.evidence, _WHY_NOT),
        path=(*finding.path, "Does an agent or another user's job confirm the fault? No."),
        action=f"Test the NIC, cable and switch port of {_some(doubted)} yourself: only this job reports the fault.",
    )


def _some(hosts: Iterable[str]) -> str:
    return ", ".join(sorted(hosts)[:MAX_EVIDENCE_LINES])
