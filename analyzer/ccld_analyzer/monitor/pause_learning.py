"""Learns a job's long pauses by their place in the code, from the waits that end and from stored diagnoses."""

from collections.abc import Iterable, Mapping

from ..diagnosis.pauses import OVERRUN, site_of
from ..schema.report import Diagnosis, moment
from ..schema.verdicts import Remedy, Severity, Verdict
from ..state.answers import Examination
from ..state.job import Job
from ..state.long_pauses import KnownPause, LongPauses, OngoingPause, PastPause, Site, around
from ..state.ranks import Liveness, Rank
from ..state.requests import Awaited

# What a pause of a live rank can look like. A frozen rank is not at a place of its own choosing.
_PAUSES = {Verdict.STALLED, Verdict.BUSY, Verdict.NEVER_JOINED, Verdict.DEVICE_STALLED, Verdict.LATE_UNKNOWN}
# A rank that only passes through a place, such as its loader, must not excuse a later stall there. So it must
# spend this share of its pause there, or nearly the stall limit.
_MIN_SHARE_AT_PLACE, _MIN_AT_PLACE_S = 0.25, 4.0
_MAX_ONGOING, _MAX_SITES = 64, 32
# Agents read the rings this often, so a pause ends up to this long after it was last seen.
_READ_EVERY_S = 1.0


def follow_pauses(job: Job, awaited: Mapping[int, Awaited], now: float) -> list[KnownPause]:
    """Note where the `awaited` ranks are, and learn from those that came back.

    Return the known pauses that have just happened for the second time, and lasted about as long as the first.
    """
    pauses, recurred = job.long_pauses, []
    for number, ongoing in list(pauses.ongoing.items()):
        rank = job.ranks[number]
        ongoing.stopped |= rank.liveness is Liveness.STOPPED or job.pause.distorts_timing(now)
        if rank.gone or rank.progress != ongoing.progress:
            del pauses.ongoing[number]
            came_back = rank.progress != ongoing.progress and not (rank.exception or job.rank_table.failed.any())
            if came_back and ongoing.counts and not ongoing.stopped:
                recurred += _learn(pauses, rank, ongoing)
    for number, wait in awaited.items():
        if number in pauses.ongoing or len(pauses.ongoing) < _MAX_ONGOING:
            _watch(pauses, job.ranks[number], wait, now)
    return recurred


def recall_pauses(job: Job, stored: Iterable[Diagnosis]) -> None:
    """Learn again the pauses that an earlier analyzer saw end."""
    for diagnosis in stored:
        if diagnosis.resolved_at and (site := _site_of_pause(diagnosis)):
            seconds = (diagnosis.resolved_at - diagnosis.started_at).total_seconds()
            job.long_pauses.learn(site, seconds)


def first_of(known: KnownPause, diagnoses: Iterable[Diagnosis]) -> Diagnosis | None:
    """Return the diagnosis of a known pause's first time, if it was taken for a fault."""
    first = next((one for one in diagnoses if (site := _site_of_pause(one)) and known.site.matches(site)), None)
    return first if first and first.severity != Severity.INFO else None


def as_pause(diagnosis: Diagnosis, unix_s: float) -> Diagnosis:
    """Return a past stall as the pause that it has proved to be. It then blames no host, and has cost no time."""
    why = "The job has since paused at the same place again, and gone on."
    return diagnosis.model_copy(
        update={
            "cause": Verdict.BUSY.cause,
            "severity": Severity.INFO,
            "remedy": Remedy.NONE,
            "updated_at": moment(unix_s),
            "evidence": [f"This was first reported as {diagnosis.kind}/{diagnosis.cause}. {why}", *diagnosis.evidence],
            "path": [*diagnosis.path, f"Was it a pause? Yes. {why}"],
            "action": "Nothing, if this pause is expected.",
        }
    )


def _watch(pauses: LongPauses, rank: Rank, wait: Awaited, now: float) -> None:
    ongoing = pauses.ongoing.setdefault(rank.number, OngoingPause(rank.progress, now - wait.seconds, now))
    passed_s = max(ongoing.began_at + wait.seconds - ongoing.seen_at, 0)
    ongoing.seen_at, ongoing.counts = ongoing.seen_at + passed_s, ongoing.counts or wait.is_pause
    found = rank.examination
    ongoing.worked = bool(found and found.work and found.workless_s < wait.seconds / 2)
    if site := site_of(found):
        if site in ongoing.sites or len(ongoing.sites) < _MAX_SITES:
            ongoing.sites[site] = ongoing.sites.get(site, 0) + passed_s
        if known := pauses.find(site):
            ongoing.known, ongoing.known_at = known, now


def _learn(pauses: LongPauses, rank: Rank, ongoing: OngoingPause) -> list[KnownPause]:
    seconds, recurred = ongoing.seen_at + _READ_EVERY_S / 2 - ongoing.began_at, []
    # Several ranks in one pause are one occurrence.
    shared = bool(pauses.past) and ongoing.began_at < pauses.past[-1].ended_at - 2 * _READ_EVERY_S
    pauses.note_past(PastPause(ongoing.began_at, ongoing.seen_at, frozenset([rank.number])))
    explained = ongoing.worked
    for site in _main_sites(ongoing):
        known = pauses.find(site)
        if known and shared:
            known.longest_s = max(known.longest_s, seconds)
            continue
        if known:
            explained = True
            pauses.explained_s.append(known.longest_s)
            if known.times == 1 and known.longest_s / OVERRUN < seconds < known.longest_s * OVERRUN:
                recurred.append(known)
        pauses.learn(site, seconds)
    if explained:
        pauses.explained_s.append(seconds)
    return recurred


def _main_sites(ongoing: OngoingPause) -> list[Site]:
    """Return the distinct places at which a rank spent a fair part of its pause, and any that it worked all over."""
    merged: dict[Site, float] = {}
    for site, seconds in sorted(ongoing.sites.items(), key=lambda item: -item[1]):
        same = next((other for other in merged if other.matches(site)), site)
        merged[same] = merged.get(same, 0) + seconds
    least_s = min(_MIN_SHARE_AT_PLACE * sum(merged.values()), _MIN_AT_PLACE_S)
    wandered = ongoing.worked and len(merged) > 1 and (whole := around(*merged)).path
    return [site for site, seconds in merged.items() if seconds >= least_s] + ([whole] if wandered else [])


def _site_of_pause(diagnosis: Diagnosis) -> Site | None:
    named = diagnosis.culprits or diagnosis.suspects
    if diagnosis.verdict not in _PAUSES or diagnosis.resolution != "recovered" or not (named and named[0].stack):
        return None
    return site_of(Examination(0, 0, stack=tuple(named[0].stack)))
