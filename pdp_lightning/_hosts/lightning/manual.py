"""Manual optimization. Lightning has no hook after such a step, and none for a raw optimizer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from pdp_lightning._core.run import Run


class ManualSteps:
    """Under automatic optimization it does nothing."""

    def __init__(
        self, trainer: pl.Trainer, run: Run, start_step: Callable[[Optimizer], None]
    ) -> None:
        self._trainer, self._run, self._start_step = trainer, run, start_step
        self._is_manual = not trainer.lightning_module.automatic_optimization
        self._hooked: list[Optimizer] = []
        self._handles: list[RemovableHandle] = []
        self._unseen_steps = 0

    def follow_optimizers(self) -> None:
        if self._is_manual and self._trainer.optimizers != self._hooked:
            self.unhook()
            self._hooked = list(self._trainer.optimizers)
            for optimizer in self._hooked:
                self._handles.append(optimizer.register_step_pre_hook(self._before_step))
                self._handles.append(optimizer.register_step_post_hook(self._after_step))

    def unhook(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def check_for_unseen_steps(self) -> None:
        if self._is_manual and self._run.was_stepped_by_hand():
            self._unseen_steps += 1
        if self._unseen_steps > 1:  # Once could be an initialization from the first batch.
            raise RuntimeError(
                "training_step changes the weights without calling step() on an optimizer from "
                "configure_optimizers, so they would never be pruned. Update them through step()."
            )

    @torch.compiler.disable
    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")

        def then_convert() -> Any:
            loss = None if closure is None else closure()
            if not self._run.awaits_optimizer:
                self._start_step(optimizer)
            return loss

        if closure is None:
            then_convert()
            return None
        return args[:1], kwargs | {"closure": then_convert}

    @torch.compiler.disable
    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._run.between_optimizers()
