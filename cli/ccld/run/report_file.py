"""Keeps the JSON file of `ccld run --report` up to date."""

import json
import logging
import threading
from pathlib import Path

from ccld_analyzer.schema.report import Report

from ..files import replace_file

_log = logging.getLogger("ccld")
_WRITE_WAIT_S = 2.0


def as_json(report: Report) -> str:
    return json.dumps(report.model_dump(mode="json"), indent=1) + "\n"


class ReportFile:
    """Writes the report on a separate thread, because the file system may be the reason why the job hangs."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._changed = threading.Condition()
        self._unwritten: Report | None = None
        self._warned = self._last = False
        threading.Thread(target=self._keep_writing, name="ccld-report", daemon=True).start()

    def write(self, report: Report, *, last: bool = False) -> None:
        with self._changed:
            self._unwritten, self._last = report, last
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._unwritten is None, _WRITE_WAIT_S)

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
        last = self._last
        try:
            if last:  # not earlier, because the job's own `mkdir` would fail if the folder existed
                self._path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(self._path, as_json(report).encode())
        except OSError as error:
            if not self._warned and (last or not isinstance(error, FileNotFoundError)):
                self._warned = True
                _log.warning("cannot write the report to %s: %s.", self._path, error.strerror)
