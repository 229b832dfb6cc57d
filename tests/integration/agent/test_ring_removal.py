"""An agent removes the ring of a clean exit once the analyzer has confirmed it, and no sooner."""

import contextlib
import signal
import sys
import time

import pytest

from ccld_probe.agent.ranks import rings
from ccld_probe.agent.service.agent import Agent
from support.analyzers import away, batch
from support.lab import TIMEOUT_S, Analyzer, wait_for
from support.ring_files import WRITER

ENDINGS = {
    "exit": "",
    "orderly": "ring.departure(ring.ORDERLY); os._exit(0)",
    "raised": "ring.exception(b'ValueError', 0)",
    "vanished": "os._exit(0)",
}


@pytest.mark.parametrize("run", [None, "token"])
def test_a_clean_exit_is_removed_only_when_the_analyzer_has_it(lab, monkeypatch, run):
    monkeypatch.setattr(rings, "CLEAN_RING_KEPT_S", 0, raising=False)
    analyzer = Analyzer(lab, "sqlite://").start()
    agent = Agent(lab.rings, analyzer.grpc, "node", run)

    def left():
        agent.report()
        return {name for name, pid in pids.items() if list(lab.rings.glob(f"{pid}-*.ring"))}

    def ended_jobs():
        agent.report()
        return {job["job"] for job in analyzer.jobs() if job["state"] == "ended"}

    with contextlib.ExitStack() as cleanup:
        cleanup.callback(agent.finish)
        agent.report(TIMEOUT_S)
        analyzer.process.send_signal(signal.SIGSTOP)  # its socket still takes batches
        pids = {
            name: lab.probed([sys.executable, lab.script(WRITER, body)], CCLD_JOB=name, CCLD_RUN="token").finish().pid
            for name, body in ENDINGS.items()
        }
        sent = agent.tally.batches
        wait_for(lambda: left() != set(ENDINGS) or agent.tally.batches > sent + 3)
        assert left() == set(ENDINGS)

        analyzer.process.send_signal(signal.SIGCONT)
        wait_for(lambda: left() == {"raised", "vanished"}, lab.logs)
        wait_for(lambda: ended_jobs() == set(ENDINGS), lab.logs, every_s=0.2)

        if run is None:  # an analyzer that has forgotten everything is told again
            analyzer.process.end()
            analyzer.start()
            wait_for(lambda: ended_jobs() == set(ENDINGS), lab.logs, every_s=0.2)


def test_a_crash_is_kept_for_an_analyzer_that_is_away_however_long(lab, monkeypatch):
    analyzer = Analyzer(lab, "sqlite://")
    agent = Agent(lab.rings, analyzer.grpc, "node")
    lab.probed([sys.executable, lab.script(WRITER, ENDINGS["raised"])]).finish()
    agent.report()
    monotonic = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 100 * rings.DEAD_RING_KEPT_S)
    agent.report()
    analyzer.start()
    wait_for(lambda: agent.report() or [job["state"] for job in analyzer.jobs()] == ["ended"], lab.logs, every_s=0.2)
    agent.finish()


@pytest.mark.parametrize("last_node", ["rings", "other-rings"])
def test_a_clean_exit_is_kept_until_its_whole_job_has_ended(lab, monkeypatch, last_node):
    monkeypatch.setattr(rings, "CLEAN_RING_KEPT_S", 0)
    analyzer = Analyzer(lab, f"sqlite:///{lab.folder}/ccld.db").start()
    nodes = {"rings": lab.rings, "other-rings": lab.folder / "other-rings"}
    nodes["other-rings"].mkdir()
    agents = [Agent(folder, analyzer.grpc, name) for name, folder in nodes.items()]

    def start(rank, body="", node="rings"):
        script = lab.script(WRITER.replace("open_ring(0, 1,", f"open_ring({rank}, 2,"), body)
        return lab.probed([sys.executable, script], CCLD_JOB="uneven", CCLD_RING_DIR=nodes[node])

    def left():
        for agent in agents:
            agent.report()
        return {int(path.name.split("-")[0]) for folder in nodes.values() for path in folder.glob("*.ring")}

    with contextlib.ExitStack() as cleanup:
        for agent in agents:
            cleanup.callback(agent.finish)
        last = start(0, "print('in', flush=True)\nwhile not os.path.exists('done'): time.sleep(0.05)", last_node)
        last.until("in")
        early = start(1).finish()
        left()
        other = lab.probed([sys.executable, lab.script(WRITER, "")], CCLD_JOB="other").finish()
        wait_for(lambda: other.pid not in left(), lab.logs, every_s=0.1)
        assert left() == {last.pid, early.pid}

        (lab.folder / "done").touch()
        wait_for(lambda: not left(), lab.logs, every_s=0.1)
        assert {job["state"] for job in analyzer.jobs()} == {"ended"}


def test_a_job_keeps_its_rings_until_its_end_is_saved(start, sqlite):
    running, ended = start(sqlite).hear(batch("j")), batch("j", "dead")
    downlinks, ended.receipt = running.analyzer.downlinks, 1
    downlinks.note_batch(downlink := downlinks.open(), ended)
    assert not downlink.request.receipt
    with away():
        running.hear(ended, seconds=3)
    assert (downlink.request.receipt, downlink.request.keep) == (1, [100, 101, 102])
    running.hear(ended, seconds=3)
    assert (downlink.request.receipt, downlink.request.keep) == (1, [])
