"""Lightning's weight averaging. An average of sparse models is less sparse than each of them."""

from __future__ import annotations

import lightning.pytorch as pl
from lightning.pytorch import callbacks
from lightning.pytorch.callbacks import StochasticWeightAveraging

from pdp_lightning._hosts.lightning.packages import is_a

# WeightAveraging arrived in Lightning 2.6.
_AVERAGERS = (StochasticWeightAveraging, getattr(callbacks, "WeightAveraging", None))


def is_averaged(trainer: pl.Trainer) -> bool:
    return any(is_a(c, kind) for c in all_callbacks(trainer) for kind in _AVERAGERS if kind)


def recalibration_epochs(trainer: pl.Trainer) -> int:
    """How many epochs SWA has added to the run, to refresh BatchNorm without training."""
    first = _first_idle_epoch(trainer)
    return 0 if first is None else max(0, (trainer.max_epochs or 0) - first)


def is_recalibrating(trainer: pl.Trainer) -> bool:
    first = _first_idle_epoch(trainer)
    return first is not None and trainer.current_epoch >= first


def all_callbacks(trainer: pl.Trainer) -> list[pl.Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]


def _first_idle_epoch(trainer: pl.Trainer) -> int | None:
    for callback in all_callbacks(trainer):
        if is_a(callback, StochasticWeightAveraging) and trainer.max_epochs != -1:
            return int(callback.swa_end) + 1
    return None
