"""Callbacks with which the harness measures a run, from outside the method."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor

from pdp_lightning._hosts.callback import PruningCallback
from pdp_lightning._weights.layers import Layer
from pdp_lightning._weights.shards import local
from pdp_lightning.experiments.errors import SetupError

CHECKPOINT_SECONDS = 300


def read_metric(metrics: dict[str, Any], name: str, step: str) -> float:
    if name not in metrics:
        raise SetupError(
            f"The task's {step} does not log {name!r}, but {sorted(metrics) or 'nothing'}. "
            f"Correct Task's {'test_' if step == 'test_step' else ''}metric, or log it."
        )
    return float(metrics[name])


class MetricCheck(pl.Callback):
    """Finds a misnamed metric before the training, not after it."""

    def __init__(self, metric: str) -> None:
        self._metric = metric

    def on_sanity_check_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        read_metric(trainer.callback_metrics, self._metric, "validation_step")

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not trainer.enable_validation:
            raise SetupError("The task needs a validation_step and validation data.")


class Resumable(pl.Callback):
    """Times a run, and saves a long one at the end of an epoch so that it can go on from there."""

    def __init__(self, path: Path, seed: int) -> None:
        self._path, self._seed = path, seed
        self.seconds = 0.0

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._counted = time.perf_counter()

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if batch_idx == 0:  # Lightning's checkpoints lack the random state, which dropout needs.
            torch.manual_seed(hash((self._seed, trainer.current_epoch, trainer.global_rank)))

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        due = time.perf_counter() - self._counted >= CHECKPOINT_SECONDS
        last = trainer.current_epoch + 1 == trainer.max_epochs or trainer.should_stop
        if (
            trainer.strategy.broadcast(due)
            and not last
            and trainer.global_step != trainer.max_steps
        ):
            self._count()
            trainer.save_checkpoint(self._path)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._count()

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seconds = state_dict["seconds"]

    def _count(self) -> None:
        earlier, self._counted = self._counted, time.perf_counter()
        self.seconds += self._counted - earlier


class EngineProbe(pl.Callback):
    """What only the engine knows: regrowth over the run, and the last soft weights."""

    def __init__(self, pruning: PruningCallback) -> None:
        self._pruning = pruning
        self._totals = [0] * 10
        self._soft: dict[Layer, Tensor] = {}

    @property
    def regrown_by_tenth(self) -> list[int]:
        return [b - a for a, b in zip([0, *self._totals], self._totals, strict=False)]

    @property
    def has_soft_weights(self) -> bool:
        return bool(self._soft)

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        assert self._pruning._fit is not None
        engine = self._pruning._fit.engine
        tenth = min(9, 10 * max(engine.position - 1, 0) // (engine.clock.total or 1))
        self._totals[tenth:] = [int(engine.regrown.sum())] * (10 - tenth)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        assert self._pruning._fit is not None
        engine = self._pruning._fit.engine
        if engine.method.is_soft:
            engine.show_effective()
            masked = engine.storage.layers
            self._soft = {layer: local(layer.param).cpu().clone() for layer in masked}
            engine.show_hard()

    @contextmanager
    def soft_weights(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def state_dict(self) -> dict[str, Any]:
        return {"regrown": self._totals}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._totals = state_dict["regrown"]

    def _swap(self) -> None:
        for layer, other in self._soft.items():
            self._soft[layer] = local(layer.param).cpu().clone()
            local(layer.param).copy_(other)
