"""Timing that a busy machine cannot easily mislead."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

import numpy as np

from pdp_lightning._weights.blocks import Array

_LEAST_ROUNDS, _MOST_ROUNDS = 5, 200


def median_seconds(calls: Sequence[Callable[[], object]], patience: float) -> list[float]:
    return np.median(timed_rounds(calls, patience), 0).tolist()


def timed_rounds(
    calls: Sequence[Callable[[], object]], patience: float, least: int = _LEAST_ROUNDS
) -> Array:
    """The calls take turns for about `patience` seconds, so that all meet the same noise."""

    def seconds(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    for call in calls:
        call()
    rounds: list[list[float]] = []
    while len(rounds) < least or (np.sum(rounds) < patience and len(rounds) < _MOST_ROUNDS):
        rounds.append(list(map(seconds, calls)))
    return np.array(rounds)
