"""Keeps checkpoints, early stopping and ReduceLROnPlateau from judging provisional scores."""

from __future__ import annotations

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import Tensor

from pdp_lightning._core.optimizers import hold_plateau
from pdp_lightning._hosts.packages import is_a


class Monitors:
    def __init__(self, trainer: pl.Trainer) -> None:
        callbacks = trainer.checkpoint_callbacks
        self._savers = [c for c in callbacks if is_a(c, ModelCheckpoint) and c.monitor]
        self._stoppers = list(trainer.early_stopping_callbacks)
        self._trainer = trainer
        self._limits: dict[EarlyStopping, tuple[float | None, float | None]] = {}

    def demote_checkpoints(self) -> None:
        """Discard their scores. Checkpoints go on being saved, each replacing the oldest."""
        for saver in self._savers:
            worst = saver.kth_value = _worst(saver.mode)
            if saver.best_k_models:
                saver.best_k_models = dict.fromkeys(saver.best_k_models, worst)
                saver.kth_best_model_path = next(iter(saver.best_k_models))
                saver.best_model_score = worst

    def start_ranking_checkpoints(self) -> None:
        self.demote_checkpoints()
        for saver in self._savers:
            saver.best_model_path, saver.best_model_score = "", None

    def hold_stopping(self) -> None:
        """Until `release`, there is no plateau, and only NaN or infinity stops the run."""
        for config in self._trainer.lr_scheduler_configs:
            hold_plateau(config.scheduler)
        for stopper in self._stoppers:
            stopper.best_score, stopper.wait_count = _worst(stopper.mode), 0
            limits = stopper.stopping_threshold, stopper.divergence_threshold
            self._limits.setdefault(stopper, limits)
            stopper.stopping_threshold = stopper.divergence_threshold = None

    def release(self) -> None:
        while self._limits:
            stopper, limits = self._limits.popitem()
            stopper.stopping_threshold, stopper.divergence_threshold = limits

    def without_best(self) -> list[str]:
        """The monitored metrics that were checkpointed only before the target was reached."""
        return [str(s.monitor) for s in self._savers if s.best_k_models and not s.best_model_path]


def _worst(mode: str) -> Tensor:
    """Not infinity, which loggers cannot write into a checkpoint's JSON metadata."""
    limits = torch.finfo(torch.float32)
    return torch.tensor(limits.max if mode == "min" else limits.min)
