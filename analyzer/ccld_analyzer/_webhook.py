"""Posts diagnoses as they change. It has a thread of its own, so no receiver can hold the analyzer up."""

import base64
import http.client
import ipaddress
import logging
import random
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
import uuid
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from ._peer_log import Seldom
from ._report import Diagnosis

_log = logging.getLogger("ccld.analyzer.webhook")
_log.addFilter(Seldom())

TIMEOUT_S = 10.0
FIRST_WAIT_S, _LONGEST_WAIT_S, GIVE_UP_S = 1.0, 30.0, 3600.0
MOST_POSTS, _MOST_BYTES = 4096, 64 << 20
_LAST_POSTS_S = 3.0
_TRY_AGAIN = frozenset((408, 425, 429, *range(500, 600)))


class _Post(NamedTuple):
    body: bytes
    key: str  # the same in each try
    made_at: float


@dataclass
class _Queue:
    """One diagnosis's posts, which go in order. One that keeps failing holds up no other diagnosis."""

    posts: deque[_Post] = field(default_factory=deque)
    due_at: float = field(default_factory=time.monotonic)
    wait_s: float = 0.0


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
        self.outcomes: Counter[str] = Counter()
        self.retries = self.queued = self._bytes = 0
        self._queues: dict[str, _Queue] = {}
        self._changed, self._closed = threading.Condition(), False
        threading.Thread(target=self._deliver, name="ccld-webhook", daemon=True).start()

    def post(self, event: str, diagnosis: Diagnosis) -> None:
        body = f'{{"event":"{event}","diagnosis":{diagnosis.model_dump_json()}}}'.encode()
        with self._changed:
            if self.queued >= MOST_POSTS or self._bytes + len(body) > _MOST_BYTES:
                self.outcomes["dropped"] += 1
                _log.warning("Too many posts wait for the webhook at %s, so new ones are dropped.", self._host)
                return
            queue = self._queues.setdefault(diagnosis.id, _Queue())
            queue.posts.append(_Post(body, uuid.uuid4().hex, time.monotonic()))
            self.queued, self._bytes = self.queued + 1, self._bytes + len(body)
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            for queue in self._queues.values():
                queue.due_at = 0
            self._changed.notify_all()
            if not self._changed.wait_for(lambda: not self.queued, _LAST_POSTS_S):
                _log.warning("%d posts have not reached the webhook at %s, and are lost.", self.queued, self._host)
            self._closed = True
            self._changed.notify_all()

    def _deliver(self) -> None:
        while (id := self._next_due()) is not None:
            queue = self._queues[id]
            outcome = self._try(post := queue.posts[0])
            with self._changed:
                if outcome is None:
                    queue.wait_s = min(2 * queue.wait_s or FIRST_WAIT_S, _LONGEST_WAIT_S)
                    queue.due_at = time.monotonic() + queue.wait_s * random.uniform(0.5, 1)
                    self.retries += 1
                    continue
                queue.posts.popleft()
                queue.wait_s = 0.0
                if not queue.posts:
                    del self._queues[id]
                self.outcomes[outcome] += 1
                self.queued, self._bytes = self.queued - 1, self._bytes - len(post.body)
                self._changed.notify_all()

    def _next_due(self) -> str | None:
        with self._changed:
            while not self._closed:
                id = min(self._queues, key=lambda id: self._queues[id].due_at, default=None)
                wait_s = None if id is None else self._queues[id].due_at - time.monotonic()
                if wait_s is not None and wait_s <= 0:
                    return id
                self._changed.wait(wait_s)
        return None

    def _try(self, post: _Post) -> str | None:
        """Its outcome, or None if it is to be tried again."""
        try:
            request = urllib.request.Request(self._url, post.body, self._headers | {"Idempotency-Key": post.key})
            self._opener.open(request, timeout=TIMEOUT_S).close()
            return "delivered"
        except urllib.error.HTTPError as error:
            error.close()
            if error.code not in _TRY_AGAIN:
                _log.warning("The webhook at %s refused a post with %d. Check --webhook.", self._host, error.code)
                return "refused"
            failure = f"it answered {error.code}"
        except (OSError, ValueError, http.client.HTTPException) as error:
            failure = str(getattr(error, "reason", error))
        if time.monotonic() - post.made_at >= GIVE_UP_S:
            _log.warning("A post has not reached the webhook at %s in an hour (%s), and is lost.", self._host, failure)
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
