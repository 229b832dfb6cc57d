"""A seeded simulator of the timing of training jobs, healthy or slowed, that feeds the analyzer's state directly."""

from .drawing import draw, draw_healthy, draw_noise
from .feeding import run
from .scenario import Fault, Noise, Scenario
from .truth import FAULTS, Truth
from .watching import Outcome, judge, watch

__all__ = [
    "FAULTS",
    "Fault",
    "Noise",
    "Outcome",
    "Scenario",
    "Truth",
    "draw",
    "draw_healthy",
    "draw_noise",
    "judge",
    "run",
    "watch",
]
