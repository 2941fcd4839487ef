"""When a run's record is written and drawn. No failure to do so ends the training."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities import rank_zero_warn

from pdp_lightning._engine.layers import Layer
from pdp_lightning._engine.pruner import Pruner
from pdp_lightning._engine.shards import Shards
from pdp_lightning._flips.advice import advise
from pdp_lightning._flips.publishing import publish, shows_pictures
from pdp_lightning._flips.record import FILES, Record
from pdp_lightning._flips.recorder import Recorder
from pdp_lightning._flips.specimens import rounding_gap

# The share of the training time that writing the record may take.
WRITING_SHARE = 0.01
SECONDS_BETWEEN_PICTURES = 120
_PICTURES_PER_RUN = 20


class Failures:
    """Warns once about each activity that fails."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    @contextmanager
    def surviving(self, activity: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if activity not in self._seen:
                self._seen.add(activity)
                rank_zero_warn(f"Could not {activity}: {type(error).__name__}: {error}")


class Dashboard:
    def __init__(
        self,
        trainer: pl.Trainer,
        where: bool | str | Path,
        candidates: Sequence[Layer],
        saved: Mapping[str, Any] | None,
    ) -> None:
        self._trainer, self._where = trainer, where
        self._loggers = [own for own in trainer.loggers if not isinstance(own, DummyLogger)]
        self._recorder, self._failures = Recorder(candidates, saved), Failures()
        self._next_write, self._drawn_at = 0.0, time.monotonic()
        self._drawn_position = 0

    def attach(self, pruner: Pruner) -> None:
        self._pruner = pruner
        self._recorder.attach(pruner)

    def start(self) -> None:
        self._recorder.start()

    def end_step(self, step: int) -> None:
        if not self._recorder.is_due():
            return
        self.update()
        self.note_metrics(validated=False)
        self._write_if_cheap()
        position, total = self._pruner.position, self._pruner.clock.total
        spacing = total / _PICTURES_PER_RUN if total else self._drawn_position / 4
        waited = time.monotonic() - self._drawn_at >= SECONDS_BETWEEN_PICTURES
        if waited and position - self._drawn_position >= spacing:
            self._draw(None, step)

    def note_metrics(self, validated: bool) -> None:
        with self._failures.surviving("record the model's metrics"):
            self._recorder.note(self._trainer.callback_metrics, validated)

    def update(self) -> None:
        self._recorder.update(self._pruner.shards)

    def save(self) -> None:
        """For a checkpoint. Under FSDP2, all ranks have to call this together."""
        self.update()
        self._write_if_cheap()

    def finish(self, step: int) -> None:
        self.update()
        gap = rounding_gap(self._pruner)
        self._write(gap)
        self._draw(gap, step)
        findings = []
        with self._failures.surviving("review the flip record"):
            findings = advise(self._record(gap)) if self._trainer.is_global_zero else []
        for text in findings:
            rank_zero_warn(text)

    def abort(self) -> None:
        self._recorder.update(Shards())
        self._write(None)

    def state(self) -> dict[str, Any]:
        return self._recorder.state()

    def _write_if_cheap(self) -> None:
        if (start := time.monotonic()) >= self._next_write:
            self._write(None)
            self._next_write = start + (time.monotonic() - start) / WRITING_SHARE

    def _write(self, gap: float | None) -> None:
        with self._failures.surviving("write the flip record"):
            if self._trainer.is_global_zero and (folder := self._folder()):
                self._record(gap).save(folder / FILES.replace("*", self._recorder.id))

    def _draw(self, gap: float | None, step: int) -> None:
        if self._trainer.is_global_zero and any(map(shows_pictures, self._loggers)):
            with self._failures.surviving("log the pruning pictures"):
                publish(self._record(gap), self._loggers, step)
        self._drawn_at, self._drawn_position = time.monotonic(), self._pruner.position

    def _record(self, gap: float | None) -> Record:
        names = (own.experiment.name for own in self._loggers if isinstance(own, WandbLogger))
        return self._recorder.record(next(names, None) or "", gap)

    def _folder(self) -> Path | None:
        if self._where is not True:
            return Path(str(self._where)).expanduser()
        if not self._loggers:
            return None
        logger = self._loggers[0]
        root = logger.save_dir or self._trainer.default_root_dir
        folder = str(logger.log_dir or f"{root}/{logger.name}/{logger.version}")
        if "://" in folder:
            raise ValueError(f"{folder} is not local. Name a folder with record=")
        return Path(folder)
