"""Is anything wrong, in which job, and on which host?"""

from _boards import board, hidden_label
from _panels import counts, graph, number
from _tables import JOB_URL, Column, table
from _verdicts import LEVELS, SEVERITIES, WITH_PAGE, diagnoses, ranks_by_state, worst_level
from grafana_foundation_sdk.builders import table as tables
from grafana_foundation_sdk.builders.dashboard import Dashboard


def fleet() -> Dashboard:
    dashboard = board("ccld-fleet", "Every job's verdicts, and the hosts that they convict.")
    panels = [
        number("Critical", "Open diagnoses.", 'sum(ccld_diagnoses{severity="critical"})', alarm="red"),
        number("Warnings", "Open diagnoses.", 'sum(ccld_diagnoses{severity="warning"})', alarm="orange"),
        number(
            "Drains asked for",
            "Diagnoses below whose evidence is against a host's hardware.",
            'count(ccld_diagnosis_info{remedy="drain_host"}) or 0 * count(ccld_analyzer_info)',
            alarm="red",
        ),
        number("Jobs running", "Attempts that have not ended.", "sum(ccld_jobs)"),
        number("Ranks", "Of those jobs.", "sum(ccld_ranks)"),
        number(
            "Lost sight of",
            "Silent agents, and analyzers that do not answer. Above 0, this page may be missing a fault.",
            'sum(ccld_silent_agents or 1 - up{job="ccld-analyzer"} > 0)',
            alarm="orange",
        ),
        diagnoses('severity!="info"', "No warning or critical diagnosis"),
        _jobs(),
        _hosts(),
        ranks_by_state("ccld_ranks"),
        counts("Open diagnoses", "Of all jobs.", "{{severity}}", "sum by (severity) (ccld_diagnoses)", SEVERITIES),
        graph(
            "Step time lost to slowdowns",
            "The ten jobs that lose the largest share, each by its costliest diagnosis.",
            "percentunit",
            {"{{job_name}}": "topk(10, max by (job_name, attempt_id) (ccld_diagnosis_slowdown_ratio))"},
        ).no_value("No slowdown"),
        graph(
            "Operations",
            "Of all ranks. A drop with no diagnosis may be something that all jobs share, such as the file system.",
            "ops",
            {"operations": "sum(rate(ccld_operations_total[$__rate_interval]))"},
        ),
    ]
    for panel in panels:
        dashboard.with_panel(panel)
    return dashboard.with_variable(hidden_label("page", "ccld_analyzer_info"))


def _jobs() -> tables.Panel:
    return (
        table(
            "Jobs",
            "The worst first. An analyzer gives series for 256 jobs: those in trouble, and then the largest.",
            [
                "max by (attempt_id, job_name, job_key, attempt, user) (ccld_job_info)",
                f"{worst_level()} and on (attempt_id) ccld_job_info",
                "sum by (attempt_id) (ccld_job_ranks)",
                "max by (attempt_id) (ccld_job_step_seconds)",
                "1000 * max by (attempt_id) (ccld_job_start_time_seconds)",
            ],
            [
                Column("Value #B", "Worst", words=LEVELS, width=90),
                Column("job_name", "Job", link=("This job's dashboard", JOB_URL)),
                Column("job_key", "Key"),
                Column("attempt", "Attempt", width=80),
                Column("user", "User", width=100),
                Column("Value #C", "Ranks", unit="locale", width=80),
                Column("Value #D", "Step", unit="s", width=90),
                Column("Value #E", "Began", unit="dateTimeFromNow", width=150),
                Column("attempt_id"),
            ],
            empty="No job is running",
            order="-Worst",
        )
        .span(17)
        .height(10)
    )


def _hosts() -> tables.Panel:
    convicted = f'max_over_time(ccld_diagnosis_info{{host!="", severity!="info"}}[$__range]) {WITH_PAGE}'
    return (
        table(
            "Hosts convicted",
            "In this time range, for any cause. A host that is named in several jobs is the likelier fault.",
            [f"count by (host, page) (max by (host, page, job_key) ({convicted}))"],
            [
                Column("host", "Host", link=("Convictions of all hosts", "${__data.fields.page:raw}/#/hosts")),
                Column("Value", "In jobs", width=90),
                Column("page"),
            ],
            empty="None",
            order="-In jobs",
        )
        .span(7)
        .height(10)
    )
