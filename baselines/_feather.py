"""Feather: Glentis Georgoulakis, Retsinas and Maragos, BMVC 2023."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor

from pdp_lightning._engine.allocation import AllocationSpec
from pdp_lightning._engine.blocks import Block
from pdp_lightning._engine.callback import PruningCallback
from pdp_lightning._engine.kernels import PerLayer
from pdp_lightning._engine.method import Method, Step, as_numbers, masked, off_zero
from pdp_lightning._engine.pruner import Pruner
from pdp_lightning._engine.schedule import Curve, Duration, Phases
from pdp_lightning._engine.settings import Selectors, Settings, check_positive, refuse_pattern
from pdp_lightning._patterns.spec import PatternSpec

_HALVED_ABOVE = 0.95


class FeatherCallback(PruningCallback):
    """Shrinks the weights near a threshold, and passes the gradient straight through.

    Args:
        pruned_gradient: What pruned weights' gradients are multiplied by. By default 0.5 for a
            target above 95%, and 1 otherwise.

    The other arguments are `PDPCallback`'s.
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
        pruned_gradient: float | None = None,
        include: Selectors | None = None,
        exclude: Selectors | None = None,
        keep_zeros: bool = False,
        record: bool | str | Path = True,
    ) -> None:
        refuse_pattern(self, pattern)
        if pruned_gradient is not None:
            check_positive("pruned_gradient", pruned_gradient, 0.5)
        options = {"pruned_gradient": pruned_gradient}
        phases = Phases(warmup, ramp, anneal=0)
        super().__init__(
            Feather,
            Settings(
                "Feather",
                options,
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


class Feather(Method):
    def __init__(self, pruner: Pruner, pruned_gradient: float | None) -> None:
        super().__init__(pruner)
        self._chosen = pruned_gradient

    def prepare(self) -> None:
        self._thresholds = PerLayer(self.pruner.thresholds, self.kernels)

    def hard(self, block: Block) -> Tensor:
        outs = (self.kernels.scratch(len(block.weight), slot) for slot in (0, 1))
        shrink = self.kernels.fused(_shrink)
        return shrink(block.weight, block.keep, self._thresholds.over(block), *outs)

    def before_backward(self, step: Step) -> None:
        # Rounding the count of pruned weights must not lift 95% over the line.
        extreme = self.pruner.target > _HALVED_ABOVE * self.pruner.sizes.sum() + 1
        self._pruned_gradient = self._chosen or (0.5 if extreme else 1.0)

    def backward(self, block: Block, grad: Tensor) -> None:
        if (low := self._pruned_gradient) != 1:
            kept = as_numbers(block.keep, self.kernels.scratch(len(grad)))
            grad.mul_(low).addcmul_(grad, kept, value=1 / low - 1)


def _shrink(
    weight: Tensor, keep: Tensor, threshold: Tensor, out: Tensor | None, spare: Tensor | None
) -> Tensor:
    """w (1 - (t / |w|)³)^⅓, which leaves w as it is where t is 0."""
    least = off_zero(threshold, weight.dtype)
    weight = weight.to(threshold.dtype)
    tiny = torch.finfo(weight.dtype).tiny
    ratio = torch.abs(weight, out=spare).clamp_min_(threshold.clamp_min(tiny))
    ratio.reciprocal_().mul_(-threshold).pow_(3)
    # exp(log / 3) is several times as fast as a power of ⅓.
    factor = ratio.add_(1).clamp_min_(1e-24).log_().div_(3).exp_()
    return masked(factor.mul_(weight).abs_().clamp_min_(least).copysign_(weight), keep, out)
