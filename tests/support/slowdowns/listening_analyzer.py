"""Runs `ccld` with an analyzer that also appends each batch, and when it came, to a file in its working directory."""

import copy
import runpy
import time

from ccld_analyzer.service.analyzer import Analyzer
from ccld_probe.agent._unpacking import unpack

from .recordings import HEARD, frame

_take = Analyzer.take


def take(analyzer, batch, lag_s):
    messages = copy.deepcopy(batch)  # which a recording stores in less room
    if messages.HasField("tables"):
        unpack(messages)
    with open(HEARD, "ab") as file:
        file.write(frame(time.monotonic(), messages))
    return _take(analyzer, batch, lag_s)


Analyzer.take = take
runpy.run_module("ccld", run_name="__main__")
