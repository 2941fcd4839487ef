"""Who is best at one sparsity, and whether the seeds can tell the others from it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from pdp_lightning.experiments.results.result_file import Result

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Difference:
    """A method's score minus the best one's, seed by seed."""

    seeds: int
    mean: float
    margin: float | None
    """Half the width of the confidence interval. One seed has none."""

    @property
    def is_tie(self) -> bool:
        return self.margin is not None and abs(self.mean) <= self.margin


@dataclass(frozen=True)
class Standings:
    order: list[str]
    """The methods that are ranked, from the best down."""
    differences: dict[str, Difference]
    """Of every other method that shares a seed with the best."""

    @property
    def leaders(self) -> list[str]:
        """The best, and all that cannot be told from it."""
        level = {label for label, own in self.differences.items() if own.is_tie}
        return [label for place, label in enumerate(self.order) if not place or label in level]


def rank(methods: Mapping[str, Sequence[Result]], split: str) -> Standings:
    """A method that diverged is not ranked, nor one that misses a target that another meets."""
    scores = {
        label: {run.config["seed"]: run.score(split) for run in runs}
        for label, runs in methods.items()
        if all(math.isfinite(run.score(split)) for run in runs)
    }
    fair = [label for label in scores if not any(run.misses_target for run in methods[label])]
    means = {label: np.mean(list(own.values())) for label, own in scores.items()}
    order = sorted(fair or scores, key=lambda label: -methods[label][0].sign * means[label])
    differences = {}
    for label in scores.keys() - order[:1]:
        own, best = scores[label], scores[order[0]]
        if paired := [own[seed] - best[seed] for seed in own if seed in best]:
            differences[label] = Difference(len(paired), float(np.mean(paired)), _margin(paired))
    return Standings(order, differences)


def _margin(paired: list[float]) -> float | None:
    if len(paired) < 2:
        return None
    return float(stats.t.ppf((1 + CONFIDENCE) / 2, len(paired) - 1) * stats.sem(paired))
