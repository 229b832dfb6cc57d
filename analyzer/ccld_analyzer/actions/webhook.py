"""Posts events, oldest first. It has a thread of its own, so no receiver can hold the analyzer up."""

import base64
import hashlib
import http.client
import ipaddress
import logging
import random
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from ..peer_log import RateLimitFilter
from ..schema.events import Event

_log = logging.getLogger("ccld.analyzer.webhook")
_log.addFilter(RateLimitFilter())

TIMEOUT_S = 10.0
FIRST_WAIT_S, _LONGEST_WAIT_S, GIVE_UP_S = 1.0, 10.0, 7 * 86_400.0
MOST_POSTS, _MOST_BYTES = 65_536, 256 << 20
_LAST_POSTS_S = 3.0
_RECEIVER_IS_DOWN = frozenset((408, 425, 429, *range(501, 600)))
# A receiver that is being deployed gives these, but so may one that cannot take this one event.
_MAY_BE_THE_EVENT = frozenset((401, 403, 404, 500))
# Whatever the failure, an event holds up other diagnoses for no longer than this.
_HOLDS_UP_S = 300.0


@dataclass
class _Post:
    event: Event
    failing_since: float | None = None
    holds_up: bool = True  # other diagnoses' events. Those of its own always wait for it.


class Webhook:
    def __init__(self, url: str) -> None:
        parts = urllib.parse.urlsplit(url)
        self._host = parts.netloc.rpartition("@")[2]  # all that is logged, since the rest is often a secret
        self._url, self._headers = parts._replace(netloc=self._host).geturl(), {"Content-Type": "application/json"}
        if parts.username is not None:
            login = urllib.parse.unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
            self._headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
        proxies = urllib.request.ProxyHandler({} if _is_loopback(parts.hostname or "") else None)
        self._opener = urllib.request.build_opener(proxies, _NoRedirects)
        self.receiver = hashlib.sha256(url.encode()).hexdigest()  # stored in place of the URL
        self.outcomes: Counter[str] = Counter()
        self.retries = self._bytes = 0
        self._queue: dict[str, _Post] = {}  # by the event's id, oldest first
        self._finished: list[str] = []
        self._changed, self._closed, self._woken = threading.Condition(), False, False
        threading.Thread(target=self._deliver, name="ccld-webhook", daemon=True).start()

    @property
    def queued(self) -> int:
        return len(self._queue)

    def post(self, events: Iterable[Event], before: Iterable[str] = ()) -> None:
        """Queue the events last, but ahead of those whose ids are in `before`."""
        with self._changed:
            for event in events:
                if event.id not in self._queue:
                    self._queue[event.id] = _Post(event)
                    self._bytes += len(event.body)
            for id in before:
                if id in self._queue:
                    self._queue[id] = self._queue.pop(id)
            while len(self._queue) > MOST_POSTS or self._bytes > _MOST_BYTES:
                _log.warning("Too many posts wait for the webhook at %s, so the oldest are dropped.", self._host)
                self._finish(next(iter(self._queue)), "dropped")
            self._woken = True
            self._changed.notify_all()

    def take_finished(self) -> list[str]:
        """Return the ids of the events that have been delivered, refused or dropped since the last call."""
        with self._changed:
            finished, self._finished = self._finished, []
        return finished

    def close(self) -> None:
        with self._changed:
            if self._closed:
                return
            self._woken = True
            self._changed.notify_all()
            if not self._changed.wait_for(lambda: not self._queue, _LAST_POSTS_S):
                _log.warning(
                    "%d posts have not reached the webhook at %s. Those that are saved go out after the next start.",
                    self.queued,
                    self._host,
                )
            self._closed = True
            self._changed.notify_all()

    def _deliver(self) -> None:
        wait_s = 0.0
        while not self._closed:
            began = time.monotonic()
            failed = self._try_all()
            wait_s = min(2 * wait_s or FIRST_WAIT_S, _LONGEST_WAIT_S) if failed else 0.0
            # A receiver that fails each of many events gets as long a rest as they took.
            pause_s = max(wait_s * random.uniform(0.5, 1), time.monotonic() - began) if failed else None
            with self._changed:
                self._changed.wait_for(lambda: self._woken or self._closed, pause_s)

    def _try_all(self) -> bool:
        """Post the queue in order, and return whether any event is to be tried again."""
        with self._changed:
            posts, self._woken = list(self._queue.values()), False
        failed: set[str] = set()
        for post in posts:
            if self._closed or post.event.diagnosis in failed or post.event.id not in self._queue:
                continue
            if outcome := self._try(post):
                with self._changed:
                    self._finish(post.event.id, outcome)
                continue
            self.retries += 1
            failed.add(post.event.diagnosis)
            if post.holds_up:
                break
        return bool(failed)

    def _finish(self, id: str, outcome: str) -> None:
        if post := self._queue.pop(id, None):
            self._bytes -= len(post.event.body)
            self._finished.append(id)
            self.outcomes[outcome] += 1
            self._changed.notify_all()

    def _try(self, post: _Post) -> str | None:
        """Its outcome, or None if it is to be tried again."""
        status, headers = None, self._headers | {"Idempotency-Key": post.event.id}
        try:
            self._opener.open(urllib.request.Request(self._url, post.event.body, headers), timeout=TIMEOUT_S).close()
            return "delivered"
        except urllib.error.HTTPError as error:
            error.close()
            status, failure = error.code, f"it answered {error.code}"
            if status not in _RECEIVER_IS_DOWN | _MAY_BE_THE_EVENT:
                _log.warning("The webhook at %s refused a post with %d. Check --webhook.", self._host, status)
                return "refused"
        except (OSError, ValueError, http.client.HTTPException) as error:
            failure = str(getattr(error, "reason", error))
        post.failing_since = post.failing_since or time.monotonic()
        failing_s = time.monotonic() - post.failing_since
        post.holds_up = status not in _MAY_BE_THE_EVENT and failing_s < _HOLDS_UP_S
        if failing_s >= GIVE_UP_S:
            _log.warning("A post has not reached the webhook at %s in a week (%s), and is lost.", self._host, failure)
            return "dropped"
        _log.warning("A post to the webhook at %s failed (%s). It is tried again.", self._host, failure)
        return None


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow one with a GET, and the post would seem delivered."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
