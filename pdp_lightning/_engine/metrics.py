"""The `pruning/*` series."""

from __future__ import annotations

import math

import lightning.pytorch as pl
import numpy as np
import torch

from pdp_lightning._engine.blocks import Array
from pdp_lightning._engine.pruner import Pruner

# W&B advises at most 100,000 points in a series.
MOST_POINTS = 50_000


def logging_interval(trainer: pl.Trainer, pruner: Pruner) -> int:
    """The Trainer's, or a multiple of it in a very long run."""
    interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
    length = pruner.clock.total or pruner.position
    return interval and interval * max(1, math.ceil(length / interval / MOST_POINTS))


def measure(trainer: pl.Trainer, pruner: Pruner) -> tuple[Array, dict[str, float]]:
    """Each layer's zeros, and the metrics: the state now, and the flips since the last call."""
    zeros, size = pruner.zeros(), int(pruner.sizes.sum())
    regrown, dropped = pruner.take_flips()
    thresholds = pruner.method.thresholds()
    overall = {
        "pruning/sparsity": int(zeros.sum()) / size,
        "pruning/regrown": int(regrown.sum()),
        "pruning/dropped": int(dropped.sum()),
        "pruning/flips": int(regrown.sum() + dropped.sum()),
        "pruning/threshold": float(np.median(thresholds)),
        "pruning/temperature": float(np.median(pruner.method.temperatures())),
    }
    if pruner.settings.targeted:
        overall["pruning/target"] = pruner.allocation.share(pruner.fraction)
    trainer.callback_metrics.update(
        {name: torch.tensor(value, dtype=torch.float64) for name, value in overall.items()}
    )
    if not trainer.loggers:
        return zeros, overall
    columns = {
        "sparsity": zeros / pruner.sizes,
        "flips": regrown + dropped,
        "threshold": thresholds,
    }
    return zeros, overall | {
        f"pruning/layer_{kind}/{layer.name}": value
        for kind, values in columns.items()
        for layer, value in zip(pruner.layers, values.tolist(), strict=True)
    }
