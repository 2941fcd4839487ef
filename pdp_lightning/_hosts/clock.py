"""A Trainer's progress as a position on the run's clock.

In an ordinary run that is `global_step`. That alone would not do: it counts each of several
optimizers, and an epoch's share of it changes with manual optimization or accumulation.
"""

from __future__ import annotations

import math

import lightning.pytorch as pl

from pdp_lightning._hosts.averaging import recalibration_epochs
from pdp_lightning._methods.schedule import Clock


def clock_of(trainer: pl.Trainer) -> Clock:
    epochs = trainer.max_epochs or -1
    return Clock(
        per_epoch=_steps_per_epoch(trainer),
        epochs=epochs - recalibration_epochs(trainer) if epochs > 0 else None,
        max_steps=trainer.max_steps if trainer.max_steps > 0 else None,
    )


def position(clock: Clock, trainer: pl.Trainer, batches_done: int) -> int:
    """After `batches_done` batches of the current epoch."""
    total, per_epoch_now = clock.total, _steps_per_epoch(trainer)
    if not (total and clock.epochs and clock.per_epoch and per_epoch_now):
        return trainer.global_step
    steps_done = math.ceil(batches_done / trainer.accumulate_grad_batches)
    done = trainer.current_epoch * per_epoch_now + steps_done
    by_steps = trainer.global_step * total // clock.max_steps if clock.max_steps else 0
    return max(done * total // (clock.epochs * per_epoch_now), by_steps)


def origin(clock: Clock, trainer: pl.Trainer) -> int:
    """Where pruning starts: past 0 if the run resumes from a checkpoint of dense training."""
    if not trainer.global_step:
        return 0
    # on_train_start does not say how far into its epoch a resumed run is.
    at_epoch_start = position(clock, trainer, 0)
    if not trainer.lightning_module.automatic_optimization:
        return at_epoch_start
    return min(trainer.global_step, at_epoch_start + (clock.per_epoch or 0))


def _steps_per_epoch(trainer: pl.Trainer) -> int | None:
    batches = trainer.num_training_batches
    if math.isinf(batches):
        if not isinstance(trainer.limit_train_batches, int):
            return None
        batches = trainer.limit_train_batches
    return math.ceil(batches / trainer.accumulate_grad_batches)
