"""Panels and queries that the Fleet and Job dashboards share. `where` is a list of label matchers."""

from _panels import counts
from _tables import JOB_URL, Column, table
from grafana_foundation_sdk.builders import table as tables
from grafana_foundation_sdk.builders import timeseries

SEVERITIES = {"critical": "red", "warning": "orange", "info": "blue"}
LEVELS = {"0": ("no fault", "green"), "1": ("info", "blue"), "2": ("warning", "orange"), "3": ("critical", "red")}
WITH_PAGE = "* on (instance) group_left (page) ccld_analyzer_info"
_STATES = {
    "running": "green",
    "waiting": "yellow",
    "idle": "orange",
    "stopped": "red",
    "exited": "dark-red",
    "silent": "purple",
    "unheard": "#8e8e8e",
}


def levels(where: str = "") -> str:
    """Return a query for the open diagnoses, whose value is each one's severity as a key of LEVELS."""
    return " or ".join(
        f'{level} * ccld_diagnosis_info{{state="open", severity="{name}"{where and ", " + where}}}'
        for level, (name, _) in LEVELS.items()
        if name in SEVERITIES
    )


def worst_level(where: str = "") -> str:
    return f"max by (attempt_id) ({levels(where)} or 0 * ccld_job_info{{{where}}})"


def diagnoses(where: str, empty: str) -> tables.Panel:
    started = f"1000 * ccld_diagnosis_start_time_seconds * on (instance, id) group_right ccld_diagnosis_info{{{where}}}"
    evidence = "Evidence, stack and what to do", "${__data.fields.page:raw}/#/diagnoses/${__data.fields.id}"
    return table(
        "Diagnoses",
        "Open diagnoses, and those whose job has just ended. Click a verdict for its evidence. "
        "Drain a host only when the remedy says so, and never drain a suspect's host.",
        [f'label_join({started} {WITH_PAGE}, "verdict", "/", "class", "cause")'],
        [
            Column("severity", "Severity", words={name: (name, hue) for name, hue in SEVERITIES.items()}, width=90),
            Column("job_name", "Job", link=("This job's dashboard", JOB_URL)),
            Column("verdict", "Verdict", link=evidence, width=270),
            Column("host", "Culprit's host", link=evidence),
            Column("rank", "Culprit rank", width=120),
            Column("remedy", "Remedy", words={"drain_host": ("drain_host", "red")}, width=110),
            Column("suspect_host", "Suspects' hosts"),
            Column("suspect_rank", "Suspect ranks", width=130),
            Column("state", "State", words={"resolved": ("job ended", "text")}, width=100),
            Column("Value", "Began", unit="dateTimeFromNow", width=150),
            *map(Column, ("id", "attempt_id", "page")),
        ],
        empty=empty,
        order="Severity",
    )


def ranks_by_state(series: str) -> timeseries.Panel:
    return counts(
        "Ranks by state",
        "Waiting: stuck in an operation, usually as a victim. Idle: in no operation, and making no call. "
        "Stopped: by a signal or its cgroup. "
        "Silent: its agent has stopped reporting. Unheard: no agent has reported it.",
        "{{state}}",
        f"sum by (state) ({series})",
        _STATES,
    )
