"""What watches a run's score: early stopping, plateau schedulers, the best checkpoint."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import Any


class Monitors:
    """A host's. They are held from the ramp's start until a finished mask is validated."""

    patience: int | None = None
    """The fewest steps after which a patience rule can act, if there is one."""

    def have_stalled(self) -> bool:
        """Whether a patience rule, which counts freely during the warm-up, is half used up."""
        return False

    def hold(self) -> None:
        """Forget all scores so far. This is called after every step."""

    def release(self) -> None:
        """Start afresh, with the next score."""


def is_half_used(waited: int, patience: int) -> bool:
    """One bad score may be noise. Waiting for the whole patience would let the rule act."""
    return waited >= max(1, patience / 2)


def is_training_loss(name: str) -> bool:
    """A validation's loss may be NaN in a sound run, as when one batch has no labels."""
    return "loss" in name.lower() and not re.search("val|test", name.lower())


class Plateau:
    """A ReduceLROnPlateau, or a scheduler built like it, such as Hugging Face's GreedyLR."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler, self._rates = scheduler, self._current_rates(scheduler)
        self.first_action = scheduler.patience + 2
        """The first score at which it can lower the learning rate."""

    @classmethod
    def among(cls, schedulers: Iterable[Any]) -> list[Plateau]:
        names = "best", "mode", "num_bad_epochs", "patience"
        return [cls(x) for x in schedulers if all(hasattr(x, name) for name in names)]

    def has_stalled(self) -> bool:
        scheduler = self.scheduler
        if not scheduler.patience:  # It acts at once, and its count is back at zero.
            return self._current_rates(scheduler) < self._rates
        return is_half_used(scheduler.num_bad_epochs, scheduler.patience + 1)

    def hold(self) -> None:
        scheduler = self.scheduler
        scheduler.best = math.inf if scheduler.mode == "min" else -math.inf
        scheduler.num_bad_epochs = 0
        if hasattr(scheduler, "num_good_epochs"):  # Or each score would count for a higher rate.
            scheduler.num_good_epochs = -1

    @staticmethod
    def _current_rates(scheduler: Any) -> list[float]:
        return [float(group["lr"]) for group in scheduler.optimizer.param_groups]


class Patience(Monitors):
    """Early stopping for a plain loop."""

    def __init__(self, scores: int | None, mode: str, steps_per_score: int) -> None:
        self._scores, self._sign = scores, 1 if mode == "min" else -1
        self.patience = scores and (scores + 1) * steps_per_score
        self.best, self.waited = math.inf, 0

    @property
    def has_run_out(self) -> bool:
        return self.waited >= (self._scores or math.inf)

    def note(self, score: float) -> bool:
        """Returns whether it is the best so far."""
        is_best = self._sign * score < self.best
        self.best = min(self._sign * score, self.best)
        self.waited = 0 if is_best else self.waited + 1
        return is_best

    def have_stalled(self) -> bool:
        return self._scores is not None and is_half_used(self.waited, self._scores)

    def hold(self) -> None:
        self.best, self.waited = math.inf, 0

    release = hold
