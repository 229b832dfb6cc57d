"""When a standing analyzer may advise draining a host.

Any user of a host can write rings that convict it. So `drain_host` needs evidence that an agent read for itself, or
rings of the host's own root, or a second tenant's job that convicts the same host. A tenant is a user, or a Kubernetes
namespace. Only the agent says whose a ring is.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from .diagnosis.finding import Finding
from .diagnosis.wording import MAX_EVIDENCE_LINES
from .schema.report import Diagnosis
from .schema.verdicts import Remedy
from .state.job import Job

# A broken host soon fails its next job too. An older conviction may be from before a repair.
CONFIRMS_FOR_S = 86_400.0
# A conviction is in the database long before this, unless that is away.
_REMEMBERED_S = 3600.0
_WHY_NOT = (
    "Only this job's own rings show the fault, and a job can write anything there. "
    "No agent has seen the fault itself, and no other user's job has shown it."
)


class _Recent(NamedTuple):
    hosts: set[str]
    tenant: str
    noted_at: float


class Witnesses:
    """The tenants whose jobs have lately convicted each host of a hardware fault."""

    def __init__(self) -> None:
        self._stored: dict[str, set[str]] = {}
        self._recent: dict[str, _Recent] = {}  # by the diagnosis's id

    def recall(self, stored: Iterable[tuple[str, str]]) -> None:
        """Takes the database's pairs of host and tenant, in place of those that it gave before."""
        self._stored = defaultdict(set)
        for host, tenant in stored:
            self._stored[host].add(tenant)

    def note(self, changed: list[Diagnosis], now: float) -> None:
        """Counts these diagnoses at once, since the database may not have them yet."""
        if not changed:
            return
        self._recent = {id: one for id, one in self._recent.items() if now - one.noted_at < _REMEMBERED_S}
        for diagnosis in changed:
            if tenant := diagnosis.lasting_witness():
                self._recent[diagnosis.id] = _Recent(diagnosis.convicted_hosts(), tenant, now)
            else:
                self._recent.pop(diagnosis.id, None)

    def against(self, host: str) -> set[str]:
        return {one.tenant for one in self._recent.values() if host in one.hosts}.union(self._stored.get(host, ()))


def apply_drain_rule(finding: Finding, job: Job, witnesses: Witnesses) -> Finding:
    """Turns a `drain_host` that one user could have forged into `investigate`. The culprits stay."""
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
        return replace(finding, evidence=(*finding.evidence, f"Another user's job has also convicted {_some(hosts)}."))
    return replace(
        finding,
        remedy=Remedy.INVESTIGATE,
        evidence=(*finding.evidence, _WHY_NOT),
        path=(*finding.path, "Does anything outside this job's rings confirm it? No."),
        action=f"Test the NIC, cable and switch port of {_some(doubted)} yourself: only this job reports the fault.",
    )


def _some(hosts: Iterable[str]) -> str:
    return ", ".join(sorted(hosts)[:MAX_EVIDENCE_LINES])
