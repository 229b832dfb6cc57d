"""`ccld report` and its route, of made-up jobs and of real ones."""

import json
from urllib.parse import quote

import pytest

from ccld.output.time_report import closing_summary, whole_report
from ccld_analyzer.schema.time_report import TimeReport
from ccld_analyzer.store.store import Store
from support import served
from support.lab import wait_for
from support.timed import Call, TimedJob

SENT = "a/b?c=%2F [bold]\x1b[2J"
ODD = SENT.replace("\x1b", "\N{REPLACEMENT CHARACTER}")


def a_job(name):
    calls = [Call([0.1, 0.14], 0.0202, 20 * 10**6), *[Call(20e-6, 200e-6)] * 50]
    return TimedJob(lambda step: calls, 2, name=name, group=name)


def tell(server, job, last):
    with served.stub(server) as analyzer:
        list(analyzer.Stream(iter([job.second(state) for state in ["running"] * 6 + [last]])))


def report_of(server, job, query=""):
    return served.get(server, f"/v1/jobs/{quote(job, safe='')}/report?{query}")


@pytest.fixture(scope="module")
def server():
    with served.serving() as server:
        tell(server, a_job(SENT), "running")
        with served.stub(server) as analyzer:
            list(analyzer.Stream(iter([served.batch("unsplit")])))
        wait_for(lambda: report_of(server, ODD).json().get("shares") and report_of(server, "unsplit").is_success)
        yield server


@pytest.fixture
def report(ccld, server):
    return lambda *arguments: ccld("report", "--url", f"http://{server.http_address}", *arguments)


def test_the_command_shows_the_split_the_fixes_and_the_bandwidths_as_text(report):
    status, out, _ = report(ODD)
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert status == 0 and "\x1b" not in out and lines[0].startswith("Job a/b?c=%2F [bold]")
    assert lines[0].endswith("steps of 171 ms each")
    assert [line.rstrip("# ") for line in lines[2:6]] == [
        "computation 120 ms 70.1%",
        "waiting for late ranks 20 ms 11.7%",
        "transfer 20 ms 11.7%",
        "launch overhead 11.2 ms 6.5%",
    ]
    assert "1. Overlap transfers with computation: saves up to 12% (up to 1.13x as fast)." in lines
    assert any(line.endswith("2 0 all_reduce 19.1 MiB 1 20.2 ms 200 µs 0.99 0.99") for line in lines)


def test_json_is_the_routes_answer(report, server):
    printed, answer = (
        json.loads(report(ODD, "--json", "--communicator", ODD)[1]),
        report_of(server, ODD, "limit=1").json(),
    )
    assert (printed["job"], printed["attempt"], printed["shares"]) == (ODD, 0, answer["shares"])
    assert (answer["bandwidths"], answer["more_bandwidths"]) == (printed["bandwidths"][:1], 1)


@pytest.mark.parametrize(
    ("marked", "how"),
    [({"upper_bound": True}, "up to"), ({"upper_bound": False}, "about"), ({}, "up to")],
    ids=["a bound", "an estimate", "of an earlier release"],
)
def test_a_gain_and_its_speed_both_say_whether_they_are_bounds(server, marked, how):
    answer = report_of(server, ODD).json()
    assert answer["fixes"][0].pop("upper_bound") is True
    answer["fixes"][0] |= marked
    for text in (whole_report(answer, []), closing_summary("job", answer)):
        assert f"computation: saves {how} 12% ({how} 1.13x as fast)." in " ".join(text.plain.split())
    assert TimeReport.model_validate(answer).fixes[0].upper_bound == (how == "up to")


def test_a_job_that_cannot_be_split_yet_says_why(report):
    status, out, _ = report("unsplit")
    assert status == 0 and "No whole step has been timed" in out and "%" not in out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([SENT], "knows no job 'a/b"),
        (["unsplit", "--attempt", 3], "has no attempt 3"),
        ([ODD, "--communicator", "tp"], "has no communicator 'tp'"),
    ],
)
def test_what_is_not_there_is_named(report, arguments, words):
    status, out, err = report(*arguments)
    assert (status, out) == (2, "") and words in err and "\x1b" not in err


def test_the_route_refuses_what_it_cannot_answer(server):
    asked = ("nobody", ""), ("unsplit", "attempt=3"), ("unsplit", "limit=0"), ("unsplit", "limit=1001")
    assert [report_of(server, *one).status_code for one in asked] == [404, 404, 422, 422]


def test_an_ended_jobs_report_outlasts_its_analyzer(sqlite):
    with served.serving(store=Store(sqlite)) as server:
        tell(server, a_job("over"), "dead")
        wait_for(lambda: served.get(server, "/v1/jobs?state=ended").json()["jobs"])
        before = report_of(server, "over").json()
    with served.serving(store=Store(sqlite)) as server:
        assert report_of(server, "over").json() == before and before["step_seconds"] == 0.1712
        assert report_of(server, "over", "limit=1").json()["more_bandwidths"] == 1
        assert served.get(server, "/v1/jobs/over").json()["time"]["step_seconds"] == 0.1712
        assert [job["time"] for job in served.get(server, "/v1/jobs").json()["jobs"]] == [None]


STEPS = """
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
large, small = torch.ones(500_000), torch.ones(4)
while True:
    {}
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("step", "hidden"),
    [
        ("time.sleep(0.3); dist.all_reduce(large)", False),
        ("work = dist.all_reduce(large, async_op=True); time.sleep(0.3); work.wait()", True),
    ],
)
def test_real_transfers_count_as_hidden_only_behind_computation(lab, cluster, step, hidden):
    lab.gloo_job(2, STEPS.format(step), **(variables := cluster.admit()))
    name, analyzer = variables["CCLD_JOB"], cluster.analyzer
    wait_for(lambda: analyzer.jobs(f"job={name}") and (analyzer.get(f"/v1/jobs/{name}/report")["steps"] or 0) > 5)
    report = analyzer.get(f"/v1/jobs/{name}/report")
    assert report["hidden_share"] > 0.5 if hidden else report["hidden_share"] == 0
    assert report["step_parts"]["computation"] >= 0.299
    assert sum(report["step_parts"].values()) == pytest.approx(report["step_seconds"], rel=0.002)
    assert [(row["communicator"], row["bytes"], row["per_step"]) for row in report["bandwidths"]] == [
        ("default_pg", 2_000_000, 1)
    ]


def test_a_real_job_of_tiny_all_reduces_is_told_to_fuse_them(lab, cluster):
    step = "time.sleep(0.3); [dist.all_reduce(small) for _ in range(300)]"
    lab.gloo_job(2, STEPS.format(step), **(variables := cluster.admit()))
    name = variables["CCLD_JOB"]
    (diagnosis,) = cluster.analyzer.until_diagnosed(f"job={name}&cause=launch_overhead")
    assert diagnosis["summary"].startswith("299 small collectives per step could be fused")
    assert (diagnosis["culprits"], diagnosis["communicator"]) == ([], "default_pg")
    assert "fuse_collectives" in [fix["fix"] for fix in cluster.analyzer.get(f"/v1/jobs/{name}/report")["fixes"]]
