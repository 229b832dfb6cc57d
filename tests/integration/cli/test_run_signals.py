"""Under `ccld run` a job gets each signal once, and its terminal and its exit status are as they are without ccld."""

import contextlib
import os
import pty
import re
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

from support.lab import CCLD, TIMEOUT_S, helper_of, wait_for
from support.paths import SCRIPTS

COUNTING_JOB = [sys.executable, "-S", SCRIPTS / "counting_job.py"]
# SIGCONT and the signals that stop a process cancel each other, so they have tests of their own.
_SPECIAL = {signal.SIGKILL, signal.SIGSTOP, signal.SIGCONT, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
SIGNALS = sorted(signal.valid_signals() - _SPECIAL - {signal.SIGRTMAX})
CRASHES = {signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV, signal.SIGSYS, signal.SIGTRAP}


def start(lab, *wrapper):
    run = lab.start(["setsid", *CCLD, "run", "--", *wrapper, *COUNTING_JOB])
    run.until(r"job \d+")
    helper_of(run.pid, "ccld-watcher")
    return run


def received(run):
    """End the job with a signal that is passed on after all earlier ones."""
    run.send_signal(signal.SIGRTMAX)
    return sorted(map(int, run.finish(3).out.splitlines()[1:]))


def to_pid(run, number):
    os.kill(run.pid, number)


def to_group(run, number):
    os.killpg(run.pid, number)


def to_each(run, number, order=1):
    for process in [psutil.Process(run.pid), *psutil.Process(run.pid).children()][::order]:
        process.send_signal(number)


def to_each_child_first(run, number):
    to_each(run, number, -1)


@pytest.mark.parametrize("send", [to_pid, to_group, to_each, to_each_child_first])
def test_every_signal_arrives_once(lab, send):
    run = start(lab)
    run.until("status page")
    numbers = [number for number in SIGNALS if send in (to_pid, to_group) or number not in CRASHES]
    for number in numbers:
        send(run, number)
    assert received(run) == numbers and not run.said


def test_real_time_signals_are_counted_and_a_later_signal_is_not_taken_for_an_earlier_one(lab):
    run = start(lab)
    for send in (to_group, to_pid, to_pid, to_group, to_each):
        send(run, signal.SIGRTMIN)
    for count, send in enumerate((to_pid, to_pid, to_group, to_group), 1):
        send(run, signal.SIGTERM)
        wait_for(lambda: run.out.split().count("15") == count, lab.logs)  # noqa: B023
    assert received(run) == [signal.SIGTERM] * 4 + [signal.SIGRTMIN] * 5


@pytest.mark.parametrize("pattern", ["python", "-f python", "-f counting_job", "ccld", "-f ccld.run"])
def test_a_signal_by_name_arrives_once(lab, pattern):
    run = start(lab)
    subprocess.run(["pkill", "--session", str(run.pid), *pattern.split()], check=True)
    assert received(run) == [signal.SIGTERM]


def test_the_two_signals_of_timeout_arrive_as_one(lab):
    run = start(lab)
    to_pid(run, signal.SIGTERM)
    to_group(run, signal.SIGTERM)
    assert received(run) == [signal.SIGTERM]


@pytest.mark.parametrize("mishap", [signal.SIGKILL, signal.SIGSTOP])
def test_signals_arrive_once_after_the_witness_was_killed_or_stopped(lab, mishap):
    run = start(lab)
    helper_of(run.pid, "signal-witness").send_signal(mishap)
    to_pid(run, signal.SIGUSR1)
    run.until(f"\n{signal.SIGUSR1:d}\n")
    to_group(run, signal.SIGTERM)
    assert received(run) == [signal.SIGUSR1, signal.SIGTERM]


def test_a_job_that_makes_its_own_process_group_gets_its_signals_once_and_so_do_its_workers(lab):
    launcher = """
        import os, subprocess, sys
        os.setpgrp()
        subprocess.Popen(sys.argv[1:], stdout=2)
        os.execv(sys.argv[1], sys.argv[1:])
    """
    run = start(lab, sys.executable, "-S", lab.script(launcher))
    wait_for(lambda: "job" in run.err and "job" in run.out)
    lab.closing(contextlib.ExitStack()).callback(os.kill, int(re.search(r"job (\d+)", run.err)[1]), signal.SIGKILL)
    wait_for(lambda: [one.name() for one in psutil.Process(run.pid).children()].count("signal-witness") == 2)
    to_pid(run, signal.SIGUSR1)
    to_each(run, signal.SIGUSR2)
    to_group(run, signal.SIGTERM)
    assert received(run) == [signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM]
    assert wait_for(lambda: re.findall(r"^\d+$", run.err, re.MULTILINE)) == [f"{signal.SIGTERM:d}"]


def test_the_run_ends_with_a_job_that_alone_was_resumed(lab):
    run = start(lab)
    job = psutil.Process(int(run.out.split()[1]))
    to_group(run, signal.SIGSTOP)
    job.resume()
    job.send_signal(signal.SIGRTMAX)
    run.finish(3)


def test_the_run_stops_with_its_job_and_goes_on_whichever_of_them_is_resumed(lab):
    run = start(lab)
    parent, job = psutil.Process(run.pid), psutil.Process(int(run.out.split()[1]))
    for count, resumed in enumerate((job, parent), 1):
        job.suspend()
        wait_for(lambda: parent.status() == "stopped")
        resumed.resume()
        wait_for(lambda: "stopped" not in (parent.status(), job.status()))
        wait_for(lambda: len(run.out.splitlines()) > count)  # noqa: B023
    assert received(run) == [signal.SIGCONT] * 2


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("exit 7", 7),
        ("exit 137", 137),
        ("kill -KILL $$", -9),
        ("ulimit -c 0; kill -SEGV $$", -11),
        ("kill -34 $$", -34),
    ],
)
def test_the_status_is_the_jobs_and_so_is_a_death_by_signal(lab, script, status):
    assert lab.ccld("run", "--report", "report.json", "--", "sh", "-c", script).finish(status).err == ""
    assert '"schema": 1' in (lab.folder / "report.json").read_text()


def test_the_job_starts_with_what_it_would_have_had_without_ccld(lab):
    # Not the shell's own status: it blocks more signals for a moment at each fork.
    show = "grep -E 'Sig[BI]' /proc/self/status; ls /proc/$$/fd; cat; cat <&5; env | grep -E '^(LC_|GRPC|OPENBLAS)'"
    settings = ["env", "-u", "LANG", "-u", "LC_ALL", "-u", "LC_CTYPE", "--ignore-signal=HUP", "--block-signal=USR1"]

    def output(*prefix):
        command = shlex.join([*settings, *prefix, "bash", "-c", show + "; true"])
        return lab.start(["bash", "-c", f"echo hello | {command} 5<<<five 2>&-"]).finish().out

    assert int(re.search(r"SigBlk:\t(\w+)", output())[1], 16) >> signal.SIGUSR1 - 1 & 1
    assert "hello\nfive\n" in output() == output(*CCLD, "run", "--")


def test_a_script_needs_no_interpreter_line(lab):
    (lab.folder / "plain").write_text('exit "$1"')
    (lab.folder / "plain").chmod(0o755)
    lab.ccld("run", "--", "./plain", 5).finish(5)


class Terminal:
    """An interactive shell, with job control."""

    def __init__(self, lab):
        self._keyboard, terminal = pty.openpty()
        os.set_blocking(self._keyboard, False)
        # A background shell leaves SIGINT ignored.
        shell = ["env", "--default-signal", "setsid", "--ctty", "bash", "--norc", "--noediting", "-i"]
        self.shell = subprocess.Popen(
            shell,
            stdin=terminal,
            stdout=terminal,
            stderr=terminal,
            env=lab.environment | {"HISTFILE": "", "PS1": "ready> "},
        )
        os.close(terminal)
        self._unread = ""

    def type(self, keys, until):
        os.write(self._keyboard, keys.encode())
        self._unread = self._unread[wait_for(lambda: self._find(until), lambda: self._unread).end() :]

    def _find(self, pattern):
        with contextlib.suppress(BlockingIOError):
            self._unread += os.read(self._keyboard, 1 << 16).decode()
        return re.search(pattern, self._unread, re.DOTALL)

    def close(self):
        os.close(self._keyboard)
        self.shell.wait(TIMEOUT_S)


@pytest.mark.parametrize("wrapper", ["", "timeout 600"])  # which makes a process group of its own
def test_typing_ctrl_z_fg_and_ctrl_c_work_in_a_shell(lab, wrapper):
    terminal = lab.closing(contextlib.closing(Terminal(lab)))
    terminal.type(f"{shlex.join(CCLD)} run {wrapper} tr a-z A-Z\none\n", "ONE")
    terminal.type("\x1a", "Stopped.*ready> ")
    terminal.type("fg\ntwo\n", "TWO")
    terminal.type("\x03", "ready> ")
    terminal.type("echo status $?\n", "status 130")


def test_a_thread_from_the_jobs_sitecustomize_does_not_take_its_signals(lab):
    (lab.folder / "sitecustomize.py").write_text(
        "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()"
    )
    lab.environment["PYTHONPATH"] = str(lab.folder)
    run = start(lab)
    to_pid(run, signal.SIGTERM)
    assert received(run) == [signal.SIGTERM]
