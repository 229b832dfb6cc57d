"""The Fleet dashboard, which shows the jobs that have a fault and the hosts that are blamed."""

from _boards import board, hidden_label
from _panels import counts, graph, number
from _tables import JOB_URL, Column, table
from _verdicts import LEVELS, SEVERITIES, WITH_PAGE, diagnoses, ranks_by_state, worst_level
from grafana_foundation_sdk.builders import table as tables
from grafana_foundation_sdk.builders.dashboard import Dashboard

_LOST_TO_FAULTS = 'ccld_diagnosis_slowdown_ratio and on (instance, id) ccld_diagnosis_info{severity!="info"}'


def fleet() -> Dashboard:
    dashboard = board("ccld-fleet", "The diagnoses of all jobs, and the hosts that they blame.")
    panels = [
        number("Critical", "Open diagnoses.", 'sum(ccld_diagnoses{severity="critical"})', alarm="red"),
        number("Warnings", "Open diagnoses.", 'sum(ccld_diagnoses{severity="warning"})', alarm="orange"),
        number(
            "Drains advised",
            "Diagnoses that blame a host's hardware and advise draining the host.",
            'count(ccld_diagnosis_info{remedy="drain_host"}) or 0 * count(ccld_analyzer_info)',
            alarm="red",
        ),
        number("Jobs running", "Attempts that have not ended.", "sum(ccld_jobs)"),
        number("Ranks", "Ranks of the running jobs.", "sum(ccld_ranks)"),
        number(
            "Not reporting",
            "Silent agents, and analyzers that do not answer. If this is above 0, a fault may be missing here.",
            'sum(ccld_silent_agents or 1 - up{job="ccld-analyzer"} > 0)',
            alarm="orange",
        ),
        diagnoses('severity!="info"', "No warning or critical diagnosis"),
        _jobs(),
        _hosts(),
        ranks_by_state("ccld_ranks"),
        counts(
            "Open diagnoses", "Summed over all jobs.", "{{severity}}", "sum by (severity) (ccld_diagnoses)", SEVERITIES
        ),
        graph(
            "Step time lost to slowdowns",
            "The ten jobs that lose the largest share of step time, each by its costliest warning.",
            "percentunit",
            {"{{job_name}}": f"topk(10, max by (job_name, attempt_id) ({_LOST_TO_FAULTS}))"},
        ).no_value("No slowdown"),
        graph(
            "Operations",
            "Summed over all ranks. A drop with no diagnosis may come from a shared service, such as the file system.",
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
            "The most severe come first. An analyzer exports up to 256 jobs: those with faults, and then the largest.",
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
    blamed = f'max_over_time(ccld_diagnosis_info{{host!="", severity!="info"}}[$__range]) {WITH_PAGE}'
    return (
        table(
            "Blamed hosts",
            "Hosts blamed in this time range, for any cause. A host blamed in several jobs is probably faulty.",
            [f"count by (host, page) (max by (host, page, job_key) ({blamed}))"],
            [
                Column("host", "Host", link=("All blamed hosts", "${__data.fields.page:raw}/#/hosts")),
                Column("Value", "In jobs", width=90),
                Column("page"),
            ],
            empty="None",
            order="-In jobs",
        )
        .span(7)
        .height(10)
    )
