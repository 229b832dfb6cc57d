"""The shipped rules and dashboards, on a real Prometheus that scrapes an analyzer and an agent of faulty gloo jobs."""

import contextlib
import re
import subprocess
import sys
from types import SimpleNamespace
from urllib.parse import quote

import pytest

from support import served
from support.faults.layouts import grid
from support.faults.trial import prelude
from support.lab import Lab, free_port, wait_for
from support.paths import ROOT
from support.programs import needs
from support.system.grafana import FOLDER, Dashboard
from support.system.scraping import Prometheus, promtool

pytestmark = pytest.mark.xdist_group("monitoring")  # or each worker would start the site anew

HUNG = """<b>"it's" `a` (.*)+ \\ $job {{.}} /é"""
SLOW = 'a="slow"} 1 2'
HANGS = """
for step in range(10**6):
    if (rank, step) == (2, 20):
        time.sleep(1000)
    time.sleep(0.05)
    dist.all_reduce(torch.ones(4))
"""
STRAGGLES = """
from ccld_probe.hook import _plans
for step in steps():
    _plans.planned(step, seconds=0.1, parallel_size=1, passes=1, recomputed_layers=1, layers=4, tokens=512)
    began = time.monotonic()
    compute(5 if rank == 1 else 1)
    _plans.measured(step, time.monotonic() - began)
    job.train()
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    needs("prometheus")
    with served.serving() as server, contextlib.closing(Lab(tmp_path_factory.mktemp("monitoring"))) as lab:
        agent, absent = (f"127.0.0.1:{free_port()}" for _ in range(2))
        prometheus = Prometheus(lab, str(server.http_address), [agent, absent])
        lab.agent(SimpleNamespace(grpc=str(server.grpc_address)), CCLD_METRICS=agent)
        lab.gloo_job(3, HANGS, CCLD_JOB=HUNG, CCLD_HANG_AFTER=3)
        lab.ranks(3, lab.script(prelude(grid(1, 3)), STRAGGLES), CCLD_JOB=SLOW)
        wait_for(prometheus.firing, lab.logs, every_s=0.5)
        wait_for(lambda: prometheus.get("query", query="ccld_rank_compute_ratio")["result"], lab.logs, every_s=0.5)
        (hang,) = served.get(server, "/v1/diagnoses?class=not_entered").json()["diagnoses"]
        yield SimpleNamespace(prometheus=prometheus, hang=hang, page=f"http://{server.http_address}", absent=absent)


def dashboard(site, uid, job=SLOW):
    return Dashboard(uid, site.prometheus, lambda texts: next(text for text in texts if text.startswith(job)))


def test_the_configuration_is_valid_and_the_rules_pass_their_tests():
    assert promtool("check", "config", "--lint=all", "--lint-fatal", "prometheus.yml").count("SUCCESS") == 4
    assert "SUCCESS" in promtool("test", "rules", "ccld-rules-test.yml")


def test_the_dashboards_are_what_their_generator_writes(tmp_path):
    subprocess.run([sys.executable, ROOT / "tools/dashboards", tmp_path], check=True)
    fresh, committed = ({path.name: path.read_text() for path in folder.iterdir()} for folder in (tmp_path, FOLDER))
    assert fresh == committed, "run `make dashboards`"


def test_a_hang_fires_one_alert_with_its_rank_its_host_and_a_link(site):
    (alert,) = site.prometheus.firing()
    named = {name: alert["labels"][name] for name in ("alertname", "job_name", "rank", "host", "severity")}
    assert named == {
        "alertname": "CcldJobHung",
        "job_name": HUNG,
        "rank": "2",
        "host": "node-a",
        "severity": "critical",
    }
    assert alert["annotations"]["summary"] == f"Job {HUNG} hangs on rank 2 on node-a"
    assert alert["annotations"]["status_page"] == f"{site.page}/#/diagnoses/{site.hang['id']}"


def test_every_rule_runs_on_series_that_exist(site):
    rules = [rule for group in site.prometheus.get("rules")["groups"] for rule in group["rules"]]
    assert {rule["health"] for rule in rules} == {"ok"}
    described = set(site.prometheus.get("metadata")) | set(site.prometheus.get("label/__name__/values"))
    assert {name for rule in rules for name in re.findall(r"\bccld_\w+", rule["query"])} <= described


@pytest.mark.parametrize("uid", ["ccld-fleet", "ccld-job", "ccld-health"])
def test_every_query_of_every_panel_returns_data_and_fills_its_columns(site, uid):
    board = dashboard(site, uid)
    wait_for(lambda: not board.unanswered(), board.unanswered, every_s=1)  # a rate needs two scrapes
    # A fault may name culprits or suspects, and here no collector fails.
    for title in (title for title, panel in board.panels.items() if panel["type"] == "table"):
        empty = set(board.columns(title)).difference(*board.rows(title))
        assert empty <= {"suspect_rank", "suspect_host", "collector", "host", "rank"}, title


def test_links_lead_from_the_fleet_to_a_job_with_an_odd_name_and_to_its_culprit(site):
    fleet, job = dashboard(site, "ccld-fleet"), dashboard(site, "ccld-job", HUNG)
    jobs = sorted((row["job_name"], row["Value #B"], row["Value #C"]) for row in fleet.rows("Jobs"))
    assert jobs == [(HUNG, 3, 3), (SLOW, 2, 3)]
    (row,) = job.rows("Diagnoses")
    assert row in fleet.rows("Diagnoses")
    assert (row["verdict"], row["rank"], row["host"]) == ("not_entered/stalled", "2", "node-a")
    assert fleet.click("Diagnoses", row, "verdict") == f"{site.page}/#/diagnoses/{site.hang['id']}"
    onward = f"/d/ccld-job?var-datasource=ccld-prometheus&var-job={job.values['job']}&"
    assert fleet.click("Diagnoses", row, "job_name").startswith(onward)
    assert job.link("Status page") == f"{site.page}/#/jobs/{quote(HUNG, safe='')}?attempt=0"
    assert job.link("Health") == "/d/ccld-health?var-datasource=ccld-prometheus"
    troubled = dashboard(site, "ccld-health").rows("Agents in trouble")
    assert {"instance": site.absent, "trouble": "does not answer Prometheus"} in troubled
