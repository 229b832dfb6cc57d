"""The gRPC service."""

import asyncio
import logging
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

import grpc

from ccld_proto.v1 import telemetry_pb2 as wire
from ccld_proto.v1.telemetry_pb2_grpc import AnalyzerServicer

from ._attempts import MOST_ATTEMPTS, TooManyJobs
from ._batches import BadBatch
from ._requests import Downlink

if TYPE_CHECKING:
    from .._analyzer import Analyzer

_log = logging.getLogger("ccld.analyzer")

LARGEST_MESSAGE_BYTES = 32 << 20
SERVER_OPTIONS = (
    ("grpc.so_reuseport", 0),  # or two analyzers on one port would each get half of a job
    ("grpc.max_receive_message_length", LARGEST_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.http2.max_pings_without_data", 0),
)


class Service(AnalyzerServicer):
    def __init__(self, analyzer: "Analyzer", reviewed: asyncio.Condition) -> None:
        self._analyzer, self._reviewed = analyzer, reviewed

    async def Stream(self, batches: AsyncIterator[wire.Batch], context: Any) -> AsyncIterator[wire.Request]:
        downlink = self._analyzer.downlinks.open()
        reading = asyncio.create_task(self._read(batches, downlink))
        reading.add_done_callback(lambda _: downlink.changed.set())
        try:
            yield wire.Request(says_farewell=True)
            while await downlink.changed.wait() and not reading.done():
                downlink.changed.clear()
                yield downlink.request
            reading.result()
        except BadBatch as error:
            _log.warning("Refused a batch from %s: %s.", context.peer(), error)
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except TooManyJobs:
            await context.abort(
                grpc.StatusCode.RESOURCE_EXHAUSTED, f"this analyzer follows {MOST_ATTEMPTS} jobs already"
            )
        finally:
            reading.cancel()
            self._analyzer.downlinks.close(downlink)

    async def _read(self, batches: AsyncIterator[wire.Batch], downlink: Downlink) -> None:
        async for batch in batches:
            self._analyzer.take(batch)
            self._analyzer.downlinks.heard(downlink, batch)
            if batch.leaving:
                reviews = self._analyzer.reviews
                async with self._reviewed:
                    while self._analyzer.reviews == reviews:
                        await self._reviewed.wait()
                downlink.bid_farewell()

    async def Watch(self, request: wire.WatchRequest, context: Any) -> AsyncIterator[wire.Verdicts]:
        if request.stop_on_hang:
            self._analyzer.stopping_runs.add(request.run)
        if request.once:
            self._analyzer.review()
        told = None
        try:
            while True:
                report, stop, elsewhere = self._analyzer.verdicts(request.run)
                news = [(one.id, one.verdict(), one.stacks()) for one in report.diagnoses] if report else []
                verdicts = report and (report.job, report.attempt, news)
                if (verdicts, stop, bool(elsewhere)) != told:
                    told = verdicts, stop, bool(elsewhere)
                    text = report.model_dump_json() if report else ""
                    yield wire.Verdicts(report=text, stop=stop, ranks_elsewhere=max(elsewhere, 0))
                if request.once:
                    return
                async with self._reviewed:
                    await self._reviewed.wait()
        finally:
            if request.stop_on_hang:
                self._analyzer.stopping_runs.discard(request.run)
