"""PDP's mask, rectified, with a gradient that reaches pruned weights."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pdp_lightning._engine.allocation import AllocationSpec
from pdp_lightning._engine.blocks import Array, Block
from pdp_lightning._engine.callback import PruningCallback
from pdp_lightning._engine.kernels import PerLayer
from pdp_lightning._engine.method import Method, masked, off_zero
from pdp_lightning._engine.pruner import Pruner
from pdp_lightning._engine.schedule import Curve, Duration, Phases
from pdp_lightning._engine.settings import Selectors, Settings, check_positive, refuse_pattern
from pdp_lightning._patterns.spec import PatternSpec
from pdp_lightning._soft_masks import SMALLEST_THRESHOLD


class RectifiedPDPCallback(PruningCallback):
    """Trains on max(2m - 1, 0) w, where m is PDP's mask, with the gradient factor (1 + m) / 2.

    That is zero below the threshold, so the model that trains is the one delivered, and nothing
    needs annealing. The gradient is an estimate, not the mask's own. No parameter is added.

    Args:
        temperature: tau / threshold², throughout.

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
        temperature: float = 0.3,
        include: Selectors | None = None,
        exclude: Selectors | None = None,
        keep_zeros: bool = False,
        record: bool | str | Path = True,
    ) -> None:
        refuse_pattern(self, pattern)
        check_positive("temperature", temperature, 0.3)
        options = {"temperature": temperature}
        phases = Phases(warmup, ramp, anneal=0)
        super().__init__(
            Rectified,
            Settings(
                "Rectified PDP",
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


class Rectified(Method):
    """With z = (w² - t²) / 2 tau, 2m - 1 is tanh(z), and (1 + m) / 2 is (3 + tanh(z)) / 4."""

    def __init__(self, pruner: Pruner, temperature: float) -> None:
        super().__init__(pruner)
        self._temperature = temperature

    def prepare(self) -> None:
        thresholds = self.pruner.thresholds
        active = thresholds > SMALLEST_THRESHOLD
        self._tau = np.where(active, self._temperature * thresholds**2, 0)
        self._thresholds = PerLayer(thresholds, self.kernels)
        self._scale = PerLayer(active / np.where(active, 2 * self._tau, 1), self.kernels)
        # A layer with nothing to prune gets a tanh that is 1 for any weight.
        self._shift = PerLayer(np.where(active, -0.5 / self._temperature, 50), self.kernels)

    def hard(self, block: Block) -> Tensor:
        outs = (self.kernels.scratch(len(block.weight), slot) for slot in (0, 1))
        numbers = (own.over(block) for own in (self._thresholds, self._scale, self._shift))
        return self.kernels.fused(_rectify)(block.weight, block.keep, *numbers, *outs)

    def backward(self, block: Block, grad: Tensor) -> None:
        numbers = self._scale.over(block), self._shift.over(block)
        self.kernels.fused(_pass_back)(
            grad, block.weight, *numbers, self.kernels.scratch(len(grad))
        )

    def temperatures(self) -> Array:
        return self._tau


def _tanh(weight: Tensor, scale: Tensor, shift: Tensor, out: Tensor | None) -> Tensor:
    return torch.square(weight.to(scale.dtype), out=out).mul_(scale).add_(shift).tanh_()


def _rectify(
    weight: Tensor,
    keep: Tensor,
    threshold: Tensor,
    scale: Tensor,
    shift: Tensor,
    out: Tensor | None,
    spare: Tensor | None,
) -> Tensor:
    size = _tanh(weight, scale, shift, spare).relu_().mul_(weight).abs_()
    return masked(size.clamp_min_(off_zero(threshold, weight.dtype)).copysign_(weight), keep, out)


def _pass_back(
    grad: Tensor, weight: Tensor, scale: Tensor, shift: Tensor, out: Tensor | None
) -> None:
    grad.mul_(_tanh(weight, scale, shift, out).add_(3).div_(4))
