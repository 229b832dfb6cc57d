"""Keeps the JSON file of `ccld run --report` up to date."""

import contextlib
import json
import logging
from concurrent.futures import ThreadPoolExecutor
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
        self._path, self._latest, self._warned = path, (Report(), False), False
        self._writer = ThreadPoolExecutor(1, "ccld-report")

    def write(self, report: Report, *, last: bool = False) -> None:
        self._latest = report, last  # not an argument, or old reports would queue up behind a write that hangs
        with contextlib.suppress(TimeoutError):
            self._writer.submit(self._write_latest).result(_WRITE_WAIT_S)

    def _write_latest(self) -> None:
        report, last = self._latest
        try:
            if last:  # not earlier, because the job's own `mkdir` would fail if the folder existed
                self._path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(self._path, as_json(report).encode())
        except OSError as error:
            if not self._warned and (last or not isinstance(error, FileNotFoundError)):
                self._warned = True
                _log.warning("cannot write the report to %s: %s.", self._path, error.strerror)
