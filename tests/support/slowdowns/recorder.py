"""A lab whose analyzer keeps all that it hears, with whatever would identify this machine taken out afterwards."""

import re
import sys
import threading
import time

from support.lab import Analyzer, Lab

from .recordings import HEARD, Recording, frames

_FOLDERS = re.compile(r"(?<![\w.])/(?:[\w.+-]+/)*")
_KEPT_OF_A_DIAGNOSIS = ("id", "job", "attempt", "class", "cause", "severity", "state", "started_at", "slowdown")
_forking = threading.Lock()


class RecordingLab(Lab):
    """Several may be used at once, each from its own thread."""

    def analyzer(self):
        return Analyzer(self).start([sys.executable, "-m", "support.slowdowns.listening_analyzer"])

    def forked(self, script, **options):
        with _forking:
            return super().forked(script, **options)

    def recording(self, truth, watch):
        batches = list(frames((self.folder / HEARD).read_bytes()))
        for _, batch in batches:
            _drop_folders(batch)
            for update in batch.ranks:
                if update.HasField("identity"):
                    update.identity.user = "train"
        live = [(at, [_verdict(diagnosis) for diagnosis in diagnoses]) for at, diagnoses in watch.changes]
        return Recording(truth, batches, live, time.time() - time.monotonic())


def _verdict(diagnosis):
    named = {side: [{"rank": one["rank"]} for one in diagnosis[side]] for side in ("culprits", "suspects")}
    summary = _FOLDERS.sub("", diagnosis["summary"])
    return {key: diagnosis[key] for key in _KEPT_OF_A_DIAGNOSIS} | named | {"summary": summary}


def _drop_folders(message):
    for field, value in message.ListFields():
        if isinstance(value, str):
            setattr(message, field.name, _FOLDERS.sub("", value))
        elif field.type == field.TYPE_STRING:
            value[:] = [_FOLDERS.sub("", text) for text in value]
        elif field.message_type and not field.message_type.GetOptions().map_entry:
            for inner in [value] if hasattr(value, "ListFields") else value:
                _drop_folders(inner)
