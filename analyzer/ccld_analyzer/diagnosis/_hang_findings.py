"""Puts a hang into words: who, where, why and what to do."""

from dataclasses import dataclass
from typing import Any

from ..state._job import Ending, Job, Rank
from ._finding import Finding, have, listed, located, numbers, stack_command
from ._waits import Wait

_LINES_OF_EVIDENCE = 8


@dataclass(frozen=True)
class Scene:
    job: Job
    now: float
    patience_s: float
    wait: Wait  # the first affected operation
    waiting: list[Rank]
    waited_s: float

    def fields(self) -> dict[str, Any]:
        return {
            "anchor": self.wait.anchor,
            "since": self.now - self.waited_s,
            "waiting": numbers(self.waiting),
            "communicator": self.wait.communicator.label,
        }

    @property
    def victims(self) -> str:
        count = len(self.waiting) or len(self.wait.holders)
        ranks = f"{count} rank{'s' * (count != 1)}"
        if self.wait.failed_on or not self.waited_s:
            return f"{ranks} {'was' if count == 1 else 'were'} left waiting"
        return f"{ranks} {'has' if count == 1 else 'have'} waited {self.waited_s:.0f} s"

    @property
    def first_question(self) -> str:
        if self.wait.failed_on:
            return f"Is an operation stuck? Yes: {self.wait.title} failed on {listed(self.wait.failed_on)}."
        limit = f" (the limit is {self.patience_s:.0f} s)" if self.waited_s >= self.patience_s else ""
        return f"Is an operation stuck? Yes: {self.wait.title}, for {self.waited_s:.0f} s{limit}."

    @property
    def holders(self) -> str:
        return f"{listed(self.wait.holders).capitalize()} entered {self.wait.title}."


def not_entered(scene: Scene, cause: str, causes: dict[Rank, str], *, convicted: bool = True) -> Finding:
    named = sorted(causes, key=lambda rank: (causes[rank] != cause, rank.number))
    here = [rank for rank in named if rank in scene.wait.absent + scene.wait.halted] or named
    verb = "finished" if here[0] in scene.wait.halted else "entered"
    elsewhere = [rank for rank in named if rank not in here]
    summary = f"{located(here)} {have(here)} not {verb} {scene.wait.title}; {scene.victims}."
    if elsewhere:
        summary += f" {located(elsewhere)} {have(elsewhere)} held up other operations."
    indirect = set(scene.waiting) - set(scene.wait.holders)
    critical = cause == "exited" or scene.waited_s >= scene.job.hang_after_s
    return Finding(
        kind="not_entered",
        cause=cause,
        severity="critical" if critical else "warning",
        remedy="restart_job" if cause == "exited" else "investigate",
        culprits=numbers(named) if convicted else (),
        suspects=() if convicted else numbers(named),
        hung=scene.waited_s >= scene.patience_s,
        summary=summary,
        evidence=(
            *(f"Rank {rank.number} {_state(rank, causes[rank])}." for rank in named[:_LINES_OF_EVIDENCE]),
            scene.holders,
            *([f"Held in other operations as a result: {listed(indirect)}."] if indirect else []),
        ),
        path=(
            scene.first_question,
            "Do the ranks disagree on a call? No.",
            f"Where do the waits end? At {listed(named)}.",
            f"What state is rank {named[0].number} in? It {_state(named[0], cause)}.",
        ),
        action=_action(named[0], cause),
        **scene.fields(),
    )


def _state(rank: Rank, cause: str) -> str:
    if cause == "exited":
        abrupt = rank.ending is Ending.ABRUPT
        return f"died of {rank.exception}" if rank.exception else "ended abruptly" if abrupt else "exited"
    return {
        "frozen": "is stopped by a signal or a debugger",
        "stalled": f"is alive, waits for no other rank, and has made no call for {rank.quiet_s:.0f} s",
        "device_stalled": f"has submitted operations, but its GPU has started none for {rank.quiet_s:.0f} s",
        "unknown": f"has not moved for {rank.quiet_s:.0f} s, but may be waiting in an operation that ccld cannot see",
    }[cause]


def _action(rank: Rank, cause: str) -> str:
    host = rank.host or "its host"
    if cause == "exited":
        why = "its output"
        if rank.ending is Ending.ABRUPT:
            why += f" and `dmesg` on {host} (the OOM killer leaves a line there)"
        return f"Find why rank {rank.number} left, in {why}, then restart the job. Other ranks' errors follow from it."
    return {
        "frozen": f"Resume it with `kill -CONT {rank.pid or 'PID'}` on {host}, and find what stopped it.",
        "stalled": f"See what it is doing: {stack_command([rank])}. The waiting ranks are not at fault.",
        "device_stalled": f"Look for a kernel that does not return: `nvidia-smi` and `dmesg` on {host}.",
        "unknown": f"Drain nothing yet. Compare the suspects' stacks, beginning with {stack_command([rank])}.",
    }[cause]


def _undetermined(scene: Scene, cause: str, suspects: list[Rank], answer: str, **words: Any) -> Finding:
    return Finding(
        kind="undetermined",
        cause=cause,
        severity="warning",
        remedy="investigate",
        suspects=numbers(suspects),
        path=(scene.first_question, "Do the ranks disagree on a call? No.", f"Where do the waits end? {answer}."),
        **scene.fields(),
        **words,
    )


def telemetry_missing(scene: Scene, silent: list[Rank]) -> Finding:
    hosts = ", ".join(sorted({rank.host or "?" for rank in silent})[:_LINES_OF_EVIDENCE])
    unseen = f"The agent on {hosts} has gone silent." if silent else "Some of the job's ranks were never reported."
    return _undetermined(
        scene,
        "telemetry_missing",
        [],
        "At ranks with no fresh telemetry",
        summary=f"{scene.victims} in {scene.wait.title}, for ranks that ccld cannot see.",
        evidence=(unseen, scene.holders),
        action="Check that every node is up and reports to this analyzer, through `ccld agent` or "
        "`ccld run --analyzer`.",
    )


def cycle(scene: Scene, ranks: list[Rank], waits: list[Wait]) -> Finding:
    return _undetermined(
        scene,
        "insufficient_evidence",
        ranks,
        f"Nowhere: they go round {listed(ranks)}",
        summary=f"{located(ranks)} have waited for each other for {scene.waited_s:.0f} s.",
        evidence=tuple(
            f"In {wait.title}: {listed(wait.holders)}, waiting for {listed(wait.absent)}."
            for wait in sorted(waits, key=lambda wait: wait.anchor)[:_LINES_OF_EVIDENCE]
        ),
        action=f"Compare the order of these ranks' calls, beginning with {stack_command(ranks)}.",
    )


def nobody_missing(scene: Scene) -> Finding:
    return _undetermined(
        scene,
        "insufficient_evidence",
        [],
        "In an operation or a call that lacks no rank",
        summary=f"{scene.victims} in {scene.wait.title}, and no rank is to be seen holding them up.",
        evidence=(scene.holders,),
        action="Check the network and the GPUs of the job's hosts, and whether some ranks are still creating a group.",
    )
