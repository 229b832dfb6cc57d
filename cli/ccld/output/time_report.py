"""Formats a job's time report: the time breakdown, suggested fixes, lost GPU-hours and bandwidths."""

from collections.abc import Iterator
from typing import Any

from rich.text import Text

from ccld_analyzer.diagnosis.units import amount, duration, size

from .messages import counted, plain
from .terminal import labelled, table, verdict

_PARTS = {
    "computation": "computation",
    "waiting": "waiting for late ranks",
    "transfer": "transfer",
    "launch_overhead": "launch overhead",
}
_BAR_WIDTH = 40
_FIXES_AT_CLOSE = VERDICTS_AT_CLOSE = 3


def closing_verdicts(diagnoses: list[dict[str, Any]]) -> Text:
    """Format the diagnoses that a job crashed or hung with, for its last lines. The earliest, given first, is last."""
    texts: list[Text] = []
    for diagnosis in reversed(diagnoses[:VERDICTS_AT_CLOSE]):
        _, *lines = verdict(diagnosis).split()
        what = f"{diagnosis['class']}/{diagnosis['cause']}"
        heading = Text(plain(f"ccld: the verdict on job {diagnosis['job']} is {what}"), "bold red")
        texts += heading, *lines
    return Text("\n").join(texts)


def closing_summary(job: str, report: dict[str, Any]) -> Text:
    """Format the short report that `ccld run` prints when its job ends with no such verdict."""
    lines = [("Time", ", ".join(f"{words} {report['shares'][part]:.0%}" for part, words in _PARTS.items()))]
    if report["hidden_share"]:
        lines.append(("", _hidden(report)))
    for place, fix in enumerate(report["fixes"][:_FIXES_AT_CLOSE]):
        lines.append(("" if place else "Fix", _fix_and_gain(fix)))
    if report["fixes"] or report["lost_gpu_hours"]:
        lines.append(("Lost", _lost(report)))
    lines += [("" if place else "Note", note) for place, note in enumerate(report["notes"])]
    return Text(plain(f"ccld: where the time went (job {job}; {_span(report)})") + labelled(lines))


def whole_report(report: dict[str, Any], halted_by: list[dict[str, Any]]) -> Text:
    """Format the full report that `ccld report` prints. It ends with the diagnoses that have halted the job."""
    attempt = f", attempt {report['attempt']}" if report["attempt"] else ""
    heading = f"Job {report['job']}{attempt}" + (f": {_span(report)}" if report["shares"] else "")
    sections = [
        Text(plain(heading), "bold"),
        *_breakdown(report),
        *_fixes(report),
        Text(f"Lost so far: {_lost(report)}"),
    ]
    sections += [*_bandwidths(report), *(Text(f"Note: {plain(note)}") for note in report["notes"])]
    return Text("\n\n").join([*sections, closing_verdicts(halted_by)] if halted_by else sections)


def _span(report: dict[str, Any]) -> str:
    last = f"the last {duration(report['seconds'])}"
    if not report["step_seconds"]:
        return f"{last}, with no optimizer step"
    return f"{last}, {counted(report['steps'], 'step')} of {duration(report['step_seconds'])} each"


def _breakdown(report: dict[str, Any]) -> Iterator[Text]:
    if not (shares := report["shares"]):
        return
    rows: list[tuple[str, ...]] = []
    for part, words in _PARTS.items():
        each = (duration(report["step_parts"][part]).rjust(8),) if report["step_parts"] else ()
        rows.append((f"  {words}", *each, f"{shares[part]:6.1%}", "#" * round(shares[part] * _BAR_WIDTH)))
    yield table(rows) + (f"\n  {_hidden(report)}" if report["hidden_share"] is not None else "")


def _hidden(report: dict[str, Any]) -> str:
    return f"{report['hidden_share']:.0%} of communication overlaps with computation."


def _fixes(report: dict[str, Any]) -> Iterator[Text]:
    if report["fixes"]:
        text = Text("What is worth fixing")
        for place, fix in enumerate(report["fixes"], 1):
            text.append("\n" + plain(f"  {place}. {_fix_and_gain(fix)}"), "bold")
            text.append(f"\n     {plain(fix['action'])}")
        yield text
    elif report["shares"] and not report.get("halted_by"):
        yield Text("ccld found no fix that would save at least 2% of the time.")


def _fix_and_gain(fix: dict[str, Any]) -> str:
    how = "up to" if fix.get("upper_bound", True) else "about"  # an older analyzer does not say
    speed = f"{how} {1 / max(1 - fix['gain'], 0.01):.2f}x as fast"
    doubt = "" if fix["proven"] else ", or less if computation already hides that time"
    return f"{fix['summary']}: saves {how} {fix['gain']:.0%} ({speed}){doubt}."


def _lost(report: dict[str, Any]) -> str:
    lost, whole, other = (amount(report[f"{name}gpu_hours"]) for name in ("lost_", "", "not_computing_"))
    waits = f" In total, {other} GPU-hours were spent outside computation." * bool(report["shares"])
    return f"{lost} of {whole} GPU-hours, because of diagnosed faults.{waits}"


def _bandwidths(report: dict[str, Any]) -> Iterator[Text]:
    if not report["bandwidths"]:
        return
    rate = "per_step" if report["step_seconds"] else "per_second"
    heads = "COMMUNICATOR", "RANKS", "FIRST", "OPERATION", "SIZE", rate.upper().replace("_", " "), "TIME", "FIXED"
    rows: list[tuple[str, ...]] = [(*heads, "ALGBW GB/s", "BUSBW GB/s")]
    for row in report["bandwidths"]:
        times = (duration(row[name]) if row[name] is not None else "-" for name in ("seconds", "fixed_seconds"))
        rates = (row[f"{name}_bytes_per_second"] for name in ("algorithm", "bus"))
        count = "-" if row[rate] is None else amount(row[rate])
        members = row["ranks"], "-" if row["first_rank"] is None else row["first_rank"]
        cells = row["communicator"], *members, row["operation"], size(row["bytes"]), count, *times
        rows.append((*map(plain, cells), *("-" if one is None else amount(one / 1e9) for one in rates)))
    more = f"\nand {report['more_bandwidths']:,} more; see --communicator and --json" * bool(report["more_bandwidths"])
    yield table(rows) + more
