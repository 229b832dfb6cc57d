"""Runs a job as a user would, under `ccld run --report`, and follows what ccld says of it."""

import json
import re
import subprocess
import sys
import time

from ccld_analyzer.schema.stacks import function_and_file
from support.faults.watch import Watch
from support.lab import CCLD, verdict

# Reached only when something is wrong. A job may compile for minutes on a busy machine.
PATIENCE_S = 300
# How long a verdict has to stand before the job is ended.
SETTLE_S = 2
_LIST_JOBS_EVERY_S = 3
_GET = """
import sys, urllib.request as web
request = web.Request(sys.argv[1], headers={"Authorization": f"Bearer {sys.argv[2]}"})
print(web.build_opener(web.ProxyHandler({})).open(request, timeout=10).read().decode())
"""


def digests(folder):
    return {path.name: path.read_text() for path in folder.glob("digest-*")}


def result_without_ccld(lab, job, stand_in=()):
    folder = lab.folder / "bare"
    process = job.start(lab, folder, before=stand_in, python=_python(stand_in), STEP_S=0)
    assert process.wait(PATIENCE_S) == 0, process.out + process.err
    return digests(folder)


def functions(diagnosis):
    """Return the names of the functions in `where`."""
    return [function_and_file(place["frame"])[0] for place in diagnosis["where"]]


class Trial:
    def __init__(self, lab, job, *, stand_in=(), options=(), **settings):
        self._job, self.folder, self._report = job, lab.folder / "watched", lab.folder / "report.json"
        run = [*stand_in, *CCLD, "run", "--report", self._report, "--ring-dir", lab.rings, *options, "--"]
        self.process = job.start(lab, self.folder, before=run, python=_python(stand_in), **settings)
        self.jobs, self._listed_at = set(), 0.0
        self.watch = Watch(self._look)

    def __str__(self):
        return f"{self.watch}\n--- the job's output\n{self.process.out[-2000:]}\n{self.process.err[-12000:]}"

    @property
    def report(self):
        return json.loads(self._report.read_text()) if self._report.exists() else {"diagnoses": []}

    @property
    def alarms(self):
        """Each verdict that was above `info` at any time, in order."""
        verdicts = [verdict(one) for one in self.watch.ever if one["severity"] != "info"]
        return [one for place, one in enumerate(verdicts) if one not in verdicts[:place]]

    def finish(self):
        """Wait for the job to end by itself, and return its exit status."""
        assert self.watch.until(lambda _: self.process.poll() is not None, PATIENCE_S), str(self)
        self.watch.look()
        return self.process.returncode

    def until(self, is_wanted):
        """Wait for such a diagnosis, end the job, and return the diagnosis as it then stands."""

        def wanted():
            return [one for one in self.watch.look() if is_wanted(one)]

        def is_over(_):
            return self.process.poll() is not None

        self.watch.until(lambda _: wanted() or is_over(_), PATIENCE_S)
        self.watch.until(is_over, SETTLE_S)
        found = wanted()
        self.process.end()
        assert len(found) == 1, str(self)
        return found[0]

    def _look(self):
        if time.monotonic() - self._listed_at > _LIST_JOBS_EVERY_S:
            self._listed_at = time.monotonic()
            self.jobs |= self._list_jobs()
        return self.report["diagnoses"]

    def _list_jobs(self):
        """Ask the run's analyzer for its jobs, since the report shows only one."""
        if not (page := re.search(r"ccld: status page: (http://[^/]+)/#token=(\w+)", self.process.err)):
            return set()
        inside = ["nsenter", f"--net=/proc/{self.process.pid}/ns/net"] if self._job.package == "ray" else []
        get = [*inside, sys.executable, "-IS", "-c", _GET, f"{page[1]}/v1/jobs", page[2]]
        answer = subprocess.run(get, capture_output=True)  # it fails once the job has ended
        return set() if answer.returncode else {job["job"] for job in json.loads(answer.stdout)["jobs"]}


def _python(stand_in):
    return "python" if stand_in else sys.executable
