"""Follows one run's verdicts: tells the user of each, and keeps the report file."""

import contextlib
import logging
import threading
import time
import urllib.parse
from typing import Any

import grpc

from ccld_analyzer.schema.report import Diagnosis, Report
from ccld_analyzer.schema.verdicts import Severity
from ccld_probe.agent._backoff import Backoff
from ccld_probe.agent._complaints import refusal
from ccld_probe.agent._credentials import Credentials
from ccld_probe.agent._uplink import open_channel
from ccld_proto.v1 import telemetry_pb2 as wire
from ccld_proto.v1.telemetry_pb2_grpc import AnalyzerStub

from .. import _terminal
from .._time_text import closing_summary
from .options import RunOptions
from .report_file import ReportFile
from .stopping import Stopper

_log = logging.getLogger("ccld")
_LAST_ANSWER_S = 3.0


class Verdicts:
    def __init__(
        self, options: RunOptions, run: str, analyzer: str, credentials: Credentials, stopper: Stopper
    ) -> None:
        self._options, self._run, self._stopper = options, run, stopper
        self._report = Report(job=options.job, name=options.job)
        # Kept here as well, because the analyzer forgets attempts that ended long ago.
        self._diagnoses: dict[str, Diagnosis] = {}
        self._said: set[str] = set()
        self._closed = threading.Event()
        self._file = ReportFile(options.report) if options.report else None
        self._write_report()
        self._address, self._metadata = analyzer, credentials.metadata
        self._channel = open_channel(analyzer, credentials)
        self._analyzer = AnalyzerStub(self._channel)
        self._call: Any = None
        self._calling = threading.Lock()
        self._thread = threading.Thread(target=self._follow, name="ccld-verdicts", daemon=True)
        self._thread.start()

    @property
    def saw_ranks(self) -> bool:
        return self._report.ranks_seen > 0

    def close(self, *, ask_once_more: bool) -> None:
        with self._calling:
            self._closed.set()
            if self._call is not None:
                self._call.cancel()
        self._thread.join(_LAST_ANSWER_S)
        if ask_once_more:
            self._take(self._ask())
        self._channel.close()
        self._write_report(last=True)
        if (spent := self._report.time) and spent.shares:
            _terminal.show(closing_summary(self._report.job or "", spent.model_dump()))

    def _ask(self) -> wire.Verdicts:
        """Return the analyzer's verdicts as of now, or none if it does not answer."""
        with contextlib.suppress(grpc.RpcError):
            request = wire.WatchRequest(run=self._run, once=True)
            answers = self._analyzer.Watch(
                request, timeout=_LAST_ANSWER_S, wait_for_ready=True, metadata=self._metadata
            )
            return next(answers, wire.Verdicts())
        return wire.Verdicts()

    def _follow(self) -> None:
        request = wire.WatchRequest(run=self._run, stop_on_hang=self._options.on_hang == "stop")
        backoff = Backoff()
        while True:
            with self._calling:
                if self._closed.is_set():
                    return
                self._call = self._analyzer.Watch(request, wait_for_ready=True, metadata=self._metadata)
            began = time.monotonic()
            try:
                for verdicts in self._call:
                    self._take(verdicts)
            except grpc.RpcError as error:
                # Of any other failure, the agent's own stream has the same to tell.
                if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
                    self._warn_once("refused", refusal(self._address, error.code(), error.details()) or "")
            self._stopper.withdraw()  # the analyzer repeats a stop that still stands
            self._closed.wait(backoff.wait_s(time.monotonic() - began))

    def _take(self, verdicts: wire.Verdicts) -> None:
        if not verdicts.report:
            return
        self._report = Report.model_validate_json(verdicts.report)
        news = [(self._diagnoses.get(diagnosis.id), diagnosis) for diagnosis in reversed(self._report.diagnoses)]
        self._diagnoses.update((diagnosis.id, diagnosis) for _, diagnosis in news)
        self._write_report()
        if verdicts.page_url and self._options.analyzer and "page" not in self._said:
            self._said.add("page")
            job = urllib.parse.quote(self._report.job or "", safe="")
            _terminal.show(_terminal.page(f"{verdicts.page_url}#/jobs/{job}"))
        for earlier, diagnosis in news:
            if earlier is None or earlier.headline() != diagnosis.headline():
                self._tell(earlier, diagnosis)
            elif diagnosis.stacks() and not earlier.stacks() and diagnosis.severity != Severity.INFO:
                _terminal.show(_terminal.stacks(diagnosis.model_dump(mode="json")))
        if verdicts.ranks_elsewhere and self._options.analyzer is None:
            self._warn_once(
                "partial",
                f"this node has {self._report.ranks_seen} of the job's {self._report.world_size} ranks. To diagnose "
                "the whole job, start `ccld analyzer` and pass --analyzer HOST:PORT on every node.",
            )
        if verdicts.stop:
            self._stopper.order(self._whole_report(), lambda: self._ask().stop)
        else:
            self._stopper.withdraw()

    def _tell(self, earlier: Diagnosis | None, diagnosis: Diagnosis) -> None:
        fields = diagnosis.model_dump(mode="json")
        if earlier is None or diagnosis.model_copy(update={"state": "open"}).headline() != earlier.headline():
            _terminal.show(_terminal.verdict(fields))
        elif diagnosis.resolution == "recovered":
            _terminal.show(_terminal.recovery(fields))

    def _whole_report(self) -> Report:
        return self._report.model_copy(update={"diagnoses": list(self._diagnoses.values())[::-1]})

    def _write_report(self, *, last: bool = False) -> None:
        if self._file is not None:
            self._file.write(self._whole_report(), last=last)

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            _log.warning("%s", message)
