"""A real analyzer is stopped, killed and started again, beside a real job whose rank 1 stalls."""

import contextlib
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

import pytest

from support.databases import load_released
from support.lab import Analyzer, free_port, wait_for
from support.paths import SCRIPTS
from support.receiver import receiving

STALLS = """
dist.all_reduce(torch.ones(4))
if rank == 1:
    time.sleep(600)
dist.all_reduce(torch.ones(4))
"""
SET_CLOCK = [sys.executable, SCRIPTS / "set_clock.py"]
STRANGER = 24242


def set_clock(lab, ahead_s):
    (lab.folder / "clock.new").write_text(str(ahead_s))
    (lab.folder / "clock.new").replace(lab.folder / "clock")


def test_events_and_figures_outlast_a_kill_a_stop_and_steps_of_the_clock(lab):
    port = free_port()
    lab.environment["CCLD_WEBHOOK"] = f"http://127.0.0.1:{port}/"
    set_clock(lab, 0)
    analyzer, began = Analyzer(lab).start(SET_CLOCK), time.monotonic()
    agent, ranks = lab.agent(analyzer), lab.gloo_job(2, STALLS, CCLD_JOB="j")
    (shown,) = analyzer.until_diagnosed()
    set_clock(lab, 3600)
    wait_for(lambda: analyzer.diagnoses()[0]["updated_at"] != shown["updated_at"])
    assert analyzer.get("/v1/jobs/j/report")["gpu_hours"] * 1800 <= time.monotonic() - began + 2

    for process in (analyzer.process, agent, *ranks):
        process.end()
    longest_s = time.monotonic() - began + 2
    set_clock(lab, 19 * 3600)
    lab.agent(analyzer.start(SET_CLOCK))
    (job,) = wait_for(lambda: analyzer.jobs("state=ended"), lab.logs)
    (over,) = [one for one in analyzer.diagnoses() if one["id"] == shown["id"]]
    report = analyzer.get("/v1/jobs/j/report")
    assert 0 < report["lost_gpu_hours"] <= report["gpu_hours"] <= longest_s / 1800
    for end in (job["ended_at"], over["resolved_at"]):
        assert (
            0 < (datetime.fromisoformat(end) - datetime.fromisoformat(job["started_at"])).total_seconds() <= longest_s
        )

    analyzer.process.terminate()
    analyzer.process.finish()
    shutil.copy(lab.folder / "ccld.db", lab.folder / "copy.db")
    with contextlib.closing(sqlite3.connect(lab.folder / "copy.db")) as copy:
        assert (shown["id"], "resolved") in copy.execute("SELECT id, state FROM diagnoses").fetchall()
        stored = [id for (id,) in copy.execute("SELECT id FROM events ORDER BY position")]
    with receiving(port=port) as (_, posts):
        analyzer.start(SET_CLOCK)
        wait_for(lambda: len(posts) >= len(stored), lab.logs)
    assert [post.headers["Idempotency-Key"] for post in posts] == stored
    assert [post.body["event"] for post in posts if post.body["diagnosis"]["id"] == shown["id"]] == [
        "opened",
        "resolved",
    ]


def test_a_stall_becomes_critical_and_stays_so_though_the_analyzer_is_killed_every_3_s(lab):
    analyzer, severities = lab.analyzer(), []
    lab.agent(analyzer)
    lab.gloo_job(2, STALLS, CCLD_HANG_AFTER=12)
    wait_for(analyzer.jobs)

    def live_once():
        analyzer.process.end()
        analyzer.start()
        time.sleep(3)
        severities.extend(one["severity"] for one in analyzer.diagnoses("cause=stalled"))
        return "critical" in severities[:-1]

    wait_for(live_once, lambda: f"{severities}\n{lab.logs()}")
    assert severities[-1] == "critical"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be a second user")
def test_another_user_can_open_neither_a_new_database_nor_the_last_releases(lab):
    def open_to_stranger(*paths):
        ids = {"user": STRANGER, "group": STRANGER, "extra_groups": []}
        return [path.name for path in paths if subprocess.run(["test", "-r", path], **ids).returncode == 0]

    state = Path(lab.closing(tempfile.TemporaryDirectory()))  # pytest's folder is closed already
    own = state / "ccld"
    own.mkdir()
    load_released(f"sqlite:///{own}/ccld.db", "0004")
    with contextlib.closing(sqlite3.connect(own / "ccld.db")) as earlier:
        earlier.executescript("PRAGMA journal_mode = WAL; UPDATE jobs SET patience_s = 6")
        for path in (state, own, *own.iterdir()):
            path.chmod(0o755 if path.is_dir() else 0o644)
        assert len(open_to_stranger(own, *own.iterdir())) == 4
        for options in ([], ["--db", f"sqlite:///{state}/new.db"]):
            doors = ["--grpc", f"127.0.0.1:{free_port()}", "--http", f"127.0.0.1:{free_port()}"]
            (analyzer := lab.ccld("analyzer", *doors, *options, XDG_STATE_HOME=state)).until("Analyzer ready")
        assert [path.stat().st_mode & 0o077 for path in own.iterdir()] == [0] * 3
    assert len(files := list(state.glob("new.db*"))) == 3
    assert open_to_stranger(state, own, *files) == [state.name]
    analyzer.send_signal(signal.SIGINT)
    analyzer.finish()
    assert [path.name for path in state.glob("new.db*")] == ["new.db"]
