"""Sends verdicts to each `ccld run` that watches a job. A job has one such watcher a node, and all share a report."""

import asyncio
import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property

from ccld_proto.runs import run_digest
from ccld_proto.v1 import telemetry_pb2 as wire

from ..ingest.attempts import Attempt
from ..schema.report import Report
from .analyzer import Analyzer

# The max share of the analyzer's time for extra reviews. When a large job ends, each of its nodes asks for one.
_SHARE_FOR_EXTRA_REVIEWS = 0.05


@dataclass
class News:
    """The verdicts on one job, serialised once for all the `ccld run` processes that watch it."""

    report: Report | None
    stop: bool
    ranks_elsewhere: int
    page_url: str
    headline: object  # what must change for a watcher to be sent an update

    @cached_property
    def message(self) -> bytes:
        text = self.report.model_dump_json() if self.report else ""
        verdicts = wire.Verdicts(
            report=text, stop=self.stop, ranks_elsewhere=self.ranks_elsewhere, page_url=self.page_url
        )
        return verdicts.SerializeToString()


@dataclass(eq=False)
class Watcher:
    """One connected `ccld run`. It holds only the latest verdicts, which replace earlier ones."""

    run: str  # the digest of its token
    stop_on_hang: bool
    news: News
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class Watchers:
    def __init__(self, analyzer: Analyzer, page_url: str = "") -> None:
        self._analyzer, self._page_url = analyzer, page_url
        self._by_run: dict[str, list[Watcher]] = {}
        self._news: dict[tuple[Attempt, ...], News] = {}
        self._previous: dict[tuple[Attempt, ...], News] = {}
        self._extra_review_at = -math.inf

    def open(self, request: wire.WatchRequest) -> Watcher:
        run = run_digest(request.run)  # always hashed, so that knowing a digest gives no access
        if request.stopped:
            self._analyzer.commit_stop(run)
        watcher = Watcher(run, request.stop_on_hang, self._news_of(run, self._attempts_of(run)))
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

    def last_news(self, token: str) -> News:
        """Return a run's final verdicts, with a time report even if the job is still running on other nodes."""
        run = run_digest(token)
        attempts = self._attempts_of(run)
        news = self._news_of(run, attempts)
        if news.report and not news.report.time:
            so_far = self._analyzer.time_so_far(max(attempts, key=lambda attempt: attempt.born_at))
            news = self._news[attempts] = replace(news, report=news.report.model_copy(update={"time": so_far}))
        return news

    async def review_now(self) -> bool:
        """Review all jobs at once, for a run that is ending. Return False if such reviews have used up their time."""
        clock = self._analyzer.clock
        began = clock.monotonic()
        if began < self._extra_review_at:
            return False
        self._analyzer.review()
        self._extra_review_at = began + (clock.monotonic() - began) / _SHARE_FOR_EXTRA_REVIEWS
        await self._analyzer.publisher.publish_now()
        self._previous, self._news = self._previous | self._news, {}
        return True

    def notify(self) -> None:
        """Wake the watchers whose verdicts the last review changed."""
        self._previous, self._news = self._news, {}
        attempts: dict[str, tuple[Attempt, ...]] = defaultdict(tuple)
        for attempt in self._analyzer.attempts:
            for run in attempt.runs:
                attempts[run] += (attempt,)
        for run, watchers in self._by_run.items():
            news = self._news_of(run, attempts[run])
            for watcher in watchers:
                if watcher.news.headline is not news.headline and watcher.news.headline != news.headline:
                    watcher.changed.set()
                watcher.news = news

    def _attempts_of(self, run: str) -> tuple[Attempt, ...]:
        return tuple(attempt for attempt in self._analyzer.attempts if run in attempt.runs)

    def _news_of(self, run: str, attempts: tuple[Attempt, ...]) -> News:
        if (news := self._news.get(attempts)) is None:
            report, stop, elsewhere = self._analyzer.verdicts(run)
            verdicts = [(one.id, one.facts()) for one in report.diagnoses] if report else []
            headline: object = (report and (report.job, report.attempt), verdicts, stop, bool(elsewhere))
            if (earlier := self._previous.get(attempts)) and earlier.headline == headline:
                headline = earlier.headline  # so that each watcher compares a pointer, and not thousands of suspects
            news = self._news[attempts] = News(report, stop, max(elsewhere, 0), self._page_url, headline)
        return news
