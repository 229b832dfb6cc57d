"""An analyzer that reviews a simulated job each time it has been reported, and how well it did."""

from collections.abc import Iterator
from typing import NamedTuple

from ccld_analyzer.monitor.ledger import Ledger
from ccld_analyzer.schema.report import Diagnosis

from .feeding import run

_UNIX_OFFSET_S = 1.8e9
# A verdict has this long from the onset, and at least so many of the slowed steps.
_PATIENCE_S, _PATIENCE_STEPS = 60.0, 60


class Outcome(NamedTuple):
    standing: list[Diagnosis]  # open at the end
    verdict: Diagnosis | None  # the one of them that has the right class and ranks
    right: bool  # there is one, and nothing else above info
    wronged: set[int]  # innocent ranks that were culprits at any moment
    seconds: float | None  # from the onset to the first right verdict


def watch(scenario, seconds: float) -> Iterator[tuple[float, list[Diagnosis]]]:
    """Yields all diagnoses so far, open and resolved."""
    ledger = None
    for now, job in run(scenario, seconds):
        ledger = ledger or Ledger(job, "launch")
        ledger.review(now, now + _UNIX_OFFSET_S, ended=False)
        yield now, ledger.diagnoses


def slowed_step_s(scenario) -> float:
    return scenario.step_s / (1 - scenario.truth.slowdown)


def judge(scenario) -> Outcome:
    """Watches a faulty job until its verdict is overdue."""
    truth, wronged, seconds = scenario.truth, set(), None
    for now, diagnoses in watch(scenario, truth.onset_s + max(_PATIENCE_S, _PATIENCE_STEPS * slowed_step_s(scenario))):
        standing = [diagnosis for diagnosis in diagnoses if diagnosis.state == "open"]
        wronged.update(*(truth.wronged(diagnosis, now) for diagnosis in standing))
        matching = sorted(filter(truth.matches, standing), key=lambda diagnosis: diagnosis.cause != truth.cause)
        verdict = matching[0] if matching and now > truth.onset_s else None
        if verdict and seconds is None:
            seconds = now - truth.onset_s
    alone = all(diagnosis is verdict or diagnosis.severity == "info" for diagnosis in standing)
    return Outcome(standing, verdict, verdict is not None and alone, wronged, seconds)
