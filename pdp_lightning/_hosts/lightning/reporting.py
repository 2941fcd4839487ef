"""What goes to a Trainer's loggers, and when. No failure to log ends the training."""

from __future__ import annotations

import math
import time
from pathlib import Path

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.loggers.logger import DummyLogger

from pdp_lightning._core.run import Run
from pdp_lightning._hosts.lightning.media import publish, shows_pictures
from pdp_lightning._hosts.lightning.packages import is_a
from pdp_lightning._warn import Failures

# W&B advises at most 100,000 points in a series.
MOST_POINTS = 50_000
SECONDS_BETWEEN_PICTURES = 120
_PICTURES_PER_RUN = 20


class Reporter:
    def __init__(self, trainer: pl.Trainer) -> None:
        self.steps = trainer.global_step
        """The loggers' step axis: optimizer steps, or batches under manual optimization."""
        self._trainer, self._failures = trainer, Failures()
        self._loggers = [x for x in trainer.loggers if not is_a(x, DummyLogger)]
        self._drawn_at, self._drawn_position = time.monotonic(), 0

    def end_step(self, run: Run, is_recorded: bool) -> None:
        self.steps += 1
        position, total = run.position, run.clock.expected
        interval = self._trainer.log_every_n_steps  # type: ignore[attr-defined]
        if interval:
            interval *= max(1, math.ceil((total or self.steps) / interval / MOST_POINTS))
        if interval and self.steps % interval == 0:
            self.log(run, self.steps - 1)
        if is_recorded:
            self.note_metrics(run, validated=False)
            spacing = total / _PICTURES_PER_RUN if total else self._drawn_position / 4
            waited = time.monotonic() - self._drawn_at >= SECONDS_BETWEEN_PICTURES
            if waited and position - self._drawn_position >= spacing:
                self.draw(run, self.steps - 1)
                self._drawn_at, self._drawn_position = time.monotonic(), position

    def log(self, run: Run, step: int) -> None:
        metrics = run.metrics(by_layer=bool(self._trainer.loggers))
        self._trainer.callback_metrics.update(
            (name, torch.tensor(value, dtype=torch.float64))
            for name, value in metrics.items()
            if not name.startswith("pruning/layer_")
        )
        # LightningModule.log would round counts to float32, and is slow for many keys.
        for logger in self._trainer.loggers:
            with self._failures.surviving(f"log the pruning metrics to {type(logger).__name__}"):
                logger.log_metrics(metrics, step=step)
                logger.save()

    def draw(self, run: Run, step: int) -> None:
        if self._trainer.is_global_zero and any(map(shows_pictures, self._loggers)):
            with self._failures.surviving("log the pruning pictures"):
                if record := run.record():
                    publish(record, self._loggers, step)

    def note_metrics(self, run: Run, validated: bool) -> None:
        with self._failures.surviving("record the model's metrics"):
            run.note_scores(self._trainer.callback_metrics, validated)

    def run_name(self) -> str:
        names = (x.experiment.name for x in self._loggers if is_a(x, WandbLogger))
        return next(names, None) or ""

    def folder(self, record: bool | str | Path) -> str | None:
        """Where the flip record goes."""
        if record is not True:
            return str(record)
        if not self._loggers:
            return None
        logger = self._loggers[0]
        root = logger.save_dir or self._trainer.default_root_dir
        return str(logger.log_dir or f"{root}/{logger.name}/{logger.version}")
