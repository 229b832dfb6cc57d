"""Keeps `--report` up to date."""

import json
import logging
import os
import threading
from pathlib import Path

from ccld_analyzer._report import Report

_log = logging.getLogger("ccld")
_PATIENCE_S = 2.0


def as_json(report: Report) -> str:
    return json.dumps(report.model_dump(mode="json"), indent=1) + "\n"


class ReportFile:
    """Writes on a thread of its own: the file system may be the very thing that hangs the job."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._changed = threading.Condition()
        self._unwritten: Report | None = None
        self._warned = False
        threading.Thread(target=self._keep_writing, name="ccld-report", daemon=True).start()

    def write(self, report: Report) -> None:
        with self._changed:
            self._unwritten = report
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._unwritten is None, _PATIENCE_S)

    def _keep_writing(self) -> None:
        while True:
            with self._changed:
                while (report := self._unwritten) is None:
                    self._changed.wait()
            self._replace(report)
            with self._changed:
                if self._unwritten is report:
                    self._unwritten = None
                self._changed.notify_all()

    def _replace(self, report: Report) -> None:
        # Every node's `ccld run` may be writing the same file, on a shared disk.
        partial = self._path.with_name(f".{self._path.name}.{os.urandom(4).hex()}")
        try:
            try:
                partial.write_text(as_json(report))
                partial.replace(self._path)
            finally:
                partial.unlink(missing_ok=True)
        except OSError as error:
            if not self._warned:
                self._warned = True
                _log.warning("cannot write the report to %s: %s.", self._path, error.strerror)
