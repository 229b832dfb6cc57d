"""A real PostgreSQL server on loopback, in a temporary folder."""

import contextlib
import itertools
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil
import psycopg

from support.lab import TIMEOUT_S, free_port, wait_for

PASSWORD = "open-sesame"
_SETTINGS = ("fsync=off", "listen_addresses=127.0.0.1", "unix_socket_directories=", "shared_buffers=8MB")


def _programs():
    found = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    return max((initdb.parent for initdb in found), key=lambda folder: float(folder.parent.name), default=None)


def unavailable():
    return None if _programs() else "there is no PostgreSQL server: apt-get install postgresql"


class Postgres:
    def __init__(self):
        # Not pytest's folder, which only its owner may enter: the server refuses to run as root.
        self._folder, self._port = Path(tempfile.mkdtemp(prefix="ccld-postgres-")), free_port()
        self._numbers, self._options, self._process = itertools.count(), {"cwd": self._folder}, None
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(self._folder, nobody.pw_uid, nobody.pw_gid)
            self._options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        (self._folder / "password").write_text(PASSWORD)
        (self._folder / "password").chmod(0o644)
        options = ["--username=ccld", "--pwfile=password", "--auth=password", "--no-sync", "--no-locale", "-EUTF8"]
        subprocess.run([_programs() / "initdb", *options, "data"], check=True, capture_output=True, **self._options)

    def url(self, database="postgres"):
        return f"postgresql://ccld:{PASSWORD}@127.0.0.1:{self._port}/{database}"

    def new_database(self, options=""):
        name = f"ccld{next(self._numbers)}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def drop(self, url):
        """While its files are still only in memory, where they are quick to remove."""
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def start(self):
        command = [_programs() / "postgres", "-D", "data", "-p", str(self._port), *(f"--{one}" for one in _SETTINGS)]
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, **self._options)
        wait_for(self._answers, (self._folder / "log").read_text)
        return self

    @contextlib.contextmanager
    def frozen(self):
        processes = self._freeze()
        try:
            yield
        finally:
            _signal(processes, signal.SIGCONT)

    def kill(self):
        processes = self._freeze()
        _signal(processes, signal.SIGKILL)
        self._process.wait()
        wait_for(lambda: all(map(_has_ended, processes)))

    def close(self):
        if self._process is not None and self._process.poll() is None:
            self._process.send_signal(signal.SIGQUIT)  # which, unlike SIGKILL, frees its shared memory
            self._process.wait(TIMEOUT_S)
        shutil.rmtree(self._folder)

    def _freeze(self):
        server = psutil.Process(self._process.pid)
        server.suspend()  # first, so that it starts no more children
        wait_for(lambda: server.status() == psutil.STATUS_STOPPED)
        _signal(children := server.children(), signal.SIGSTOP)
        return [*children, server]

    def _answers(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()
        with contextlib.suppress(psycopg.OperationalError), psycopg.connect(self.url()):
            return True


def _signal(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
