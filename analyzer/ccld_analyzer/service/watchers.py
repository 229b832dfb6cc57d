"""Verdicts for each `ccld run`. Every node of a job has a run of its own, and they all share one report."""

import asyncio
import math
import time
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from ccld_proto.runs import run_digest
from ccld_proto.v1 import telemetry_pb2 as wire

from ..ingest.attempts import Attempt
from ..schema.report import Report

if TYPE_CHECKING:
    from .analyzer import Analyzer

# Of the analyzer's time. When a large job ends, each of its nodes asks for a last review.
_SHARE_FOR_EXTRA_REVIEWS = 0.05


@dataclass
class News:
    report: Report | None
    stop: bool
    ranks_elsewhere: int
    page_url: str
    gist: object  # what must change for a watcher to be told again

    @cached_property
    def message(self) -> bytes:
        text = self.report.model_dump_json() if self.report else ""
        told = wire.Verdicts(report=text, stop=self.stop, ranks_elsewhere=self.ranks_elsewhere, page_url=self.page_url)
        return told.SerializeToString()


@dataclass(eq=False)
class Watcher:
    """Only the latest news matters, so none queues."""

    run: str  # the digest of its token
    stop_on_hang: bool
    news: News
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class Watchers:
    def __init__(self, analyzer: "Analyzer") -> None:
        self._analyzer = analyzer
        self._by_run: dict[str, list[Watcher]] = {}
        self._news: dict[tuple[Attempt, ...], News] = {}
        self._earlier: dict[tuple[Attempt, ...], News] = {}
        self._extra_review_at = -math.inf

    def open(self, request: wire.WatchRequest) -> Watcher:
        run = run_digest(request.run)  # also if it looks like a digest, since knowing one must open nothing
        watcher = Watcher(run, request.stop_on_hang, self.news(run))
        self._by_run.setdefault(run, []).append(watcher)
        if request.stop_on_hang:
            self._analyzer.stopping_runs.add(run)
        return watcher

    def close(self, watcher: Watcher) -> None:
        others = self._by_run[watcher.run]
        others.remove(watcher)
        # A run that has reconnected can be here twice, until its dead connection is noticed.
        if not any(other.stop_on_hang for other in others):
            self._analyzer.stopping_runs.discard(watcher.run)
        if not others:
            del self._by_run[watcher.run]

    def news(self, run: str) -> News:
        return self._news_of(run, self._attempts_of(run))

    def last_news(self, token: str) -> News:
        """It says where the time went, even if the job goes on for a moment on other nodes."""
        run = run_digest(token)
        attempts = self._attempts_of(run)
        news = self._news_of(run, attempts)
        if news.report and not news.report.time:
            so_far = self._analyzer.time_so_far(max(attempts, key=lambda attempt: attempt.born_at))
            news = self._news[attempts] = replace(news, report=news.report.model_copy(update={"time": so_far}))
        return news

    def review_now(self) -> bool:
        """Returns False if there is no time for one."""
        began = time.monotonic()
        if began < self._extra_review_at:
            return False
        self._analyzer.review()
        self._earlier, self._news = self._earlier | self._news, {}
        self._extra_review_at = began + (time.monotonic() - began) / _SHARE_FOR_EXTRA_REVIEWS
        return True

    def tell(self) -> None:
        """After a review, wakes those whose verdicts it has changed."""
        self._earlier, self._news = self._news, {}
        attempts: dict[str, tuple[Attempt, ...]] = defaultdict(tuple)
        for attempt in self._analyzer.attempts:
            for run in attempt.runs:
                attempts[run] += (attempt,)
        for run, watchers in self._by_run.items():
            news = self._news_of(run, attempts[run])
            for watcher in watchers:
                if watcher.news.gist is not news.gist and watcher.news.gist != news.gist:
                    watcher.changed.set()
                watcher.news = news

    def _attempts_of(self, run: str) -> tuple[Attempt, ...]:
        return tuple(attempt for attempt in self._analyzer.attempts if run in attempt.runs)

    def _news_of(self, run: str, attempts: tuple[Attempt, ...]) -> News:
        if (news := self._news.get(attempts)) is None:
            report, stop, elsewhere = self._analyzer.verdicts(run)
            verdicts = [(one.id, one.headline(), one.stacks()) for one in report.diagnoses] if report else []
            gist: object = (report and (report.job, report.attempt), verdicts, stop, bool(elsewhere))
            if (earlier := self._earlier.get(attempts)) and earlier.gist == gist:
                gist = earlier.gist  # so that each watcher compares a pointer, and not thousands of suspects
            news = self._news[attempts] = News(report, stop, max(elsewhere, 0), self._analyzer.page_url, gist)
        return news
