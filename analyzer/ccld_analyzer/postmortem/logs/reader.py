"""Reads logs of any size, and adds what they show about the last failed attempt to the evidence."""

import re
import time
from collections.abc import Hashable
from typing import BinaryIO

from ..evidence import Evidence, LinkTrouble, Unreadable
from .attempts import MAX_FACTS, LastFailure, Span
from .clock import MAX_ZONE_S, log_time_of, unix_time_of
from .facts import Deduplicated, Symptom, WorldSize
from .groups import add_groups
from .kernel import KernelLog
from .pattern import apply_patterns
from .patterns import deepspeed, gloo, mpirun, nccl, nvidia_driver, pytorch, ray, slurm, torchrun, tracebacks, watchdog
from .processes import add_deaths, add_hosts, add_link_errors, has_primary_death
from .timeline import Timeline

PROGRAMS = (tracebacks, watchdog, slurm, torchrun, mpirun, deepspeed, ray, pytorch, nccl, gloo, nvidia_driver)
_MAX_SYMPTOMS = 6
_ENDING_S = 3600  # a job may take this long to end after its timeout
_NUMBERS_IN_PATHS = {
    "job": re.compile(r"slurm-(\d{3,12})(?!\d)", re.ASCII),  # slurm-8841.out
    "attempt": re.compile(r"\battempt_(\d{1,6})/", re.ASCII),  # torchrun --log-dir: none_ab12/attempt_1/3/stderr.log
}


class Logs:
    """The facts from all log files of a job. Call `read` for each file, and then `add_to` once."""

    def __init__(self) -> None:
        self._last, self._kernel = LastFailure(), KernelLog()

    def read(self, stream: BinaryIO, name: str) -> bool:
        """Read one log, and return whether it has any useful line."""
        marks: dict[Hashable, Hashable] = {
            key: int(found[-1]) for key, regex in _NUMBERS_IN_PATHS.items() if (found := regex.findall(name))
        }
        timeline = Timeline(name, marks, self._kernel)
        seen = apply_patterns([program.PATTERNS for program in PROGRAMS], stream, timeline)
        timeline.cut()
        own, last = timeline.last, self._last
        if own.attempt.size or own.attempt.failed:
            last.add(own.attempt)
            last.earlier = max(last.earlier, own.earlier)
            last.restarted |= own.restarted and not own.attempt.is_separate_from(last.attempt)
            return True
        if "RAS" in own.attempt.marks:
            raise Unreadable("it is a RAS report in text; take one in JSON: `ncclras -f json` (NCCL 2.28.7 or later)")
        return PROGRAMS.index(nvidia_driver) in seen  # a kernel log is useful even with no error

    def failed_outside(self, start: float, end: float) -> bool:
        """Return whether the logs' failure lies outside the two Unix times, whichever time zone the logs are in."""
        span, slack_s = self._last.attempt.span, MAX_ZONE_S + _ENDING_S
        return span is not None and not span.overlaps(Span(log_time_of(start) - slack_s, log_time_of(end) + slack_s))

    def add_to(self, evidence: Evidence) -> dict[str, str]:
        """Add the facts to the evidence, after the dumps. Return the hosts' names, by address and by name."""
        attempt = self._last.attempt
        if "job" in attempt.marks:
            evidence.job = f"slurm-{attempt.marks['job']}"
        number = attempt.marks.get("attempt")
        evidence.attempt = number if isinstance(number, int) else attempt.restarts or self._last.earlier
        if attempt.span:
            evidence.failed_at = unix_time_of(attempt.span.start, time.time())
        for (size,) in attempt.all(WorldSize):
            evidence.world_size = evidence.world_size or size
        hosts = add_hosts(attempt, evidence)
        add_deaths(attempt, evidence)
        add_groups(attempt, evidence)
        add_link_errors(attempt, evidence, hosts)
        self._kernel.add_to(evidence, attempt, hosts)
        evidence.symptoms += [symptom.sentence for symptom in attempt.all(Symptom)[:_MAX_SYMPTOMS]]
        closed = [error for error in evidence.link_errors if error.trouble is LinkTrouble.CLOSED_BY_PEER]
        # Connections also close when a healthy job ends.
        if closed and not (attempt.failed or "closed" in attempt.marks):
            evidence.symptoms.append(f"NCCL on {closed[0].host or 'a host'} says: {closed[0].line}")
        explained = evidence.symptoms or len(closed) < len(evidence.link_errors) or evidence.failed_ranks()
        if attempt.failed and not (explained or any(process.death for process in evidence.processes.values())):
            evidence.symptoms.append("The logs show that an operation failed, but not on which rank.")
        self._add_caveats(evidence)
        return hosts

    def _add_caveats(self, evidence: Evidence) -> None:
        attempt, caveats = self._last.attempt, evidence.caveats
        if merged := attempt.all(Deduplicated):
            hides_culprit = not has_primary_death(evidence) or any(one.traceback for one in merged)
            evidence.unsure |= hides_culprit and not evidence.dumped_ranks()
            caveats.append(
                "Ray has merged several workers' lines into one, which hides how they differ. Give each worker's own "
                "file from Ray's log folder, or run with RAY_DEDUP_LOGS=0."
            )
        if self._last.earlier:
            caveats.append("The logs hold several attempts or jobs. Only the last one that failed is diagnosed.")
        if self._last.restarted:
            caveats.append("The job was started again after this failure.")
        if attempt.full:
            evidence.unsure = True
            caveats.append(f"The logs hold over {MAX_FACTS:,} distinct facts, and the rest were left out.")
        if attempt.size and not (attempt.failed or evidence.groups or evidence.link_errors):
            caveats.append("The logs show no timeout or error. A job that hangs prints nothing until its timeout.")
