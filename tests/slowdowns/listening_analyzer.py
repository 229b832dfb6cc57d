"""Runs `ccld` with an analyzer that also appends each batch, and when it came, to a file in its working directory."""

import runpy
import time

from ccld_analyzer._analyzer import Analyzer

from .recordings import HEARD, frame

_take = Analyzer.take


def take(analyzer, batch):
    with open(HEARD, "ab") as file:
        file.write(frame(time.monotonic(), batch))
    _take(analyzer, batch)


Analyzer.take = take
runpy.run_module("ccld", run_name="__main__")
