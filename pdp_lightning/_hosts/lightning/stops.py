"""Puts `trainer.should_stop` off until the mask is finished."""

from __future__ import annotations

import lightning.pytorch as pl

from pdp_lightning._core.run import Run
from pdp_lightning._hosts.lightning.monitors import LightningMonitors


class Stops:
    """Any code may set the flag, also after our last hook. `min_steps` then holds the loop."""

    def __init__(self, trainer: pl.Trainer, run: Run, monitors: LightningMonitors) -> None:
        self._trainer, self._run, self._monitors = trainer, run, monitors
        self._loop = trainer.fit_loop.epoch_loop
        self._min_steps = self._loop.min_steps

    def heed(self, wants_landing: bool) -> None:
        trainer, run = self._trainer, self._run
        if trainer.should_stop and not run.is_settled:
            if self._monitors.have_diverged():
                self.close()
                return
            # A patience rule that ends the dense warm-up asks for the ramp, not for the end.
            is_patience = self._monitors.have_run_out()
            wants_landing |= not (is_patience and run.check_for_stall())
            trainer.should_stop = False
        if wants_landing:
            run.land()
        trainer.should_stop |= run.should_stop
        if run.is_settled:
            self.close()
        else:
            self._loop.min_steps = max(self._min_steps or 0, trainer.global_step + 1)

    def end_epoch(self) -> None:
        """EarlyStopping comes after all our hooks here, and NaN must not start another epoch."""
        if not self._run.is_settled and self._monitors.have_diverged():
            self.close()

    def close(self) -> None:
        self._loop.min_steps = self._min_steps
