"""The `pruning/*` series."""

from __future__ import annotations

import lightning.pytorch as pl
import numpy as np
import torch

from pdp_lightning._engine.blocks import Array
from pdp_lightning._engine.pruner import Pruner


def log_metrics(trainer: pl.Trainer, pruner: Pruner, step: int) -> Array:
    """Log the state now, and the flips since the last call. Returns each layer's zeros."""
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
        overall["pruning/target"] = pruner.allocation.count(pruner.fraction) / size
    trainer.callback_metrics.update(
        {name: torch.tensor(value, dtype=torch.float64) for name, value in overall.items()}
    )
    if trainer.loggers:
        columns = {
            "sparsity": zeros / pruner.sizes,
            "flips": regrown + dropped,
            "threshold": thresholds,
        }
        layers = {
            f"pruning/layer_{kind}/{layer.name}": value
            for kind, values in columns.items()
            for layer, value in zip(pruner.layers, values.tolist(), strict=True)
        }
        # LightningModule.log would round counts to float32, and is slow for many keys.
        for logger in trainer.loggers:
            logger.log_metrics(overall | layers, step=step)
            logger.save()
    return zeros
