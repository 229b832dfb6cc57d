"""The analyzer's and the agent's /metrics."""

import contextlib
import signal
import socket
import time
from collections import Counter
from types import SimpleNamespace

import grpc
import httpx
import numpy as np
import pytest

from ccld_analyzer.access import Access, AccessPolicy
from ccld_analyzer.monitor.snapshot import JobSnapshot
from ccld_analyzer.monitor.views.plan_sheet import plan_sheet
from ccld_analyzer.monitor.views.roster import Place, RankState
from ccld_analyzer.schema.report import Diagnosis, JobSummary, NamedRank, moment
from ccld_analyzer.service.server import Address, Server
from ccld_analyzer.store.store import Store
from ccld_analyzer.web.metrics.collector import Metrics
from ccld_probe.agent.ring.layout import RECORD_COUNT
from support import served
from support.lab import TIMEOUT_S, free_port, wait_for
from support.paths import ROOT
from support.planned import PlannedJob
from support.system.scraping import promtool, samples, value

# docs/reference/metrics.md states these.
FIXED, OF_A_JOB, OF_PLANS, MOST = 53, 22, 18, 18_037
OF_OTHER_COLLECTORS = 33  # the process's and the service's own, which a real server's test counts


def labels_of(found, name):
    return [one.labels for one in found if one.name == name]


def diagnosis(key, id, culprits=(), suspects=(), **fields):
    named = {"culprits": culprits, "suspects": suspects}
    named = {side: [NamedRank(rank=rank, host=f"{key}-{rank // 8}") for rank in named[side]] for side in named}
    times = dict.fromkeys(("started_at", "detected_at", "updated_at"), moment(0))
    verdict = {"kind": "computation_slow", "cause": "straggler", "severity": "warning", "remedy": "investigate"}
    life = {"state": "open", "resolution": None, "resolved_at": None, "waiting": [], "slowdown": 0.1}
    return Diagnosis.model_construct(id=f"{key}-{id}", job=key, attempt=0, **named, **times | verdict | life | fields)


class Fleet:
    """An analyzer's snapshots, made up, since so many ranks would take it seconds to hear."""

    def __init__(self):
        self.snapshots, self._random = [], np.random.default_rng(0)
        self._metrics = Metrics(lambda: self.snapshots)

    def add(self, key, size, diagnoses=(), rank_state=RankState.RUNNING, sheet=None, **fields):
        job = JobSummary(**{"job": key, "attempt": 0, "world_size": size, "state": "running"} | fields)
        job = job.model_copy(update={"started_at": job.started_at or moment(time.time())})
        roster = SimpleNamespace(
            number=np.arange(size),
            places=[Place(f"{key}-{rank // 8}", 1, None) for rank in range(size)],
            state=np.full(size, rank_state, np.uint8),
            steps=np.ones(size),
            step_s=np.ones(size),
            compute_ratio=self._random.random(size),
            sheet=sheet,
        )
        self.snapshots.append(JobSnapshot(job, list(diagnoses), roster))

    def scrape(self):
        found = [sample for family in self._metrics.collect() for sample in family.samples]
        assert len(identities(found)) == len(found), "Prometheus refuses a repeated series"
        return found


def identities(found):
    return {(one.name, *one.labels.items()) for one in found}


def test_a_large_job_has_as_few_series_as_a_small_one_and_keeps_the_same_ones():
    fleet, seen = Fleet(), set()
    for _ in range(3):
        fleet.snapshots.clear()
        fleet.add("large", 16_384)
        seen |= identities(found := fleet.scrape())
    assert len(seen) == len(found) == FIXED - OF_OTHER_COLLECTORS + OF_A_JOB - 4  # no rank is named
    ratios = fleet.snapshots[0].roster.compute_ratio
    assert value(found, "ccld_job_highest_compute_rank") == ratios.argmax()
    assert value(found, "ccld_job_compute_ratio", of="median") == pytest.approx(np.median(ratios), abs=0.001)


def test_thousands_of_culprits_are_one_description_and_hide_no_other_culprit():
    fleet = Fleet()
    fleet.add("large", 16_384, [diagnosis("large", 1, range(0, 16_384, 2), range(1, 2), severity="critical")])
    fleet.add("small", 8, [diagnosis("small", 1, [0, 1, 2, 7])])
    found = fleet.scrape()
    assert Counter(one["job_name"] for one in labels_of(found, "ccld_culprit")) == {"large": 4092, "small": 4}
    assert value(found, "ccld_left_out", kind="culprits") == 8192 - 4092
    large, small = labels_of(found, "ccld_diagnosis_info")
    assert (large["rank"], large["suspect_rank"]) == ("0,2,4,6,8,10,12,14 and 8184 more", "1")
    assert large["host"].endswith(" and 2040 more") and (small["rank"], small["host"]) == ("0-2,7", "small-0")


@pytest.mark.parametrize(("remedy", "hosts"), [("drain_host", ("j-1", "")), ("investigate", ("", "j-1"))])
def test_a_host_whose_port_is_down_is_named_though_its_ranks_are_suspects(remedy, hosts):
    fleet = Fleet()
    fleet.add("j", 16, [diagnosis("j", 1, [], range(8, 16), kind="hardware_fault", cause="link", remedy=remedy)])
    (labels,) = labels_of(fleet.scrape(), "ccld_diagnosis_info")
    assert (labels["host"], labels["suspect_host"], labels["rank"], labels["suspect_rank"]) == (*hosts, "", "8-15")


def test_the_most_jobs_with_the_most_faults_reach_the_bound_and_the_critical_one_is_kept():
    fleet = Fleet()
    for key in map(str, range(4096)):
        worst = "critical" if key == "4095" else "warning"
        faults = [diagnosis(key, 1, range(3)), diagnosis(key, 2, [3], severity=worst)]
        fleet.add(key, 4, faults, RankState.SILENT)
    found = fleet.scrape()
    assert len(found) == MOST - OF_OTHER_COLLECTORS
    assert labels_of(found, "ccld_diagnosis_info")[0]["id"] == "4095-2"
    assert (value(found, "ccld_ranks"), value(found, "ccld_diagnoses")) == (16_384, 8192)
    assert value(found, "ccld_silent_agents") == 4096 == value(found, "ccld_left_out", kind="jobs") + 256
    assert f"{MOST:,}" in (ROOT / "docs/reference/metrics.md").read_text()


def test_plans_add_a_few_series_to_a_job_and_none_to_the_bound():
    job, fleet = PlannedJob(4, step_s=1), Fleet()
    job.train(3)
    sheet = plan_sheet(job.job.plans, np.arange(4))
    for count, key in enumerate(map(str, range(4096))):
        fleet.add(key, 4, [diagnosis(key, 1, range(3)), diagnosis(key, 2, [3])], RankState.SILENT, sheet)
        if not count:
            of_the_job = [one for one in fleet.scrape() if "attempt_id" in one.labels and "id" not in one.labels]
            assert len(of_the_job) == OF_A_JOB + OF_PLANS
    found = fleet.scrape()
    assert len(found) <= MOST - OF_OTHER_COLLECTORS and value(found, "ccld_left_out", kind="jobs") == 4096 - 140


def test_namesakes_and_attempts_stay_apart_and_only_a_diagnosis_that_ended_its_job_lingers():
    fleet, over = Fleet(), {"state": "resolved", "resolved_at": moment(5), "updated_at": moment(9)}
    past = [diagnosis("a", 1, [0], resolution="job_ended", **over), diagnosis("a", 2, resolution="recovered", **over)]
    fleet.add("a", 2, past, name="train", state="ended")
    fleet.add("a", 2, name="train", attempt=1, world_size=8)
    fleet.add("b", 4, name="train")
    found = fleet.scrape()
    (ended,) = labels_of(found, "ccld_diagnosis_info")
    assert (ended["id"], value(found, "ccld_diagnosis_end_time_seconds")) == ("a-1", 9)
    assert not labels_of(found, "ccld_culprit") + labels_of(found, "ccld_diagnosis_open")
    assert len({one["attempt_id"] for one in [ended, *labels_of(found, "ccld_job_info")]}) == 3
    assert [value(found, "ccld_ranks", state=state) for state in ("running", "unheard")] == [6, 6]


def test_totals_neither_fall_when_a_job_is_forgotten_nor_leap_for_one_from_before_a_restart():
    fleet, totals = Fleet(), []
    for new, old in [(5, 1000), (7, 1010), (None, 1010)]:
        fleet.snapshots.clear()
        fleet.add("old", 1, dropped_records=old, started_at=moment(0))
        if new:
            fleet.add("new", 1, dropped_records=new)
        totals.append(value(fleet.scrape(), "ccld_dropped_records_total"))
    assert totals == [5, 17, 17]


def test_odd_names_stay_text_and_promtool_finds_nothing_to_say():
    name = '<b>"} 1\nccld_agents 99 # \\n \x1b[2J\u202e\0é'
    kept = "".join(letter if letter.isprintable() else "\ufffd" for letter in name)
    with served.serving() as server, served.stub(server) as stub, served.streaming(stub) as (send, _):
        for batch in (served.batch(name), served.batch(name, crashed=1)):
            batch.host = name
            send(batch)
        wait_for(lambda: "ccld_culprit{" in served.get(server, "/metrics").text, every_s=0.2)
        text = served.get(server, "/metrics").text
    found = samples(text)
    culprit = {"job_name": kept, "rank": "1", "host": kept, "class": "not_entered", "cause": "exited"}
    assert labels_of(found, "ccld_culprit") == [culprit] and labels_of(found, "ccld_job_info")[0]["job_key"] == kept
    assert (value(found, "ccld_agents"), value(found, "ccld_batch_lag_seconds_count")) == (1, 2)
    assert sum("job_name" not in one.labels and "host" not in one.labels for one in found) == FIXED
    assert promtool("check", "metrics", text=text) == ""


def test_refusals_are_counted():
    with served.serving(Access(agents=AccessPolicy("secret"))) as server, served.stub(server) as stub:
        bad = served.batch("job")
        bad.tables.ranks = b"x"
        for metadata in ((), (), (("authorization", "Bearer secret"),)):
            with pytest.raises(grpc.RpcError):
                list(stub.Stream(iter([bad]), metadata=metadata, timeout=TIMEOUT_S))
        found = samples(served.get(server, "/metrics").text)
    assert [value(found, "ccld_refusals_total", reason=why) for why in ("token", "bad_message", "no_room")] == [2, 1, 0]


def test_the_agent_tells_of_its_own_work_and_nothing_of_a_job(lab):
    address, analyzer = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    agent = lab.agent(SimpleNamespace(grpc=analyzer), CCLD_METRICS=address)
    client = lab.closing(httpx.Client(trust_env=False, verify=False, timeout=TIMEOUT_S))

    def until(name, **labels):
        def scrape():
            text = client.get(f"http://{address}/metrics").text
            return text if value(samples(text), name, **labels) else None

        return wait_for(scrape, lab.logs, every_s=0.2)

    body = f"""
        while not os.path.exists("go"): time.sleep(0.05)
        for one in [torch.ones(1)] * {RECORD_COUNT // 2 + 50}: dist.all_reduce(one)  # two records each
    """
    (rank,) = lab.gloo_job(1, body, CCLD_JOB="secret-name")
    until("ccld_agent_rings", state="live")
    agent.send_signal(signal.SIGSTOP)
    (lab.folder / "go").touch()
    rank.finish()
    (lab.rings / "damaged.ring").write_bytes(b"x" * 10**6)
    agent.send_signal(signal.SIGCONT)
    found = samples(until("ccld_agent_rings", state="dead"))
    assert [value(found, f"ccld_agent_{kind}records_total") for kind in ("", "dropped_")] == [RECORD_COUNT, 100]
    assert value(found, "ccld_agent_rings", state="refused") == 1 and not value(found, "ccld_agent_connected")
    with contextlib.closing(Server(Address("127.0.0.1", int(analyzer[10:])), None, Store("sqlite://"))):
        text = until("ccld_agent_batches_total")
    found = samples(text)
    assert value(found, "ccld_agent_connected") == value(found, "ccld_agent_collector_up", collector="rings") == 1
    assert "secret-name" not in text and len(found) <= 25 and promtool("check", "metrics", text=text) == ""
    agent.terminate()
    agent.finish()


def test_a_taken_address_is_one_clear_error_and_an_agent_without_metrics_loads_none_of_them(lab):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        options = "--analyzer", address, "--ring-dir", lab.rings, "--metrics", address
        failed = lab.ccld("agent", *options, PYTHONPROFILEIMPORTTIME=1).finish(2)
    assert f"cannot listen on {address} (Address already in use)" in failed.err and "Traceback" not in failed.err
    assert "ccld_probe.agent.service.agent" in failed.err and "prometheus_client" not in failed.err
