"""A pruning method of your own, as a formula on the engine that runs PDP."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor

from pdp_lightning._engine.allocation import AllocationSpec
from pdp_lightning._engine.blocks import Block
from pdp_lightning._engine.callback import PruningCallback
from pdp_lightning._engine.kernels import PerLayer
from pdp_lightning._engine.method import Method
from pdp_lightning._engine.pruner import Pruner
from pdp_lightning._engine.schedule import Curve, Duration, Phases
from pdp_lightning._engine.settings import Selectors, Settings, refuse_pattern
from pdp_lightning._patterns.spec import PatternSpec

__all__ = ["CustomCallback"]


class CustomCallback(PruningCallback):
    """Subclass this and override `effective`. The arguments are `PDPCallback`'s.

    The smallest weights are pruned, by a new ranking after every optimizer step. Both formulas
    must work entry by entry: they get flat tensors that may hold parts of several layers.
    """

    def __init__(
        self,
        sparsity: float | None = None,
        *,
        pattern: PatternSpec = None,
        allocation: AllocationSpec = "global",
        warmup: Duration | None = None,
        ramp: Duration | None = None,
        schedule: Curve = "cubic",
        include: Selectors | None = None,
        exclude: Selectors | None = None,
        keep_zeros: bool = False,
        record: bool | str | Path = True,
    ) -> None:
        refuse_pattern(self, pattern)
        name, phases = type(self).__name__, Phases(warmup, ramp, anneal=0)
        super().__init__(
            self._formulas,
            Settings(
                name,
                {},
                sparsity,
                allocation,
                phases,
                schedule,
                include,
                exclude,
                keep_zeros,
                record,
            ),
        )

    def effective(self, weight: Tensor, keep: Tensor, threshold: Tensor) -> Tensor:
        """The weights that training sees. Autograd differentiates this in `weight`.

        `keep` is the hard decision. `threshold` is 0 where nothing is pruned yet.
        """
        return weight * keep

    def delivered(self, weight: Tensor, keep: Tensor, threshold: Tensor) -> Tensor:
        """The weights that are validated and saved. The engine zeroes the pruned ones."""
        return self.effective(weight, keep, threshold)

    def _formulas(self, pruner: Pruner) -> Method:
        return _Formulas(pruner, self)


class _Formulas(Method):
    soft = True

    def __init__(self, pruner: Pruner, owner: CustomCallback) -> None:
        super().__init__(pruner)
        self._owner = owner

    def prepare(self) -> None:
        self._thresholds = PerLayer(self.pruner.thresholds, self.kernels)

    def hard(self, block: Block) -> Tensor:
        return self._owner.delivered(*self._arguments(block)).detach().where(block.keep, 0)

    def effective(self, block: Block) -> Tensor:
        return self._owner.effective(*self._arguments(block)).detach()

    def backward(self, block: Block, grad: Tensor) -> None:
        weight, keep, threshold = self._arguments(block)
        with torch.enable_grad():
            shown = self._owner.effective(weight.requires_grad_(), keep, threshold)
            [converted] = torch.autograd.grad(shown, weight, grad.to(shown.dtype))
        grad.copy_(converted)

    def _arguments(self, block: Block) -> tuple[Tensor, Tensor, Tensor]:
        # Copies, so that a formula which works in place cannot change the engine's state.
        weight = block.weight.to(self.kernels.dtype, copy=True)
        return weight, block.keep.clone(), self._thresholds.over(block).clone()
