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
    """Times a run, and saves a long one every few minutes, so that it can go on from there."""

    def __init__(self, path: Path, seed: int) -> None:
        self._path, self._seed = path, seed
        self.seconds = 0.0
        self._random: Tensor | None = None

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._counted = time.perf_counter()

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if batch_idx == 0:  # Lightning's checkpoints lack the random state, which dropout needs.
            torch.manual_seed(hash((self._seed, trainer.current_epoch, trainer.global_rank)))
        elif self._random is not None and trainer.is_global_zero:
            torch.set_rng_state(self._random.cpu())
        self._random = None

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # Ranks agree on the time only now and then, as that makes them wait for each other.
        period = trainer.accumulate_grad_batches * (1 if trainer.world_size == 1 else 50)
        if (batch_idx + 1) % period == 0 and not trainer.is_last_batch:
            self._save_if_due(trainer)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.current_epoch + 1 != trainer.max_epochs:
            self._save_if_due(trainer)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._count()

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.seconds, "random": torch.get_rng_state()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seconds, self._random = state_dict["seconds"], state_dict.get("random")

    def _save_if_due(self, trainer: pl.Trainer) -> None:
        due = trainer.strategy.broadcast(time.perf_counter() - self._counted >= CHECKPOINT_SECONDS)
        if not due or trainer.should_stop or trainer.global_step == trainer.max_steps:
            return
        self._count()
        partial = self._path.with_suffix(".partial")  # A full disk must spare the last good one.
        try:
            trainer.save_checkpoint(partial)
            if trainer.is_global_zero:
                partial.replace(self._path)
        finally:
            if trainer.is_global_zero:
                partial.unlink(missing_ok=True)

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
