"""One call of `Trainer.fit`: a `Pruner` that takes its clock from the Trainer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from pdp_lightning._channels.ties import Wiring
from pdp_lightning._core import warnings
from pdp_lightning._core.optimizers import repeated_closure
from pdp_lightning._core.pruner import Pruner
from pdp_lightning._engine.engine import Engine
from pdp_lightning._engine.state import State
from pdp_lightning._engine.swapping import View
from pdp_lightning._hosts import averaging, clock
from pdp_lightning._hosts.monitors import Monitors
from pdp_lightning._hosts.reporting import Reporter
from pdp_lightning._methods.method import Method
from pdp_lightning._methods.schedule import Plan
from pdp_lightning._warn import warn


class Fit(Pruner):
    def __init__(
        self,
        trainer: pl.Trainer,
        method: Method,
        record: bool | str | Path,
        soft_validation: bool,
        saved: State | None,
        wiring: Wiring | None,
    ) -> None:
        self._trainer, self._soft_validation = trainer, soft_validation and method.is_soft
        model, replicated = trainer.lightning_module, trainer.world_size > 1
        self._set_up(model, trainer.optimizers, method, clock.clock_of(trainer), replicated)
        self._manual = not model.automatic_optimization
        self._monitors, self._averaged = Monitors(trainer), averaging.is_averaged(trainer)
        self._reporter = Reporter(trainer, saved["steps"] if saved else trainer.global_step)
        self._folder = partial(self._reporter.folder, record) if record else None
        self._roster.agree_on(wiring)
        self._evaluating = self._has_stepped = False
        self._unseen_steps = 0

        if saved:
            self._resume(saved)
        elif self._begin(clock.origin(self._clock, trainer)).thresholds.any():
            self._monitors.start_ranking_checkpoints()  # It was pruned at one stroke.
        if self._keeper:
            self._keeper.name = self._reporter.run_name
        self._handles: list[RemovableHandle] = []
        self._hook_optimizers()
        if self._prints_plan:
            soft, hard = ": they are those of the soft mask", ", and can dip deeply"
            self._print_plan(
                soft if self._soft_validation else f"{hard}, unless soft_validation=True"
            )

    @property
    def engine(self) -> Engine:
        return self._started()

    def start_batch(self) -> None:
        self._has_stepped, self._stepped = False, []
        if self._trainer.optimizers != self._optimizers:
            self._adopt(self._trainer.optimizers)
            self._hook_optimizers()
            self._reshard()
            self._regroup()
        if self._averaged and averaging.is_recalibrating(self._trainer):
            self._training = False
            self._mask_swapped_weights(undoable=False)
        else:
            self.before_forward()

    @torch.compiler.disable
    def start_step(self, optimizer: Optimizer) -> None:
        if not self._training:
            return
        if self._converted is not None:
            raise repeated_closure(optimizer)
        scaler, scale = getattr(self._trainer.precision_plugin, "scaler", None), None
        if scaler is not None and scaler.is_enabled():
            # Lightning has unscaled the gradients, unless the optimizer will.
            is_fused = getattr(optimizer, "_step_supports_amp_scaling", False)
            scale = scaler.get_scale() if is_fused else 1.0
        if self._trainer.optimizers != self._hooked:  # They were rebuilt inside this batch.
            self._hook_optimizers()
        self._has_stepped = True
        self._convert(optimizer, scale)

    def end_batch(self, batch_idx: int) -> None:
        engine, monitors = self.engine, self._monitors
        was_comparable, was_settled = self._is_comparable, engine.settled
        if self._has_stepped:
            engine = self._advance(clock.position(engine.clock, self._trainer, batch_idx + 1))
        else:
            self._check_for_unseen_steps()
            self.rest()
        if not self._is_comparable:
            monitors.demote_checkpoints()
        elif not was_comparable:
            monitors.start_ranking_checkpoints()
        if not was_settled:
            monitors.hold_stopping()
        if engine.settled:
            monitors.release()
        if self._has_stepped or self._manual:
            self._reporter.end_step(engine, self._roster.inventory, self._keeper)
        self._training = False

    def rest(self) -> None:
        """Show the hard weights, also after a batch that Lightning left before its end."""
        self._reshard()
        self.engine.show_hard()

    def start_evaluation(self) -> None:
        if not self._evaluating:
            self._evaluating, engine = True, self.engine
            self._mask_swapped_weights(undoable=True)
            # Weights that were swapped in, such as an average, have no soft mask of their own.
            if self._soft_validation and not (engine.settled or self._has_swapped_weights()):
                engine.show_effective()

    def end_evaluation(self) -> None:
        self._evaluating = False
        self.rest()
        self.engine.swapper.unmask_edits()

    def note_scores(self) -> None:
        if self._keeper:
            self._reporter.note_metrics(self._keeper, validated=True)

    def finish(self) -> None:
        self._training = False
        self._mask_swapped_weights(undoable=False)
        self._reporter.log(self.engine, self._roster.inventory, self._reporter.steps)
        zeros = self.engine.storage.zeros()  # All ranks count, and one prints.
        if self._prints_plan:
            self._print_result(zeros)
        super().finish()
        if self._keeper:
            self._reporter.draw(self._keeper, self._reporter.steps)
        for metric in self._monitors.without_best():
            warn(
                f"ModelCheckpoint(monitor={metric!r}) saved nothing after the target sparsity was "
                "reached, so it has no best model. Validate more often, or shorten the ramp."
            )

    def abort(self) -> None:
        self._recover()
        if self._keeper:
            self._keeper.abort()
        if not self.engine.at_target:
            warnings.warn_cut_short(self.engine, "was interrupted", int(self.engine.pruned.sum()))

    def close(self) -> None:
        self._unhook_optimizers()
        self._roster.stop_watching()
        self._monitors.release()

    def state(self) -> State:
        """Unlike `state_dict`, this talks to no other rank."""
        return self._state()

    def _state(self) -> State:
        return super()._state() | {"steps": self._reporter.steps}

    def _plan(self, origin: int) -> Plan:
        if self._trainer.fast_dev_run and self._method.targeted:  # type: ignore[attr-defined]
            phases = replace(self._method.phases(), warmup=None, ramp=None, anneal=None)
            return phases.plan(self._clock, origin)
        return super()._plan(origin)

    @property
    def _is_comparable(self) -> bool:
        """Whether a validation score now is that of a model at the target."""
        return self.engine.settled if self._soft_validation else self.engine.at_target

    @property
    def _prints_plan(self) -> bool:
        bar = self._trainer.progress_bar_callback
        return self._trainer.is_global_zero and bar is not None and getattr(bar, "is_enabled", True)

    def _check_for_unseen_steps(self) -> None:
        """Accumulation leaves gradients behind, and a skipped batch leaves the weights alone."""
        if not (self._manual and self._training and self._roster.on_trial):
            return
        grads = (layer.param.grad for layer in self.engine.layers)
        if self._has_swapped_weights() and not any(g is not None and g.any() for g in grads):
            self._unseen_steps += 1
        if self._unseen_steps > 1:  # Once could be an initialization from the first batch.
            raise RuntimeError(
                "training_step changes the weights without calling step() on an optimizer from "
                "configure_optimizers, so they would never be pruned. Update them through step()."
            )

    def _hook_optimizers(self) -> None:
        """Lightning has no hook after a manual step, and none at all for a raw optimizer's."""
        self._unhook_optimizers()
        self._hooked = list(self._trainer.optimizers)
        for optimizer in self._hooked if self._manual else ():
            self._handles.append(optimizer.register_step_pre_hook(self._before_manual_step))
            self._handles.append(optimizer.register_step_post_hook(self._after_manual_step))

    def _unhook_optimizers(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _has_swapped_weights(self) -> bool:
        engine = self.engine
        edited = torch.tensor(len(engine.swapper.edited(engine.storage.blocks)))
        return bool(engine.shards.add(edited))

    def _mask_swapped_weights(self, undoable: bool) -> None:
        """An average needs the mask. The best epoch's weights, restored, have one of their own."""
        self.rest()
        if not self.engine.is_pruned():
            self.engine.swapper.mask_edits(refill=self._averaged, undoable=undoable)

    @torch.compiler.disable
    def _before_manual_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")

        def then_convert() -> Any:
            loss = None if closure is None else closure()
            if self._converted is None:
                self.start_step(optimizer)
            return loss

        if closure is None:
            then_convert()
            return None
        return args[:1], kwargs | {"closure": then_convert}

    @torch.compiler.disable
    def _after_manual_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        """The rest of `training_step` needs effective weights again.

        The thresholds wait: moving them would change weights that a live graph still refers to.
        """
        self.engine.swapper.show(View.EFFECTIVE, self._converted or [])
        self._converted = None
