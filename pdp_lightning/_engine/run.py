"""One call of `Trainer.fit`: a pruner, kept in step with the Trainer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

import lightning.pytorch as pl
from lightning.pytorch.utilities import rank_zero_warn
from torch.optim import Optimizer

from pdp_lightning._engine import averaging, checkpoints, tables
from pdp_lightning._engine.blocks import Array
from pdp_lightning._engine.checkpoints import State
from pdp_lightning._engine.compatibility import check_optimizers
from pdp_lightning._engine.layers import Inventory, idle_reasons, matching, take_inventory
from pdp_lightning._engine.method import Method
from pdp_lightning._engine.metrics import logging_interval, measure
from pdp_lightning._engine.monitors import Monitors
from pdp_lightning._engine.pruner import Pruner
from pdp_lightning._engine.schedule import Clock, Phases, Plan
from pdp_lightning._engine.settings import Settings, as_patterns
from pdp_lightning._engine.shards import is_sharded, reshard
from pdp_lightning._engine.stepping import Stepper
from pdp_lightning._flips.dashboard import Dashboard, Failures

# Fewer zeros than this in a model are taken for chance, not for earlier pruning.
_PRUNED_BEFORE = 0.05


class Run:
    def __init__(
        self,
        trainer: pl.Trainer,
        settings: Settings,
        make_method: Callable[[Pruner], Method],
        saved: State | None,
    ) -> None:
        check_optimizers(trainer.optimizers)
        self.trainer, self.settings, self._make_method = trainer, settings, make_method
        self.model = trainer.lightning_module
        self._sharded = any(is_sharded(param) for param in self.model.parameters())
        self._reshard()
        self.inventory = _inventory(self.model, settings)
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
            checkpoints.check_layers(saved, self.inventory.candidates)
            self.steps = saved["steps"]
            plan, saved_clock = Plan(**saved["plan"]), Clock(**saved["clock"])
            _compare_lengths(saved_clock, clock, plan)
            if "edited" in saved:
                self.model.load_state_dict(saved["edited"], strict=False)
            self._build(saved_clock, plan, saved)
        self.stepper = Stepper(trainer, self.pruner)
        if self._talkative:
            tables.print_plan(self.pruner, self.inventory, self._idle)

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
        count, size = int(zeros.sum()), int(pruner.sizes.sum())
        if not pruner.at_target:
            self._warn_cut_short("ended", count)
        elif not pruner.settled:
            rank_zero_warn(
                f"Training ended at step {pruner.position:,}, at the target sparsity but before "
                f"annealing ends at step {pruner.plan.anneal_end:,}. Rounding a warm mask can "
                "cost much accuracy. Resume from a checkpoint to finish."
            )
        elif self.settings.targeted and count != pruner.allocation.requested:
            why = (
                "some kept weights are zero of themselves"
                if count > pruner.target
                else "every layer keeps at least one weight"
            )
            rank_zero_warn(
                f"The model has {count:,} zeros in {size:,} prunable weights ({count / size:.2%}), "
                f"not the {pruner.allocation.requested:,} asked for: {why}."
            )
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
            self._warn_cut_short("was interrupted", int(self.pruner.pruned.sum()))

    def close(self) -> None:
        self.stepper.close()
        self.monitors.release()

    def state(self) -> State:
        record = {"record": self.dashboard.state()} if self.dashboard else {}
        state = self.pruner.state() | {"steps": self.steps} | record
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
        layers = [layer for layer in candidates if layer not in self._idle]
        if not layers:
            reasons = list((self._idle | self.inventory.skipped).items())[:8]
            found = "; ".join(f"{layer.name} ({reason})" for layer, reason in reasons)
            raise ValueError(
                f"There is nothing to prune. Skipped: {found or 'no weight matrices at all'}. "
                "Unfreeze a layer, loosen `exclude`, or name the weights to prune in `include`."
            )
        pruner = Pruner(self.settings, self._make_method, layers, optimizers, clock, plan)
        if self.dashboard:
            self.dashboard.attach(pruner)
        if isinstance(start, int):
            _warn_if_pruned_before(pruner)
            pruner.begin(start)
        else:
            pruner.load(start)
        self.pruner = pruner
        if self.dashboard:
            self.dashboard.start()

    def _warn_cut_short(self, event: str, zeros: int) -> None:
        pruner, size = self.pruner, self.pruner.sizes.sum()
        rank_zero_warn(
            f"Training {event} at step {pruner.position:,} with the model at {zeros / size:.2%} "
            f"sparsity, short of the {pruner.target / size:.2%} due at step "
            f"{pruner.plan.ramp_end:,}. Resume from a checkpoint to finish pruning."
        )


def _inventory(model: pl.LightningModule, settings: Settings) -> Inventory:
    include = None if settings.include is None else as_patterns(settings.include)
    inventory = take_inventory(model, include, as_patterns(settings.exclude))
    if isinstance(settings.allocation, Mapping):
        candidates = inventory.candidates
        named = {
            x for glob in settings.allocation for x in matching(candidates, glob, "allocation")
        }
        if settings.sparsity is None:
            inventory.candidates = [layer for layer in candidates if layer in named]
            inventory.skipped |= {x: "not in `allocation`" for x in candidates if x not in named}
    return inventory


def _compare_lengths(saved: Clock, now: Clock, plan: Plan) -> None:
    """A resumed run keeps its saved plan, so it has to be long enough for it."""
    if (saved.epochs, saved.max_steps) == (now.epochs, now.max_steps):
        return
    end = replace(now, per_epoch=saved.per_epoch).total
    if end is not None and end < plan.ramp_end:
        raise ValueError(
            f"The saved run had {saved.total} steps and reaches its target at step "
            f"{plan.ramp_end}, but this one ends at step {end}. Restore max_epochs and max_steps."
        )
    rank_zero_warn(
        f"The saved run had {saved.total} steps, and this one has {end}. Pruning keeps the saved "
        f"schedule, which reaches the target at step {plan.ramp_end}."
    )


def _warn_if_pruned_before(pruner: Pruner) -> None:
    if pruner.settings.keep_zeros:
        return
    zeros, sizes = pruner.zeros(), pruner.sizes
    share = zeros[zeros < sizes].sum() / sizes.sum()
    if share >= _PRUNED_BEFORE:
        rank_zero_warn(
            f"{share:.1%} of the prunable weights are zero already, and may now regrow. "
            "Pass keep_zeros=True to hold them at zero."
        )
