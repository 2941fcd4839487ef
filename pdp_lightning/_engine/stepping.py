"""Puts the chain rule between the backward pass and each optimizer step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
import torch
from torch.optim import Optimizer

from pdp_lightning._engine.blocks import Block
from pdp_lightning._engine.compatibility import repeated_closure
from pdp_lightning._engine.pruner import Pruner
from pdp_lightning._engine.shards import local
from pdp_lightning._engine.views import View


class Stepper:
    def __init__(self, trainer: pl.Trainer, pruner: Pruner) -> None:
        self.pruner = pruner
        self.stepped = False
        """Whether any optimizer has had its turn in this batch."""
        self._scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._manual = not trainer.lightning_module.automatic_optimization
        self._converted: list[Block] | None = None
        self._handles = []
        if self._manual:
            # Lightning has no hook after a manual step, and none at all for a raw optimizer's.
            for optimizer in trainer.optimizers:
                self._handles += [
                    optimizer.register_step_pre_hook(self._before_manual_step),
                    optimizer.register_step_post_hook(self._after_manual_step),
                ]

    def start_batch(self) -> None:
        self.stepped, self._converted = False, None

    @torch.compiler.disable
    def before_step(self, optimizer: Optimizer) -> None:
        if self._converted is not None:
            raise repeated_closure(optimizer)
        self.stepped = True
        grad_scale = 1.0
        if self._scaler is not None and self._scaler.is_enabled():
            if self._overflowed(optimizer):
                return  # The scaler skips this step, so nothing may learn from its gradients.
            if getattr(optimizer, "_step_supports_amp_scaling", False):
                grad_scale = self._scaler.get_scale()
        blocks = self.pruner.blocks_of(optimizer) if self._manual else self.pruner.blocks
        self.pruner.backward(optimizer, blocks, grad_scale)
        self._converted = blocks

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _overflowed(self, optimizer: Optimizer) -> bool:
        params = [p for group in optimizer.param_groups for p in group["params"]]
        grads = [p.grad for p in params if p.grad is not None]
        values = [g.coalesce().values() if g.is_sparse else local(g) for g in grads]
        largest = torch.nn.utils.get_total_norm([v for v in values if v.numel()], torch.inf)
        return not self.pruner.shards.add(largest).isfinite()

    @torch.compiler.disable
    def _before_manual_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")

        def then_convert() -> Any:
            loss = None if closure is None else closure()
            if self._converted is None:
                self.before_step(optimizer)
            return loss

        if closure is None:
            then_convert()
            return None
        return args[:1], kwargs | {"closure": then_convert}

    @torch.compiler.disable
    def _after_manual_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        # The rest of training_step needs effective weights again. Thresholds wait for the
        # batch's end: moving them now would change weights that a live graph still refers to.
        self.pruner.views.show(View.EFFECTIVE, self._converted or [])
        self._converted = None
