"""One call of `Trainer.fit`, as calls of a `Run`."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch.optim import Optimizer

from pdp_lightning._core.host import Host
from pdp_lightning._core.optimizers import repeated_closure
from pdp_lightning._core.run import Run
from pdp_lightning._engine.state import State
from pdp_lightning._hosts.lightning import averaging, clock
from pdp_lightning._hosts.lightning.manual import ManualSteps
from pdp_lightning._hosts.lightning.monitors import LightningMonitors
from pdp_lightning._hosts.lightning.reporting import Reporter
from pdp_lightning._hosts.lightning.step_copy import step_copy
from pdp_lightning._hosts.lightning.stops import Stops
from pdp_lightning._methods.method import Method


class Fit:
    def __init__(
        self,
        trainer: pl.Trainer,
        method: Method,
        record: bool | str | Path,
        soft_validation: bool,
        example: object,
    ) -> None:
        self._trainer, self._monitors = trainer, LightningMonitors(trainer)
        self._reporter, bar = Reporter(trainer), trainer.progress_bar_callback
        limits, self._averages = clock.clock_of(trainer), averaging.is_averaged(trainer)
        host = Host(
            limits,
            replicated=trainer.world_size > 1,
            monitors=self._monitors,
            folder=partial(self._reporter.folder, record) if record else None,
            name=self._reporter.run_name,
            example=example,
            time_left=partial(clock.time_left, trainer),
            copy=partial(step_copy, trainer),
            prints=trainer.is_global_zero and bar is not None and getattr(bar, "is_enabled", True),
            soft_validation=soft_validation,
            open_ended=limits.epochs != 1,
            averages=self._averages,
        )
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            method = method.replaced(warmup=None, ramp=None, anneal=None)
        self.run = Run(trainer.lightning_module, trainer.optimizers, method, host)
        self.stops = Stops(trainer, self.run, self._monitors)
        self._manual = ManualSteps(trainer, self.run, self.start_step)
        self._has_stepped = False

    def start(self, saved: State | None) -> None:
        run = self.run
        if saved:
            self._reporter.steps = saved["steps"]
            run.resume(saved)
        else:
            run.trace()
            run.begin(clock.origin(run.clock, self._trainer))
        self.stops.heed(wants_landing=False)

    def start_batch(self, batch: object) -> None:
        self._has_stepped = False
        if self._trainer.optimizers != self.run.optimizers:
            self.run.adopt(self._trainer.optimizers)
        self._manual.follow_optimizers()
        if self._averages and averaging.is_recalibrating(self._trainer):
            self.run.mask_swapped_weights()
        else:
            self.run.before_forward(batch)

    @torch.compiler.disable
    def start_step(self, optimizer: Optimizer) -> None:
        if not self.run.is_training:
            return
        if self.run.awaits_optimizer:
            raise repeated_closure(optimizer)
        scaler, scale = getattr(self._trainer.precision_plugin, "scaler", None), None
        if scaler is not None and scaler.is_enabled():
            # Lightning has unscaled the gradients, unless the optimizer will.
            is_fused = getattr(optimizer, "_step_supports_amp_scaling", False)
            scale = scaler.get_scale() if is_fused else 1.0
        self._manual.follow_optimizers()  # They may have been rebuilt inside this batch.
        self._has_stepped = True
        self.run.before_step(optimizer, scale)

    def end_batch(self, batch_idx: int) -> None:
        run, trainer, is_recorded = self.run, self._trainer, False
        if self._has_stepped:
            is_recorded = run.after_step(clock.position(run.clock, trainer, batch_idx + 1))
        else:
            self._manual.check_for_unseen_steps()
            run.rest()
        if not trainer.enable_validation:
            run.release_monitors()
        if self._has_stepped or not trainer.lightning_module.automatic_optimization:
            self._reporter.end_step(run, is_recorded)

    def end_epoch(self) -> None:
        self.run.rest()  # Lightning may have left a batch before its end.
        if clock.steps_per_epoch(self._trainer) is None and self.run.clock.epochs:
            self.run.measure_epoch(self.run.position // (self._trainer.current_epoch + 1))

    def note_scores(self) -> None:
        self.run.release_monitors()
        self._reporter.note_metrics(self.run, validated=True)

    def finish(self) -> None:
        self.run.finish()
        self._reporter.log(self.run, self._reporter.steps)
        self._reporter.draw(self.run, self._reporter.steps)
        if self.run.is_settled:
            self._monitors.supply_best_checkpoints(self.run.is_monitored)

    def close(self) -> None:
        self._manual.unhook()
        self._monitors.restore_limits()
        self.stops.close()

    def state(self, is_shared: bool = False) -> State:
        """All ranks ask for a shared one together, and it has the flip record up to now."""
        state = self.run.state_dict() if is_shared else self.run.state()
        return state | {"steps": self._reporter.steps}
