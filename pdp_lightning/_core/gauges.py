"""What the phases follow besides the steps: the speed of the run, and its learning rate."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from pdp_lightning._methods.schedule import FAR

# Compiling, a cold cache or a stalled disk says nothing of the steps to come.
_DELAYS = 3
_LOW_RATE = 1 / 5
# A cosine with restarts is that low for 0.31 of the steps before, and then rises again.
_LASTING = 1 / 3
_FEWEST_STEPS = 100


@dataclass
class Stopwatch:
    seconds: float = 0.0
    slowest: list[float] = field(default_factory=list)
    """The longest steps so far."""

    def __post_init__(self) -> None:
        self._started = time.monotonic() - self.seconds

    def read(self) -> float:
        return time.monotonic() - self._started

    def lap(self, seconds: float) -> None:
        self.slowest = sorted([*self.slowest, seconds - self.seconds])[-_DELAYS:]
        self.seconds = seconds

    def speed(self, steps: int) -> float:
        """Steps per second. Until that is known, all that is due by time is far off."""
        steps, seconds = steps - len(self.slowest), self.seconds - sum(self.slowest)
        return steps / seconds if steps > 0 and seconds > 0 else FAR


@dataclass
class RateGauge:
    """No host can tell what any schedule will do, so this goes by the rates so far."""

    total: float = 0.0
    steps: int = 0
    last: float = 0.0
    fell_at: int | None = None
    """The step since which the rate has been far below its mean, and has not risen."""

    def note(self, rate: float, step: int) -> int | None:
        """If the rate has fallen for good, returns when. One sharp drop is taken at its word."""
        self.total, self.steps = self.total + rate, self.steps + 1
        has_dropped = self.fell_at is None and rate < _LOW_RATE * self.last
        is_low = self.last >= rate < _LOW_RATE * self.total / self.steps
        self.last, self.fell_at = rate, (self.fell_at or step) if is_low else None
        if self.fell_at is None:
            return None
        fell_at = max(self.fell_at, _FEWEST_STEPS)
        return fell_at if step >= fell_at * (1 if has_dropped else 1 + _LASTING) else None
