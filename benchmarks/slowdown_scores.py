"""Judges ccld's verdicts on recordings, and those of CCL-D's published rule, and prints them as Markdown."""

import collections
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime

import published_rule

from support.lab import verdict
from support.slowdowns.recordings import Recording, replay
from support.slowdowns.truth import Truth

RIGHT_TARGET = 0.95
NOTHING, SEVERAL = "nothing", "several"
CLASSES = ("computation_slow", "communication_slow", "mixed_slow", NOTHING)


@dataclass(frozen=True)
class Answer:
    kind: str  # the class, at the end of the run
    right: bool
    innocent: list[int]  # culprits at any moment
    words: str


@dataclass(frozen=True)
class Result:
    truth: Truth
    minutes: float
    ccld: Answer
    published: Answer
    seconds: float | None  # from the onset to the first right verdict
    cost_error: float | None
    onset_error_s: float | None

    @property
    def in_time(self) -> bool:
        return self.seconds is not None and self.seconds <= self.truth.limit_s


def judge(recording: Recording, *, live: bool) -> Result:
    truth, changes = recording.truth, recording.live if live else _replayed(recording)
    last, ever = changes[-1][1], [diagnosis for _, diagnoses in changes for diagnosis in diagnoses]
    judged = last if truth.kind else ever
    # A right verdict may be at info. In a healthy run, nothing at info counts.
    counted = [one for one in judged if one["severity"] != "info" or (truth.kind and one["state"] == "open")]
    kinds = {one["class"] for one in counted}
    ccld = Answer(
        SEVERAL if len(kinds) > 1 else next(iter(kinds), NOTHING),
        truth.is_right(judged),
        truth.innocent(ever),
        "; ".join(map(_words, last)) or NOTHING,
    )
    seconds = cost_error = onset_error_s = None
    if truth.kind:
        seconds = next((at - truth.onset for at, diagnoses in changes if truth.is_right(diagnoses)), None)
    if truth.kind and ccld.right:
        matching = truth.matching(last)
        started = min(datetime.fromisoformat(one["started_at"]).timestamp() for one in matching)
        onset_error_s = started - recording.unix_offset_s - truth.onset
        if truth.cost is not None:
            cost_error = max(one["slowdown"] or 0 for one in matching) - truth.cost
    heard = [at for at, batch in recording.batches if batch.tables.positions]
    minutes = (heard[-1] - heard[0]) / 60 if heard else 0
    return Result(truth, minutes, ccld, _published(recording), seconds, cost_error, onset_error_s)


def _replayed(recording: Recording) -> list[tuple[float, list[dict]]]:
    changes, by_attempt = [(0.0, [])], {}
    for now, job, diagnoses in replay(recording):
        by_attempt[job.key, job.attempt] = diagnoses
        if (every := [one for found in by_attempt.values() for one in found]) != changes[-1][1]:
            changes.append((now, every))
    return changes


def _words(diagnosis: dict) -> str:
    kind, culprits, suspects = verdict(diagnosis)
    named = f" {culprits}" * bool(culprits) + f" suspects {suspects}" * bool(suspects)
    return kind + named + " (resolved)" * (diagnosis["state"] != "open")


def _published(recording: Recording) -> Answer:
    """Its latest alarm stands."""
    truth, alarms = recording.truth, published_rule.alarms(recording)
    if not alarms:
        return Answer(NOTHING, truth.kind is None, [], NOTHING)
    last = alarms[-1]
    named = last.ranks <= set(truth.suspects) or last.ranks == set(truth.culprits)
    innocent = {rank for alarm in alarms for rank in alarm.ranks} - {*truth.culprits, *truth.suspects}
    return Answer(last.kind, last.kind == truth.kind and named, sorted(innocent), f"{last.kind} {sorted(last.ranks)}")


def report(results: list[Result]) -> bool:
    """Returns whether every target is met."""
    families = collections.defaultdict(list)
    for result in sorted(results, key=lambda result: result.truth.family):
        families[result.truth.family].append(result)
    _table(
        ["Run", "ccld", "Right", "After", "True cost", "Error of cost", "Error of onset", "CCL-D", "Right"],
        (_run_row(result) for of_family in families.values() for result in of_family),
    )
    _table(
        ["Fault", "Runs", "Right", "Innocent culprit", "Median", "Slowest", "Limit", "In time", "CCL-D right"],
        (_family_row(family, of_family) for family, of_family in [*families.items(), ("all", results)]),
    )
    _errors(results)
    _confusion("ccld", results, lambda result: result.ccld)
    _confusion("CCL-D's rule", results, lambda result: result.published)
    print(f"{published_rule.SCALING}\n")
    targets = _targets(results)
    _table(["Target", "Measured", "Met"], ([target, measured, _yes(met)] for target, measured, met in targets))
    print("Ranks outnumber cores, so a jittered sleep stands for computation. A healthy step takes about 100 ms.")
    return all(met for *_, met in targets)


def _run_row(result: Result) -> list[object]:
    wronged = f", wronged {result.ccld.innocent}" * bool(result.ccld.innocent)
    figures = (
        _figure("{:.1f} s", result.seconds),
        _figure("{:.1%}", result.truth.cost),
        _figure("{:+.1%}", result.cost_error),
        _figure("{:+.1f} s", result.onset_error_s),
    )
    ours, theirs = result.ccld, result.published
    return [result.truth.name, ours.words, _yes(ours.right) + wronged, *figures, theirs.words, _yes(theirs.right)]


def _family_row(family: str, results: list[Result]) -> list[object]:
    times = [result.seconds for result in results if result.seconds is not None]
    limits = {result.truth.limit_s for result in results}
    due = [result.in_time for result in results if result.truth.limit_s]
    return [
        family,
        len(results),
        sum(result.ccld.right for result in results),
        sum(bool(result.ccld.innocent) for result in results),
        *(f"{pick(times):.1f} s" if times else "" for pick in (statistics.median, max)),
        _figure("{} s", *limits) if len(limits) == 1 else "",
        f"{sum(due)} of {len(due)}" if due else "",
        sum(result.published.right for result in results),
    ]


def _errors(results: list[Result]) -> None:
    rows = []
    for label, form, errors in (
        ("`slowdown`, as a share of step time", "{:.1%}", [result.cost_error for result in results]),
        ("`started_at`, which is in whole seconds", "{:.1f} s", [result.onset_error_s for result in results]),
    ):
        if sizes := [abs(error) for error in errors if error is not None]:
            rows.append([label, len(sizes), form.format(statistics.median(sizes)), form.format(max(sizes))])
    if rows:
        _table(["Error of", "Runs", "Median", "Largest"], rows)


def _confusion(who: str, results: list[Result], answer: Callable[[Result], Answer]) -> None:
    """A row for each true class, and a column for each class given."""
    given = [*CLASSES, *sorted({answer(result).kind for result in results} - set(CLASSES))]
    rows = []
    for kind in CLASSES:
        if answers := [answer(result) for result in results if (result.truth.kind or NOTHING) == kind]:
            counts = collections.Counter(one.kind for one in answers)
            right, innocent = sum(one.right for one in answers), sum(bool(one.innocent) for one in answers)
            rows.append([kind, *(counts[column] for column in given), f"{right} of {len(answers)}", innocent])
    _table([f"True class, and that of {who}", *given, "Right ranks too", "Innocent culprit"], rows)


def _targets(results: list[Result]) -> list[tuple[str, str, bool]]:
    right, theirs = sum(result.ccld.right for result in results), sum(result.published.right for result in results)
    innocent = sum(bool(result.ccld.innocent) for result in results)
    targets = [("no innocent culprit at any moment", f"{innocent} runs had one", not innocent)]
    if due := [result.in_time for result in results if result.truth.limit_s]:
        targets += [
            (
                f"right in at least {RIGHT_TARGET:.0%}",
                f"{right} of {len(results)}",
                right / len(results) >= RIGHT_TARGET,
            ),
            ("ahead of CCL-D's rule", f"{right} against {theirs}", right > theirs),
            ("named within the limit", f"{sum(due)} of {len(due)}", all(due)),
        ]
    if healthy := [result for result in results if result.truth.kind is None]:
        alarmed, minutes = sum(not result.ccld.right for result in healthy), sum(result.minutes for result in healthy)
        measured = f"{alarmed} of {len(healthy)} runs had one, in {minutes:.1f} job-minutes"
        targets.append(("no diagnosis above `info` in a healthy job", measured, not alarmed))
    return targets


def _table(head: list[str], rows: Iterable[list[object]]) -> None:
    for row in (head, ["---"] * len(head), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print()


def _figure(form: str, value: float | None) -> str:
    return "" if value is None else form.format(value)


def _yes(so: bool) -> str:
    return "yes" if so else "no"
