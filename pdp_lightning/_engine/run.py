"""One call of `Trainer.fit`: a pruner, kept in step with the Trainer."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_warn
from torch.optim import Optimizer

from pdp_lightning._channels.ties import Wiring
from pdp_lightning._engine import averaging, checkpoints, notices, tables
from pdp_lightning._engine.blocks import Array
from pdp_lightning._engine.checkpoints import State
from pdp_lightning._engine.compatibility import check_optimizers
from pdp_lightning._engine.layers import Inventory, Layer, idle_reasons, matching, take_inventory
from pdp_lightning._engine.method import Method
from pdp_lightning._engine.metrics import logging_interval, measure
from pdp_lightning._engine.monitors import Monitors
from pdp_lightning._engine.pruner import Pruner
from pdp_lightning._engine.schedule import Clock, Phases, Plan
from pdp_lightning._engine.settings import Settings, as_selectors
from pdp_lightning._engine.shards import is_sharded, reshard
from pdp_lightning._engine.stepping import Stepper
from pdp_lightning._flips.dashboard import Dashboard, Failures
from pdp_lightning._patterns.scope import Scope
from pdp_lightning._patterns.spec import NOfM, Tile


class Run:
    def __init__(
        self,
        trainer: pl.Trainer,
        settings: Settings,
        make_method: Callable[[Pruner], Method],
        saved: State | None,
        wiring: Wiring | None,
    ) -> None:
        check_optimizers(trainer.optimizers)
        self.trainer, self.settings, self._make_method = trainer, settings, make_method
        self.model = trainer.lightning_module
        self._sharded = any(is_sharded(param) for param in self.model.parameters())
        self._reshard()
        self.inventory = _inventory(self.model, settings)
        self._wiring = Wiring.restored(saved["wiring"]) if saved and "wiring" in saved else wiring
        self._unfit: dict[Layer, str] = {}
        self.monitors = Monitors(trainer)
        self.averaged = averaging.is_averaged(trainer)
        self._training_batch = self._evaluating = False
        self._failures = Failures()
        self.dashboard = None
        if settings.record:
            flips = saved.get("record") if saved else None
            self.dashboard = Dashboard(trainer, settings.record, self.inventory.candidates, flips)

        clock = Clock.of(trainer, averaging.recalibration_epochs(trainer))
        if saved is None:
            self.steps = trainer.global_step
            """The loggers' step axis: optimizer steps, or batches under manual optimization."""
            origin = self._origin(clock)
            trial = trainer.fast_dev_run  # type: ignore[attr-defined]
            phases = Phases() if trial else settings.phases
            plan = phases.plan(clock, origin) if settings.targeted else Plan(0, 0, 0)
            self._build(clock, plan, origin)
            if self.pruner.thresholds.any():  # Pruned at one stroke.
                self.monitors.start_ranking_checkpoints()
        else:
            checkpoints.check_settings(saved, settings)
            checkpoints.check_layers(saved, self.inventory.candidates + self.inventory.vectors)
            self.steps = saved["steps"]
            plan, saved_clock = Plan(**saved["plan"]), Clock(**saved["clock"])
            notices.compare_lengths(saved_clock, clock, plan)
            if "edited" in saved:
                self.model.load_state_dict(saved["edited"], strict=False)
            self._build(saved_clock, plan, saved)
        self.stepper = Stepper(trainer, self.pruner)
        if self._talkative:
            tables.print_plan(self.pruner, self.inventory, self._idle | self._unfit)

    def start_batch(self) -> None:
        self._reshard()
        self._training_batch = not (self.averaged and averaging.is_recalibrating(self.trainer))
        if not self._training_batch:
            self._mask_swapped_weights(undoable=False)
            return
        if self._idle and len(idle_reasons(self._idle, self.trainer.optimizers)) < len(self._idle):
            self.rest()
            self.stepper.close()
            if self.dashboard:
                self.dashboard.update()
            self._build(self.pruner.clock, self.pruner.plan, self.state())
            self.stepper = Stepper(self.trainer, self.pruner)
        self.stepper.start_batch()
        self.pruner.show_effective()

    def end_batch(self, batch_idx: int) -> None:
        self._reshard()
        pruner = self.pruner
        was_at_target, was_settled = pruner.at_target, pruner.settled
        stepped = self._training_batch and self.stepper.stepped
        self._training_batch = False
        if stepped:
            pruner.advance(pruner.clock.read(self.trainer, batch_idx + 1))
        else:
            pruner.show_hard()

        if not pruner.at_target:
            self.monitors.demote_checkpoints()
        elif not was_at_target:
            self.monitors.start_ranking_checkpoints()
        if not was_settled:
            self.monitors.hold_stopping()
        if pruner.settled:
            self.monitors.release()
        if stepped or not self.model.automatic_optimization:
            self.steps += 1
            interval = logging_interval(self.trainer, pruner)
            if interval and self.steps % interval == 0:
                self._log(self.steps - 1)
            if self.dashboard:
                self.dashboard.end_step(self.steps - 1)

    def before_step(self, optimizer: Optimizer) -> None:
        if self._training_batch:
            self.stepper.before_step(optimizer)

    def rest(self) -> None:
        """Show the hard weights, also after a batch that Lightning left before its end."""
        self._reshard()
        self.pruner.show_hard()

    def start_evaluation(self) -> None:
        if not self._evaluating:
            self._evaluating = True
            self._mask_swapped_weights(undoable=True)

    def end_evaluation(self) -> None:
        self._evaluating = False
        self._reshard()
        self.pruner.views.unmask_edits()

    def finish(self) -> None:
        self._mask_swapped_weights(undoable=False)
        pruner = self.pruner
        zeros = self._log(self.steps)
        if self._talkative:
            tables.print_result(pruner, self.inventory, zeros)
        if self.dashboard:
            self.dashboard.finish(self.steps)
        notices.warn_if_off_target(pruner, int(zeros.sum()))
        for metric in self.monitors.without_best():
            rank_zero_warn(
                f"ModelCheckpoint(monitor={metric!r}) saved nothing after the target sparsity was "
                "reached, so it has no best model. Validate more often, or shorten the ramp."
            )

    def abort(self) -> None:
        self._reshard()
        self.pruner.recover()
        if self.dashboard:
            self.dashboard.abort()
        if not self.pruner.at_target:
            notices.warn_cut_short(self.pruner, "was interrupted", int(self.pruner.pruned.sum()))

    def close(self) -> None:
        self.stepper.close()
        self.monitors.release()

    def state(self) -> State:
        record = {"record": self.dashboard.state()} if self.dashboard else {}
        state = self.pruner.state() | {"steps": self.steps} | record
        if self._wiring:
            state["wiring"] = self._wiring.state()
        return checkpoints.stamped(state, self.settings)

    @property
    def _talkative(self) -> bool:
        bar = self.trainer.progress_bar_callback
        return self.trainer.is_global_zero and bar is not None and getattr(bar, "is_enabled", True)

    def _log(self, step: int) -> Array:
        zeros, metrics = measure(self.trainer, self.pruner)
        # LightningModule.log would round counts to float32, and is slow for many keys.
        for logger in self.trainer.loggers:
            with self._failures.surviving(f"log the pruning metrics to {type(logger).__name__}"):
                logger.log_metrics(metrics, step=step)
                logger.save()
        return zeros

    def _reshard(self) -> None:
        if self._sharded:
            reshard(self.model)

    def _mask_swapped_weights(self, undoable: bool) -> None:
        """An average needs the mask. The best epoch's weights, restored, have one of their own."""
        self.rest()
        if not self.pruner.is_pruned():
            self.pruner.views.mask_edits(refill=self.averaged, undoable=undoable)

    def _origin(self, clock: Clock) -> int:
        """Where pruning starts: past 0 if the run resumes from a checkpoint of dense training."""
        if not self.trainer.global_step:
            return 0
        # on_train_start does not say how far into its epoch a resumed run is.
        at_epoch_start = clock.read(self.trainer, 0)
        if not self.model.automatic_optimization:
            return at_epoch_start
        return min(self.trainer.global_step, at_epoch_start + (clock.per_epoch or 0))

    def _build(self, clock: Clock, plan: Plan, start: State | int) -> None:
        """Make a pruner that goes on from a saved state, or begins at a position."""
        candidates, optimizers = self.inventory.candidates, self.trainer.optimizers
        known = {} if isinstance(start, int) else start["layers"]
        self._idle = idle_reasons((c for c in candidates if c.name not in known), optimizers)
        scope = self._scope([layer for layer in candidates if layer not in self._idle])
        if not scope.layers:
            found = notices.listed(scope.unfit | self._idle | self.inventory.skipped)
            raise ValueError(
                f"There is nothing to prune. Skipped: {found or 'no weight matrices at all'}. "
                + ("Choose another pattern. Or: " if scope.unfit else "")
                + "Unfreeze a layer, loosen `exclude`, or name the weights to prune in `include`."
            )
        news = {
            x: why
            for x, why in scope.unfit.items()
            if x not in self._unfit and why != Wiring.OUTPUTS
        }
        in_plan = self._talkative and not hasattr(self, "pruner")
        if news and not in_plan:
            rank_zero_warn(
                f'pattern="{self.settings.pattern}" leaves dense: {notices.listed(news)}.'
            )
        self._unfit = scope.unfit
        pruner = Pruner(self.settings, self._make_method, scope, optimizers, clock, plan)
        if self.dashboard:
            self.dashboard.attach(pruner)
        if isinstance(start, int):
            notices.warn_if_pruned_before(pruner)
            pruner.begin(start)
        else:
            pruner.load(start)
        self.pruner = pruner
        if self.dashboard:
            self.dashboard.start()

    def _scope(self, layers: list[Layer]) -> Scope:
        if isinstance(pattern := self.settings.pattern, NOfM | Tile):
            return Scope.of_shapes(pattern, layers)
        if self._wiring:
            return Scope.of_channels(self._wiring, layers, self.inventory, self.trainer.optimizers)
        return Scope(layers)


def _inventory(model: pl.LightningModule, settings: Settings) -> Inventory:
    include = None if settings.include is None else as_selectors(settings.include)
    inventory = take_inventory(model, include, as_selectors(settings.exclude))
    if isinstance(settings.allocation, Mapping):
        candidates = inventory.candidates
        named = {
            x for glob in settings.allocation for x in matching(candidates, glob, "allocation")
        }
        if settings.sparsity is None:
            inventory.candidates = [layer for layer in candidates if layer in named]
            inventory.skipped |= {x: "not in `allocation`" for x in candidates if x not in named}
    return inventory
