"""The analyzer's and the agent's /metrics."""

import contextlib
import signal
import socket
from types import SimpleNamespace

import grpc
import httpx
import numpy as np
import pytest

from ccld_analyzer.access import Access, AccessPolicy
from ccld_analyzer.monitor.views.plan_sheet import plan_sheet
from ccld_analyzer.monitor.views.roster import RankState
from ccld_analyzer.service.server import Address, Server
from ccld_analyzer.store.store import Store
from ccld_probe.agent.ring.layout import RECORD_COUNT
from support import served
from support.fleet import FIXED, MOST, OF_A_JOB, OF_OTHER_COLLECTORS, OF_PLANS, Fleet, diagnosis, labels_of
from support.lab import TIMEOUT_S, free_port, wait_for
from support.paths import ROOT
from support.planned import PlannedJob
from support.system.scraping import promtool, samples, value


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
