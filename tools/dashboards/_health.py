"""The Health dashboard, which shows whether ccld itself works and could detect a fault."""

from _boards import board, hidden_label
from _panels import counts, graph, number
from _tables import JOB_URL, Column, table
from grafana_foundation_sdk.builders import table as tables
from grafana_foundation_sdk.builders import timeseries
from grafana_foundation_sdk.builders.dashboard import Dashboard, Row

_ANALYZER, _AGENT = '{job="ccld-analyzer"}', '{job="ccld-agent"}'
_TROUBLES = {
    "does not answer Prometheus": f"up{_AGENT} == 0",
    "reaches no analyzer": "ccld_agent_connected == 0",
    "has stopped reading": "ccld_agent_read_age_seconds > 30",
    "refuses rings (see its log)": 'ccld_agent_rings{state="refused"} > 0',
    "a collector fails": "ccld_agent_collector_up == 0",
}


def health() -> Dashboard:
    dashboard = board("ccld-health", "The health of ccld's own analyzers and agents.")
    top = [
        number("Analyzers down", "Analyzers that do not answer.", f"sum(1 - up{_ANALYZER})", alarm="red"),
        number("Agents connected", "This includes the agents built into `ccld run`.", "sum(ccld_agents)"),
        number("Silent agents", "Hosts whose ranks are no longer reported.", "sum(ccld_silent_agents)", alarm="orange"),
        number("Shedding", "Analyzers too busy to look for slowdowns.", "sum(ccld_shedding)", alarm="orange"),
        number("Behind on the database", "Analyzers that cannot save.", "sum(ccld_database_behind)", alarm="orange"),
        number(
            "Webhook events lost",
            "Events that were refused or dropped in this time range.",
            'round(sum(increase(ccld_webhook_deliveries_total{outcome!="delivered"}[$__range])))',
            alarm="orange",
        ),
        _troubled_agents(),
        _dropping("Records dropped, by agent", "instance", "ccld_agent", [Column("instance", "Agent")]),
        _dropping(
            "Records dropped, by job",
            "job_name, attempt_id",
            "ccld_job",
            [Column("job_name", "Job", link=("This job's dashboard", JOB_URL)), Column("attempt_id")],
        ),
    ]
    for panel in top:
        dashboard.with_panel(panel)
    for title, panels in (("Analyzers", _analyzers()), ("Agents", _agents())):
        dashboard.with_row(Row(title))
        for panel in panels:
            dashboard.with_panel(panel.span(8).height(7))
    return dashboard.with_variable(hidden_label("page", "ccld_analyzer_info"))


def _rate(counter: str) -> str:
    """Return a counter's rate query. Agents are scraped only every 30 s, so their counters get a longer window."""
    return f"rate({counter}[{'5m' if 'agent' in counter else '$__rate_interval'}])"


def _troubled_agents() -> tables.Panel:
    found = [f'label_replace({test}, "trouble", "{text}", "", "")' for text, test in _TROUBLES.items()]
    silent = 'label_replace(ccld_silent_agent_info, "trouble", "is silent, with ranks running", "", "")'
    found.append(f'label_join({silent}, "instance", "", "host")')
    return table(
        "Agents in trouble",
        "A problem with an agent does not mean that its ranks are at fault.",
        [f"max by (instance, trouble, collector) ({' or '.join(found)})"],
        [Column("instance", "Agent"), Column("trouble", "Trouble"), Column("collector", "Collector", width=110)],
        empty="None",
        order="Agent",
    ).span(12)


def _dropping(title: str, labels: str, prefix: str, columns: list[Column]) -> tables.Panel:
    return table(
        title,
        "The top ten in this time range. A ring overflows when its agent is down or short of CPU time.",
        [f"topk(10, round(sum by ({labels}) (increase({prefix}_dropped_records_total[$__range]))))"],
        [*columns, Column("Value", "Records", unit="short", width=90)],
        empty="Nothing to count",
        order="-Records",
    ).span(6)


def _analyzers() -> list[timeseries.Panel]:
    lag = f"histogram_quantile(0.99, sum by (instance, le) ({_rate('ccld_batch_lag_seconds_bucket')}))"
    return [
        graph(
            "Load",
            "The share of time that the analyzer is busy. After 10 s above 90%, it stops looking for slowdowns.",
            "percentunit",
            {"{{instance}}": "ccld_busy_ratio"},
        ).max(1),
        graph(
            "Lag",
            "How long the slowest 1% of batches wait to be read, and the time since the last review. "
            "Verdicts come that much later.",
            "s",
            {"batches {{instance}}": lag, "review {{instance}}": "ccld_review_age_seconds"},
        ),
        graph("Memory", "Resident memory.", "bytes", {"{{instance}}": f"process_resident_memory_bytes{_ANALYZER}"}),
        graph(
            "Batches",
            "Each agent sends about one batch a second.",
            "cps",
            {
                "received": f"sum({_rate('ccld_batches_total')})",
                "refused: {{reason}}": f"sum by (reason) ({_rate('ccld_refusals_total')})",
            },
        ),
        graph(
            "Webhook",
            "Events in the 5 minutes before each point, and events that are waiting to be delivered.",
            "short",
            {
                "{{outcome}}": "round(sum by (outcome) (increase(ccld_webhook_deliveries_total[5m])))",
                "retries": "round(sum(increase(ccld_webhook_retries_total[5m])))",
                "waiting": "sum(ccld_webhook_queue_length)",
            },
            {"delivered": "green", "refused": "red", "dropped": "dark-red", "retries": "orange", "waiting": "blue"},
        ).decimals(0),
        graph(
            "Left out of the metrics",
            "Items beyond the limits on the number of series. The status page and REST still show them.",
            "short",
            {"{{kind}}": "sum by (kind) (ccld_left_out)"},
        ).decimals(0),
    ]


def _agents() -> list[timeseries.Panel]:
    reading = f"{_rate('ccld_agent_read_duration_seconds_sum')} / {_rate('ccld_agent_read_duration_seconds_count')}"
    stacks = "round(sum by (outcome) (increase(ccld_agent_stacks_total[5m])))"
    return [
        graph(
            "Agents",
            "Agents that Prometheus lists, and agents that are connected to an analyzer.",
            "locale",
            {"known": f"count(up{_AGENT})", "connected": "sum(ccld_agent_connected)"},
        ).decimals(0),
        counts(
            "Rings",
            "Each rank has one ring. A dead rank's ring is kept for up to 10 minutes.",
            "{{state}}",
            "sum by (state) (ccld_agent_rings)",
            {"live": "green", "dead": "#8e8e8e", "refused": "red"},
        ),
        graph(
            "Records",
            "Records read from rings, and records overwritten before they were read.",
            "cps",
            {
                "read": f"sum({_rate('ccld_agent_records_total')})",
                "dropped": f"sum({_rate('ccld_agent_dropped_records_total')})",
            },
            {"read": "green", "dropped": "red"},
        ),
        _spread("Time to read a node's rings", "An agent reads its rings once a second.", "s", reading),
        _spread(
            "CPU",
            "An agent's share of one core. Eight busy ranks take about 4%.",
            "percentunit",
            _rate(f"process_cpu_seconds_total{_AGENT}"),
        ),
        graph(
            "Stacks",
            "Stack requests in the 5 minutes before each point. If all fail, the agents may lack CAP_SYS_PTRACE.",
            "short",
            {"{{outcome}}": stacks},
            {"taken": "green", "failed": "red"},
        ).decimals(0),
    ]


def _spread(title: str, meaning: str, unit: str, expression: str) -> timeseries.Panel:
    return graph(title, meaning, unit, {"median": f"quantile(0.5, {expression})", "highest": f"max({expression})"})
