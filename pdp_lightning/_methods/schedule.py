"""When pruning happens: the run's clock, and the phases laid out on it."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Literal, NamedTuple

Duration = int | float | str
"""Steps as an int, a fraction of the run as a float, or text such as "5 epochs" or "200 steps"."""

Curve = Literal["cubic", "linear", "sigmoid"]

_SIGMOID_STEEPNESS = 12


def logistic(progress: float) -> float:
    """OptG's curve, with the ramp's middle at `progress` 0.5."""
    return (1 + math.tanh(_SIGMOID_STEEPNESS * (progress - 0.5) / 2)) / 2


CURVES: dict[str, Callable[[float], float]] = {
    "cubic": lambda p: 1 - (1 - p) ** 3,
    "linear": lambda p: p,
    "sigmoid": lambda p: (logistic(p) - logistic(0)) / (logistic(1) - logistic(0)),
}


def parse_duration(name: str, value: Duration) -> tuple[float, str]:
    """An amount and its unit: "step", "epoch" or "run"."""
    if isinstance(value, str):
        if found := re.fullmatch(r"\s*(\d*\.?\d+)\s*(step|epoch)s?\s*", value, re.IGNORECASE):
            return float(found[1]), found[2].lower()
    elif isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0:
        return int(value), "step"
    elif isinstance(value, float) and 0 <= value <= 1:
        return value, "run"
    raise ValueError(
        f"{name}={value!r} is not a duration. Give a fraction of the run (0.2), a number of "
        'steps (500 or "500 steps") or a number of epochs ("5 epochs").'
    )


@dataclass(frozen=True)
class Clock:
    """Measures a run in steps, and reaches `total` as the run ends."""

    per_epoch: int | None
    epochs: int | None
    max_steps: int | None

    @property
    def total(self) -> int | None:
        by_epochs = self.per_epoch * self.epochs if self.per_epoch and self.epochs else None
        return min(filter(None, (by_epochs, self.max_steps)), default=None)


@dataclass(frozen=True)
class Plan:
    """The clock's positions at which the phases change."""

    ramp_start: int
    ramp_end: int
    anneal_end: int

    @property
    def ramp_steps(self) -> int:
        return self.ramp_end - self.ramp_start

    @property
    def half_cooled(self) -> int:
        return (self.ramp_end + self.anneal_end) // 2

    def period(self, masks: int, at_most: int) -> int:
        """Steps between masks that give the ramp at least `masks` of them, if it can."""
        return max(1, min(self.ramp_steps // masks, at_most))

    def ramp_progress(self, position: int) -> float:
        return _progress(position, self.ramp_start, self.ramp_end)

    def anneal_progress(self, position: int) -> float:
        return _progress(position, self.ramp_end, self.anneal_end)

    def restarted(self, position: int, total: int | None) -> Plan:
        """The plan for a new ramp from `position`, when more layers start to train."""
        if position <= self.ramp_start:
            return self
        ramp, anneal = self.ramp_steps, self.anneal_end - self.ramp_end
        if total is None:
            return Plan(position, position + ramp, position + ramp + anneal)
        left = max(total - position, 1)
        end = max(self.ramp_end, position + min(ramp, max(1, left // 2)))
        return Plan(position, end, min(end + anneal, position + left))


class Shares(NamedTuple):
    """A method's default phases, as fractions of the run."""

    warmup: float = 0.15
    ramp: float = 0.45
    anneal: float = 0.0


@dataclass(frozen=True)
class Phases:
    """The durations as the user gave them. None is a default that scales with the run."""

    warmup: Duration | None
    ramp: Duration | None
    anneal: Duration | None
    shares: Shares

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            if value is not None:
                parse_duration(name, value)

    def given(self) -> dict[str, Duration | None]:
        return {"warmup": self.warmup, "ramp": self.ramp, "anneal": self.anneal}

    def plan(self, clock: Clock, origin: int) -> Plan:
        """Lay the phases out over what is left of the run after `origin`."""
        length = None if clock.total is None else max(clock.total - origin, 1)
        warmup, ramp, anneal = (
            None if value is None else _steps(name, value, length, clock.per_epoch)
            for name, value in self.given().items()
        )
        if length is None:
            if warmup is None or ramp is None:
                raise _unknown_length()
            anneal = ramp if anneal is None else anneal
        else:
            usual = Shares(*(_steps("", share, length, None) for share in self.shares))
            if warmup is None:
                room = length - (ramp or 0) - (anneal or 0)
                warmup = max(0, min(int(usual.warmup), room))
            if ramp is None:
                share = round((length - warmup) * usual.ramp / (length - usual.warmup))
                ramp = max(1, min(share, length - warmup - (anneal or 0)))
            if anneal is None:
                share_of_rest = usual.anneal / (length - usual.warmup - usual.ramp)
                anneal = max(0, round((length - warmup - ramp) * share_of_rest))
            if warmup + ramp + anneal > length:
                annealing = f", then {anneal} of annealing" if anneal else ""
                raise ValueError(
                    f"The run has {length} steps, too few for {warmup} of warm-up and {ramp} of "
                    f"ramp{annealing}. Shorten those, leave them out so that they scale with the "
                    "run, or train for longer (in a Trainer, raise max_epochs or max_steps)."
                )
        return Plan(origin + warmup, origin + warmup + ramp, origin + warmup + ramp + anneal)


def _steps(name: str, value: Duration, length: int | None, per_epoch: int | None) -> int:
    amount, unit = parse_duration(name, value)
    scale = {"step": 1, "epoch": per_epoch, "run": length}[unit]
    if scale is None and amount:
        if unit == "run":
            raise _unknown_length()
        raise ValueError(
            f"{name}={value!r} is in epochs, but the training data has no length. Give it in "
            "steps, or say how long an epoch is: with Trainer(limit_train_batches=...), or with "
            "Pruner(steps_per_epoch=...)."
        )
    # Rounded down, so that fractions which add up to 1 fit into any run.
    return int(amount * (scale or 0) + 1e-9)


def _unknown_length() -> ValueError:
    return ValueError(
        "The length of this run is unknown (the data has no length, or epochs are unlimited), so "
        "the pruning phases cannot scale with it. Set Trainer(max_steps=...) or "
        "Pruner(steps=...), or give both phases in steps, such as warmup=1000, ramp=5000."
    )


def _progress(position: int, start: int, end: int) -> float:
    if position >= end:
        return 1.0
    return 0.0 if position <= start else (position - start) / (end - start)
