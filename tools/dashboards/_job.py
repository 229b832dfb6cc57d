"""The Job dashboard, which shows the history of one attempt of one job."""

from _boards import board, hidden_label, link, variable
from _panels import graph, number, timeline
from _tables import JOB_URL, Column, table
from _verdicts import LEVELS, diagnoses, levels, ranks_by_state, worst_level
from grafana_foundation_sdk.builders import statetimeline, timeseries
from grafana_foundation_sdk.builders import table as tables
from grafana_foundation_sdk.builders.dashboard import Dashboard, QueryVariable
from grafana_foundation_sdk.models.common import GraphDrawStyle, VisibilityMode
from grafana_foundation_sdk.models.dashboard import VariableSort

# Grafana leaves a double quote in a variable as it is, so a job's name or key never goes into a query.
_JOB = 'attempt_id="$job"'
# A job that crashed between two scrapes has only a diagnosis.
_KNOWN = f'{{__name__=~"ccld_job_info|ccld_diagnosis_info", {_JOB}}}'
_IN_RANGE = "(max_over_time(ccld_job_info{0}[$__range]) or max_over_time(ccld_diagnosis_info{0}[$__range]))"
_RATIO_COLOURS = {"lowest": "super-light-blue", "median": "blue", "highest": "purple"}


def job() -> Dashboard:
    dashboard = board("ccld-job", "One attempt of one job.", "/#/jobs/${job_key:percentencode}?attempt=${attempt}")
    dashboard.with_variable(_choice())
    for label in ("job_key", "attempt", "instance"):
        dashboard.with_variable(hidden_label(label, _KNOWN))
    dashboard.with_variable(hidden_label("page", 'ccld_analyzer_info{instance="$instance"}'))
    panels = [
        number("Worst", "The job's most severe open diagnosis.", worst_level(_JOB), words=LEVELS).no_value(
            "not running"
        ),
        number("Ranks", "All of the job's ranks, reported or not.", f"sum(ccld_job_ranks{{{_JOB}}})"),
        number("Waiting", "Ranks stuck in an operation.", f'sum(ccld_job_ranks{{{_JOB}, state="waiting"}})'),
        number("Steps", "Optimizer steps in this attempt.", f"max(ccld_job_steps_total{{{_JOB}}})"),
        number("Age", "Time since the attempt began.", f"time() - max(ccld_job_start_time_seconds{{{_JOB}}})").unit(
            "dtdurations"
        ),
        number(
            "Blind spots",
            "Things that ccld cannot see of this job. The status page lists them.",
            f"max(ccld_job_blind_spots{{{_JOB}}})",
            alarm="orange",
        ),
        diagnoses(_JOB, "No open diagnosis").height(5),
        _history(),
        ranks_by_state(f"ccld_job_ranks{{{_JOB}}}"),
        graph(
            "Step time",
            "The median over ranks. The line has a gap while no step ends. The job must use a torch optimizer.",
            "s",
            {"step": f"max(ccld_job_step_seconds{{{_JOB}}})"},
        ),
        graph(
            "Time outside operations",
            "A straggler computes while the others wait, so its share rises as the median falls.",
            "percentunit",
            _ratios("compute"),
            _RATIO_COLOURS,
        ).max(1),
        _highest_rank("The rank that computes longest", "compute"),
        graph(
            "Operations",
            "Operations of all ranks, and records that were overwritten before an agent read them.",
            "ops",
            {
                "operations": f"sum(rate(ccld_job_operations_total{{{_JOB}}}[$__rate_interval]))",
                "dropped records": f"sum(rate(ccld_job_dropped_records_total{{{_JOB}}}[$__rate_interval]))",
            },
            {"operations": "green", "dropped records": "red"},
        ),
        _attempts(),
        *_plans(),
    ]
    for panel in panels:
        dashboard.with_panel(panel)
    return dashboard


def _choice() -> QueryVariable:
    titled = f'label_join({_IN_RANGE.format("")}, "title", " \N{MIDDLE DOT} ", "job_name", "job_key", "attempt")'
    return (
        variable("job", f"query_result(max by (attempt_id, title) ({titled}))")
        .label("Job \N{MIDDLE DOT} key \N{MIDDLE DOT} attempt")
        .regex(r'/^\{attempt_id="(?<value>\w+)",title="(?<text>.*)"\} \S+ \S+$/')
        .sort(VariableSort.ALPHABETICAL_CASE_INSENSITIVE_ASC)
    )


def _history() -> statetimeline.Panel:
    ended = f'-1 * ccld_diagnosis_info{{state="resolved", {_JOB}}}'
    return timeline(
        "Diagnoses over time",
        "Each row names the culprit's host and rank, if there is one. Click a row to see the evidence.",
        "{{cause}} {{host}} {{rank}}",
        f"max by (id, cause, host, rank) ({levels(_JOB)} or {ended})",
        {"-1": ("job ended", "#8e8e8e"), **LEVELS},
    ).data_links([link("Evidence", "${page:raw}/#/diagnoses/${__field.labels.id}").target_blank(True)])


def _plans() -> list[timeseries.Panel]:
    def lines(**legends: str) -> dict[str, str]:
        return {f"{legend}, {{{{of}}}}": f"max by (of) (ccld_job_{name}{{{_JOB}}})" for name, legend in legends.items()}

    panels = [
        graph(
            "Time against plan",
            "A rank's computing time divided by its planned time, relative to its peers. A healthy rank is at 100%.",
            "percentunit",
            _ratios("plan"),
            _RATIO_COLOURS,
        ),
        _highest_rank("The rank furthest over its plans", "plan"),
        graph(
            "Planned and measured time",
            "Computing time in a step: the mean over ranks, and the highest, for which the others wait. A gap between "
            "planned and measured is the cost model's error.",
            "s",
            lines(planned_seconds="planned", measured_seconds="measured"),
        ).span(8),
        graph(
            "Parallel size and passes",
            "The mean and the highest over ranks in a step. A rank accumulates gradients over its passes.",
            "none",
            lines(plan_parallel_size="parallel size", plan_passes="passes"),
        ).span(8),
        graph(
            "Recomputed layers",
            "The mean and the highest over ranks in a step. Recomputation costs time and saves memory.",
            "percentunit",
            lines(plan_recomputed_ratio="layers"),
        )
        .max(1)
        .span(8),
    ]
    return [panel.no_value("No trainer reports plans") for panel in panels]


def _ratios(kind: str) -> dict[str, str]:
    return {
        "{{of}}": f"max by (of) (ccld_job_{kind}_ratio{{{_JOB}}})",
        "rank {{rank}} on {{host}}": f"max by (rank, host) (ccld_rank_{kind}_ratio{{{_JOB}}})",
    }


def _highest_rank(title: str, kind: str) -> timeseries.Panel:
    return (
        graph(
            title,
            "Scattered points are chance. A flat row means that one rank is always last. Only a diagnosis blames it.",
            "none",
            {"rank": f"max(ccld_job_highest_{kind}_rank{{{_JOB}}})"},
        )
        .decimals(0)
        .draw_style(GraphDrawStyle.POINTS)
        .show_points(VisibilityMode.ALWAYS)
        .point_size(4)
    )


def _attempts() -> tables.Panel:
    same_job = f"{_IN_RANGE.format('')} and on (job_key) {_IN_RANGE.format(f'{{{_JOB}}}')}"
    started = "1000 * max by (attempt_id) (last_over_time(ccld_job_start_time_seconds[$__range]))"
    return table(
        "Attempts",
        "This job's attempts in this time range. A restart or a requeue begins a new one.",
        [f"max by (attempt_id, attempt) ({same_job}) * on (attempt_id) group_left () ({started})"],
        [
            Column("attempt", "Attempt", link=("That attempt", JOB_URL)),
            Column("Value", "Began", unit="dateTimeAsIso"),
            Column("attempt_id"),
        ],
        empty="None",
        order="-Began",
    ).span(12)
