"""Each of ccld's parts fails in turn, beside a real healthy job and a real hung one, on two nodes and PostgreSQL."""

import contextlib
import json

import pytest

from ccld_probe.agent.uplink.stream import open_channel
from ccld_proto.v1 import telemetry_pb2 as wire
from ccld_proto.v1.telemetry_pb2_grpc import AnalyzerStub
from support.databases import sql
from support.lab import TIMEOUT_S, Lab, verdict, wait_for
from support.relay import Relay
from support.system.postgres import PASSWORD

STEPS = """
for step in range(10**6):
    while os.path.exists(f"stall-{os.environ['CCLD_JOB']}-{rank}"):
        time.sleep(0.1)
    time.sleep(0.1)
    dist.all_reduce(torch.ones(4))
"""
STALL = ("not_entered/stalled", [1], [])
SILENCE = ("undetermined/telemetry_missing", [], [])


class Site:
    """Each job has rank 0 on node a and rank 1 on node b, whose agent reports through a relay."""

    def __init__(self, lab, database):
        self.lab, self.database = lab, database
        self.analyzer = lab.analyzer(database)
        self.relay = lab.closing(contextlib.closing(Relay(self.analyzer.grpc)))
        self.agents, self.jobs, self.stalls = {}, [], {}
        for node in "ab":
            self.start_agent(node)
        self.launch("healthy")
        self.launch("hung", hung=True)
        self.stalls["hung"] = self.until(lambda: self.found("hung", STALL))[0]["id"]

    def start_agent(self, node):
        self.agents[node] = self.lab.agent(self.relay if node == "b" else self.analyzer, self.lab.folder / node, node)

    def launch(self, job, hung=False):
        if hung:
            (self.lab.folder / f"stall-{job}-1").touch()
        on_node = lambda rank: {"CCLD_RING_DIR": self.lab.folder / "ab"[rank]}  # noqa: E731
        self.lab.gloo_job(2, STEPS, each=on_node, CCLD_JOB=job, CCLD_RUN=job)
        self.jobs.append(job)

    def until(self, condition):
        return wait_for(condition, lambda: f"{self.analyzer.diagnoses()}\n{self.lab.logs()}", every_s=0.3)

    def found(self, job, expected, query=""):
        return [one for one in self.analyzer.diagnoses(f"job={job}&{query}") if verdict(one) == expected]

    def told(self, run):
        """The first verdict that `ccld run` would get."""
        with open_channel(self.analyzer.grpc) as channel:
            news = AnalyzerStub(channel).Watch(wire.WatchRequest(run=run), timeout=TIMEOUT_S, wait_for_ready=True)
            return next(one for told in news if told.report for one in json.loads(told.report)["diagnoses"])

    def stored(self, table):
        return [body for (body,) in sql(self.database, f"SELECT body FROM {table}")]

    def check(self):
        """Once every stall has been seen afresh, the database holds each once, and names nobody else."""
        before = {one["id"]: one["updated_at"] for one in self.stored("diagnoses")}

        def is_settled():
            unresolved = [one for one in self.stored("diagnoses") if one["state"] == "open"]
            renewed = {one["id"] for one in unresolved if one["updated_at"] != before.get(one["id"])}
            return renewed >= set(self.stalls.values()) and SILENCE not in map(verdict, unresolved)

        self.until(is_settled)
        # Starved ranks on a loaded machine are rightly reported as slow.
        hangs = [one for one in self.stored("diagnoses") if verdict(one) != SILENCE and one["slowdown"] is None]
        assert sorted((one["job"], one["id"], verdict(one), one["state"]) for one in hangs) == [
            (job, id, STALL, "open") for job, id in sorted(self.stalls.items())
        ]
        attempts = sorted((job["job"], job["attempt"], job["ranks_seen"]) for job in self.stored("jobs"))
        assert attempts == [(job, 0, 2) for job in sorted(self.jobs)]
        self.until(lambda: {job["state"] for job in self.analyzer.jobs()} == {"running"})


@pytest.fixture(scope="module")
def site(tmp_path_factory, postgres_server):
    with contextlib.closing(Lab(tmp_path_factory.mktemp("site"))) as lab:
        yield Site(lab, postgres_server.new_database())


def test_the_analyzer_and_the_agents_are_killed(site):
    for process in (site.analyzer.process, *site.agents.values()):
        process.end()
    site.analyzer.start()
    assert [one["id"] for one in site.found("hung", STALL, "state=open")] == [site.stalls["hung"]]
    assert site.stalls["hung"] in site.analyzer.text("/metrics")
    for node in "ab":
        site.start_agent(node)
    site.check()


@pytest.mark.parametrize("node", "ab")
def test_an_agent_is_killed_or_cut_off(site, node):
    """The waiting rank's is killed, and the culprit's is cut off."""
    earlier = len(site.found("healthy", SILENCE))
    if node == "a":
        site.agents[node].end()
    with site.relay.cut() if node == "b" else contextlib.nullcontext():
        site.until(lambda: site.found("healthy", SILENCE, "state=open"))
    if node == "a":
        site.start_agent(node)
    site.check()
    assert len(site.found("healthy", SILENCE)) > earlier


def test_the_database_is_killed_and_the_analyzer_then_starts_without_it_in_the_middle_of_two_hangs(
    site, postgres_server
):
    postgres_server.kill()
    try:
        site.launch("late", hung=True)
        site.stalls["late"] = site.told("late")["id"]
        assert site.stalls["late"] in site.analyzer.text("/metrics")
        assert site.analyzer.get(f"/v1/diagnoses/{site.stalls['late']}")["job"] == "late"
        assert site.analyzer.process.err.count("The database failed") == 1
        site.analyzer.process.end()
        site.analyzer.start()
        for job, id in site.stalls.items():
            assert site.told(job)["id"] == site.found(job, STALL)[0]["id"] == id
    finally:
        postgres_server.start()
    site.analyzer.process.until("The database is back")
    site.check()
    log = site.analyzer.process.err
    assert log.count("The database failed") == 1 and PASSWORD not in log


def test_the_analyzer_stops_though_the_database_hangs_and_the_next_sees_the_hang_end(site, postgres_server):
    with postgres_server.frozen():
        assert site.found("hung", STALL)
        site.analyzer.process.terminate()
        site.analyzer.process.finish().until("is not saved")
    site.analyzer.start()
    site.check()
    (site.lab.folder / "stall-hung-1").unlink()
    (over,) = site.until(lambda: site.found("hung", STALL, "state=resolved"))
    assert (over["id"], over["resolution"]) == (site.stalls["hung"], "recovered")
