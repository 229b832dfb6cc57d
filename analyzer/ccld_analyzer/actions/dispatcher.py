"""Passes each event to every action, through a queue for each, and publishes the queues' metrics."""

import hashlib
from collections.abc import Collection, Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..schema.events import Event
from .action import Action
from .action_queue import ActionQueue


class Dispatcher(Collector):
    def __init__(self, actions: Sequence[Action] = ()) -> None:
        self._queues = {action.name: ActionQueue(action) for action in actions}
        # Stored with each event, so that an analyzer with the same destinations can take the event over.
        destinations = "\n".join(sorted(action.destination for action in actions))
        self.receiver = hashlib.sha256(destinations.encode()).hexdigest() if actions else None

    def post(self, events: list[Event], before: Collection[str] = ()) -> None:
        """Queue events for every action, ahead of the events whose ids are in `before`."""
        for queue in self._queues.values():
            queue.post(events, before)

    def take_finished(self) -> list[str]:
        """Return the ids of the events that every action has finished with, since the last call."""
        queues = self._queues.values()
        finished = [id for queue in queues for id in queue.take_finished()]
        return [id for id in finished if not any(id in queue.queued for queue in queues)]

    def close(self) -> None:
        for queue in self._queues.values():
            queue.close()

    def collect(self) -> Iterator[Metric]:
        # Dashboards expect the webhook's series even if there is no webhook.
        for name, queue in ({"webhook": None} | self._queues).items():
            ended = CounterMetricFamily(f"ccld_{name}_deliveries", "Finished events, by outcome.", labels=["outcome"])
            for outcome in ("delivered", "refused", "dropped"):
                ended.add_metric([outcome], queue.outcomes[outcome] if queue else 0)
            yield ended
            retries, waiting = (queue.retries, len(queue.queued)) if queue else (0, 0)
            yield CounterMetricFamily(f"ccld_{name}_retries", "Failed deliveries that will be tried again.", retries)
            yield GaugeMetricFamily(f"ccld_{name}_queue_length", "Events that are waiting to be delivered.", waiting)
