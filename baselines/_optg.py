"""OptG: Zhang et al., "Optimizing Gradient-driven Criteria in Network Sparsity" (2022)."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor

from pdp_lightning._engine.allocation import AllocationSpec
from pdp_lightning._engine.blocks import Block
from pdp_lightning._engine.callback import PruningCallback
from pdp_lightning._engine.kernels import PerLayer
from pdp_lightning._engine.method import Method, Step
from pdp_lightning._engine.pruner import Pruner
from pdp_lightning._engine.schedule import Curve, Duration, Phases, logistic
from pdp_lightning._engine.settings import Selectors, Settings, check_interval, refuse_pattern
from pdp_lightning._patterns.spec import PatternSpec

_MOMENTUM = 0.9
# Orders scores that are still zero by magnitude, and vanishes in any other score's rounding.
_TIE_BREAK = 1e-20


class OptGCallback(PruningCallback):
    """A hard mask on the lowest of one learned score per weight.

    Args:
        update_every: Steps between new masks. By default a hundredth of the ramp, up to an epoch.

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
        schedule: Curve = "sigmoid",
        update_every: int | None = None,
        include: Selectors | None = None,
        exclude: Selectors | None = None,
        keep_zeros: bool = False,
        record: bool | str | Path = True,
    ) -> None:
        refuse_pattern(self, pattern)
        check_interval("update_every", update_every)
        super().__init__(
            OptG,
            Settings(
                "OptG",
                {"update_every": update_every},
                sparsity,
                allocation,
                Phases(warmup, ramp, anneal=0),
                schedule,
                include,
                exclude,
                keep_zeros,
                record,
            ),
        )


class OptG(Method):
    ranks_magnitudes = False
    per_weight = ("score", "momentum")

    def __init__(self, pruner: Pruner, update_every: int | None) -> None:
        super().__init__(pruner)
        self._update_every = update_every

    def score(self, block: Block, span: slice) -> Tensor:
        magnitudes = super().score(block, span)
        return torch.add(block.extra["score"][span], magnitudes, alpha=_TIE_BREAK, out=magnitudes)

    def before_backward(self, step: Step) -> None:
        plan = self.pruner.plan
        progress = (self.pruner.position - plan.ramp_start) / max(plan.ramp_steps, 1)
        self._rate = PerLayer(step.setting("lr") * logistic(progress), self.kernels)
        self._grad_scale = step.grad_scale

    def backward(self, block: Block, grad: Tensor) -> None:
        variables = block.extra["score"], block.extra["momentum"]
        learn = self.kernels.fused(_learn_scores)
        unscaled = grad if self._grad_scale == 1 else grad / self._grad_scale
        learn(*variables, unscaled, block.weight, self._rate.over(block))
        super().backward(block, grad)

    def is_due(self, previous: int, position: int) -> bool:
        clock, plan = self.pruner.clock, self.pruner.plan
        if position == clock.total:
            return False  # A mask is built for the training that follows it.
        period = self._update_every or plan.period(masks=100, at_most=clock.per_epoch or 1000)
        return position // period > previous // period

    def extra_parameters(self) -> int:
        return int(self.pruner.sizes.sum())


def _learn_scores(
    score: Tensor, momentum: Tensor, grad: Tensor, weight: Tensor, rate: Tensor
) -> None:
    momentum.mul_(_MOMENTUM).addcmul_(grad, weight)
    score.addcmul_(momentum, rate, value=-1)
