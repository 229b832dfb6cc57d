"""Whatever befalls ccld's side of `ccld run`, the job runs, ends with its own status, and hears one warning."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support.lab import CCLD, free_port, helper_of, wait_for

SCRIPT = Path(sys.executable).with_name("ccld")
WAITS = "sh", "-c", "echo $$; while ! test -e go; do sleep 0.05; done; echo ran; exit 7"
RUNS = "sh", "-c", "echo ran; exit 7"


def finish(lab, run):
    (lab.folder / "go").touch()
    assert "ran" in run.finish(7).out
    lines = [line for line in run.err.splitlines() if "status page" not in line]
    assert len(lines) == 1 and lines[0].startswith("ccld: warning: "), run.err
    return lines[0]


@pytest.mark.parametrize("mishap", [signal.SIGKILL, signal.SIGSEGV, signal.SIGSTOP])
def test_a_watcher_that_is_killed_or_stopped_costs_one_warning(lab, mishap):
    run = lab.ccld("run", *WAITS)
    run.until("status page")
    directory = Path(psutil.Process(int(run.until(r"\d+\n")[0])).environ()["CCLD_RING_DIR"])
    helper_of(run.pid, "ccld-watcher").send_signal(mishap)
    run.until("warning")
    assert "watcher" in finish(lab, run) and not directory.exists()


def test_the_parent_has_one_thread_and_only_the_standard_library(lab):
    run = lab.ccld("run", *WAITS)
    run.until("status page")
    parent = psutil.Process(run.pid)
    assert parent.num_threads() == 1
    assert not [one.path for one in parent.memory_maps() if "site-packages" in one.path]


def test_a_killed_parent_leaves_the_job_running_and_watched(lab):
    run = lab.ccld("run", "--report", "later/report.json", *WAITS)
    helpers = [helper_of(run.pid, name) for name in ("ccld-watcher", "signal-witness")]
    run.kill()
    try:
        run.until("continues as process")
    finally:
        (lab.folder / "go").touch()
    wait_for(lambda: not any(one.is_running() and one.status() != "zombie" for one in helpers))
    assert "ran" in run.out and (lab.folder / "later/report.json").exists()


@pytest.mark.parametrize("limit", ["-v 300000", "-v 800000", "-d 200000", "-n 12", "-s 100000000000"])
def test_under_a_tight_limit_the_job_has_its_own_status(lab, limit):
    run = lab.start(["bash", "-c", f'ulimit {limit} && exec "$@"', "-", *CCLD, "run", *WAITS])
    run.until("warning")
    assert "unwatched" in finish(lab, run)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
@pytest.mark.parametrize(("limit", "threads"), [(20, 19), (500, 497)], ids=["from the start", "as it grows"])
@pytest.mark.system
def test_a_job_has_the_threads_that_its_cgroup_allows(lab, limit, threads):
    body = f"""
        import os, threading, time
        for count in range({threads}):
            while count == 450 and not os.path.exists("go"): time.sleep(0.05)
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        print("ran")
        raise SystemExit(7)
    """
    confined = f"""
        mount -t tmpfs tmpfs /sys/fs/cgroup && mkdir /sys/fs/cgroup/pids &&
          mount -t cgroup -o pids cgroup /sys/fs/cgroup/pids || exit 77
        box=/sys/fs/cgroup/pids/ccld-test-$$
        mkdir $box && echo {limit} > $box/pids.max || exit 77
        (echo $BASHPID > $box/cgroup.procs; exec "$@"); status=$?
        rmdir $box; exit $status
    """
    run = lab.start(["unshare", "-Cm", "bash", "-c", confined, "-", *CCLD, "run", sys.executable, lab.script(body)])
    wait_for(lambda: run.said or run.poll() is not None)
    if run.poll() == 77:
        pytest.skip("needs the pids controller of cgroup v1")
    assert "pids.max" in finish(lab, run)


@pytest.mark.parametrize(
    ("flags", "variables", "cause"),
    [
        (["--analyzer", f"127.0.0.1:{free_port()}", "--agent-token-file", "missing.token"], {}, "missing.token"),
        (["--on-hang", "stop"], {"CCLD_CONFIG": "missing.toml"}, "will not stop it"),
        ([], {"CCLD_HANG_AFTER": "1h"}, "CCLD_HANG_AFTER"),
        (["--report", "/proc/ccld/report.json"], {}, "cannot write the report"),
    ],
    ids=["token", "config", "variable", "report"],
)
def test_only_a_bad_flag_keeps_a_job_from_starting(lab, flags, variables, cause):
    assert cause in finish(lab, lab.ccld("run", *flags, *RUNS, CCLD_RING_DIR=lab.rings, **variables))


def test_the_job_may_make_the_folder_of_its_report(lab):
    run = lab.ccld(
        "run", "--report", "out/report.json", "sh", "-c", "while ! test -e go; do sleep 0.05; done; mkdir out"
    )
    run.until("status page")
    (lab.folder / "go").touch()
    assert not run.finish().said and json.loads((lab.folder / "out/report.json").read_text())["schema"] == 1


@pytest.mark.parametrize("command", [[SCRIPT], CCLD], ids=["script", "module"])
def test_no_command_imports_from_the_jobs_path(lab, command):
    (lab.folder / "src").mkdir()
    for name in ("rich", "typer", "grpc", "numpy", "psutil", "argparse", "logging", "json", "ccld_analyzer"):
        for folder in (lab.folder, lab.folder / "src"):
            (folder / f"{name}.py").write_text("raise SystemExit('the job has its own')")
    run = lab.start([*command, "run", "--report", "report.json", "sh", "-c", "echo $PYTHONPATH"], PYTHONPATH="src")
    assert run.finish().out.startswith("src:") and not run.err and (lab.folder / "report.json").exists()
    assert "export" in lab.start([*command, "env"], PYTHONPATH="src").finish().out


def test_a_pipe_closes_when_the_job_closes_it(lab):
    command = [*CCLD, "run", "sh", "-c", "echo done; exec >&-; read line"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        assert run.stdout.read() == b"done\n"
        run.stdin.write(b"\n")
    assert run.returncode == 0


def test_a_warning_that_cannot_be_written_does_not_change_the_status(lab):
    command = ["sh", "-c", 'exec "$@" 2>/dev/full', "-", *CCLD, "run", *RUNS]
    lab.start(command, CCLD_HANG_AFTER="soon", PYTHONUNBUFFERED="").finish(7)


def test_a_run_inside_another_does_not_take_its_private_directory(lab):
    show = "echo $CCLD_RING_DIR"
    outer, inner = (
        lab.ccld("run", "sh", "-c", f'{show}; exec "$@"', "-", *CCLD, "run", "sh", "-c", show).finish().out.split()
    )
    assert outer != inner
