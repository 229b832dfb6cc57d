"""Runs `ccld` with an analyzer that also appends each batch, and when it came, to a file in its working directory."""

import runpy
import time

from ccld_analyzer.service.analyzer import Analyzer

from .recordings import HEARD, frame

_take = Analyzer.take


def take(analyzer, batch, lag_s):
    with open(HEARD, "ab") as file:
        file.write(frame(time.monotonic(), batch))
    return _take(analyzer, batch, lag_s)


Analyzer.take = take
runpy.run_module("ccld", run_name="__main__")
