"""PDP: Cho, Adya and Naik, "Parameter-free Differentiable Pruning is All You Need" (2023)."""

from __future__ import annotations

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pdp_lightning._engine.allocation import AllocationSpec
from pdp_lightning._engine.blocks import Array, Block
from pdp_lightning._engine.callback import PruningCallback
from pdp_lightning._engine.kernels import PerLayer
from pdp_lightning._engine.method import Method
from pdp_lightning._engine.pruner import Pruner
from pdp_lightning._engine.schedule import Curve, Duration, Phases, Shares
from pdp_lightning._engine.settings import Patterns, Settings, check_positive

_SHARES = Shares(warmup=0.1, ramp=0.3, anneal=0.45)
_TEMPERATURE = 0.3
_FINAL_TEMPERATURE = 0.001
# Below this, 1 / tau would overflow float32, and the mask hides nothing of consequence.
SMALLEST_THRESHOLD = 1e-12
# A mask this far out on its tail is rounded to zero, before it breeds denormal numbers.
_CUTOFFS = {torch.float32: -30.0, torch.float64: -200.0}


class PDPCallback(PruningCallback):
    """Trains a model through PDP's soft mask, and leaves it with exactly `sparsity` zeros.

    A duration is a fraction of the run (0.2), steps (500, "500 steps") or epochs ("5 epochs").

    Args:
        sparsity: The fraction of the prunable weights that end as zeros.
        allocation: How layers share the pruning: "global" (one ranking at every step),
            "global_once" (one ranking, after the warm-up), "uniform", "erk", or a dict from name
            globs to ratios. With a dict, the other layers make up `sparsity`, if it is given.
        warmup: Dense training before the ramp. By default 10% of the run.
        ramp: How long the sparsity takes to reach its target. By default 30% of the run.
        schedule: The ramp's shape: "cubic", "linear" or "sigmoid".
        anneal: How long the temperature falls after the ramp. By default 45% of the run.
        temperature: tau / threshold², until the ramp ends. By default 0.3.
        final_temperature: tau / threshold², once annealed. By default 0.001.
        tau: A fixed, absolute temperature, in place of the three arguments above.
        include: Prune only these name globs or module types.
        exclude: Leave these name globs or module types dense.
        keep_zeros: Hold the zeros of an already pruned model.
        record: The folder for the flip record, which `pdp report` reads. True is the logger's
            folder. False turns off the record, and the pictures and warnings made from it.
    """

    def __init__(
        self,
        sparsity: float | None = None,
        *,
        allocation: AllocationSpec = "global",
        warmup: Duration | None = None,
        ramp: Duration | None = None,
        schedule: Curve = "cubic",
        anneal: Duration | None = None,
        temperature: float | None = None,
        final_temperature: float | None = None,
        tau: float | None = None,
        include: Patterns | None = None,
        exclude: Patterns | None = None,
        keep_zeros: bool = False,
        record: bool | str | Path = True,
    ) -> None:
        if tau is None:
            temperature = _TEMPERATURE if temperature is None else temperature
            check_positive("temperature", temperature, _TEMPERATURE)
            if final_temperature is None:
                final_temperature = min(temperature, _FINAL_TEMPERATURE)
            check_positive("final_temperature", final_temperature, _FINAL_TEMPERATURE)
        else:
            check_positive("tau", tau, 1e-4)
            if (temperature, final_temperature, anneal) != (None, None, None):
                raise ValueError(
                    "tau fixes the temperature, so it cannot be combined with temperature, "
                    "final_temperature or anneal. Leave out either side."
                )
        options = {"temperature": temperature, "final_temperature": final_temperature, "tau": tau}
        phases = Phases(warmup, ramp, anneal if tau is None else 0, _SHARES)
        super().__init__(
            PDP,
            Settings(
                "PDP",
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

    @classmethod
    def published(
        cls,
        sparsity: float,
        *,
        tau: float = 1e-4,
        warmup: Duration | None = None,
        ramp: Duration | None = None,
        include: Patterns | None = None,
        exclude: Patterns | None = None,
    ) -> PDPCallback:
        """The published recipe: a fixed `tau`, ratios fixed after the warm-up, a linear ramp.

        `tau` has to suit the scale of the weights, or rounding the mask can ruin the model.
        """
        return cls(
            sparsity,
            allocation="global_once",
            warmup=warmup,
            ramp=ramp,
            schedule="linear",
            tau=tau,
            include=include,
            exclude=exclude,
        )


class PDP(Method):
    soft = True

    def __init__(
        self, pruner: Pruner, temperature: float, final_temperature: float, tau: float | None
    ) -> None:
        super().__init__(pruner)
        self._hot, self._cold, self._fixed_tau = temperature, final_temperature, tau
        # A mask sharper than bfloat16's spacing would kick the weights that tie with the threshold.
        self._resolution = np.array([torch.finfo(layer.param.dtype).eps for layer in pruner.layers])

    def prepare(self) -> None:
        thresholds = self.pruner.thresholds
        tau = self._fixed_tau or self._relative_temperature() * thresholds**2
        active = thresholds > SMALLEST_THRESHOLD
        self._dense = not active.any()
        self._tau = np.where(active, tau, 0)
        # A layer with nothing to prune gets a sigmoid that is 1 for any weight.
        self._t_squared = PerLayer(np.where(active, thresholds**2, -1e3), self.kernels)
        self._steepness = PerLayer(1 / np.where(active, tau, 1), self.kernels)

    def effective(self, block: Block) -> Tensor:
        if self._dense:
            return block.weight
        return self.kernels.fused(_soft_weights)(block.weight, self._sigmoid(block))

    def backward(self, block: Block, grad: Tensor) -> None:
        if not self._dense:
            out = self.kernels.scratch(len(grad), slot=1)
            self.kernels.fused(_chain_rule)(grad, block.weight, self._sigmoid(block), out)

    def slope(self, block: Block, shown: Tensor) -> Tensor | None:
        """m + (2 / tau) v (w - v), where v = mw is at hand, which saves the sigmoid."""
        if self._dense or shown.dtype != self.kernels.dtype:
            return None
        gap = torch.sub(block.weight, shown, out=self.kernels.scratch(len(shown))).mul_(shown)
        factor = shown.div_(block.weight).addcmul_(gap, self._steepness.over(block), value=2)
        return None if factor.sum().isnan() else factor  # A weight of zero hides its mask.

    def temperatures(self) -> Array:
        return self._tau

    def _relative_temperature(self) -> Array:
        cooled = self.pruner.plan.anneal_progress(self.pruner.position)
        return np.maximum(self._hot * (self._cold / self._hot) ** cooled, self._resolution)

    def _sigmoid(self, block: Block) -> _Sigmoid:
        out = self.kernels.scratch(len(block.weight))
        return _Sigmoid(self._t_squared.over(block), self._steepness.over(block), out)


class _Sigmoid(NamedTuple):
    t_squared: Tensor
    steepness: Tensor
    out: Tensor | None


def _mask(weight: Tensor, sigmoid: _Sigmoid) -> Tensor:
    logits = torch.addcmul(-sigmoid.t_squared, weight, weight, out=sigmoid.out)
    logits.mul_(sigmoid.steepness)
    return torch.threshold_(logits, _CUTOFFS[logits.dtype], -math.inf).sigmoid_()


def _soft_weights(weight: Tensor, sigmoid: _Sigmoid) -> Tensor:
    weight = weight.to(sigmoid.t_squared.dtype)
    return _mask(weight, sigmoid).mul_(weight)


def _chain_rule(grad: Tensor, weight: Tensor, sigmoid: _Sigmoid, out: Tensor | None) -> None:
    """Multiply `grad` by m + (2w² / tau) m (1 - m)."""
    weight = weight.to(sigmoid.t_squared.dtype)
    mask = _mask(weight, sigmoid)
    slope = torch.addcmul(mask, mask, mask, value=-1, out=out).mul_(sigmoid.steepness).mul_(weight)
    grad.mul_(mask.addcmul_(slope, weight, value=2))
