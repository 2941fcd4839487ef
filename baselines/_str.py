"""STR: Kusupati et al., "Soft Threshold Weight Reparameterization" (2020)."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pdp_lightning._engine.allocation import AllocationSpec
from pdp_lightning._engine.blocks import Array, Block
from pdp_lightning._engine.callback import PruningCallback
from pdp_lightning._engine.kernels import PerLayer
from pdp_lightning._engine.method import Method, Step, masked, off_zero
from pdp_lightning._engine.pruner import Pruner
from pdp_lightning._engine.schedule import Curve, Duration, Phases, Shares
from pdp_lightning._engine.settings import Selectors, Settings, refuse_pattern
from pdp_lightning._patterns.spec import PatternSpec

# Here sigmoid(s) is close to exp(s), so a steered s acts as the logarithm of its threshold.
_STEERED_S_INIT = -5.0
_STEERED_S_LIMIT = 20.0


class STRCallback(PruningCallback):
    """Shrinks each layer's weights by a learned threshold, and steers those to `sparsity`.

    A layer's threshold is sigmoid(s), times one factor for all layers that meets the target.
    The arguments are `PDPCallback`'s.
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
        super().__init__(
            STR,
            Settings(
                "STR",
                {"s_init": _STEERED_S_INIT},
                sparsity,
                allocation,
                Phases(warmup, ramp, 0, Shares(ramp=0.6)),
                schedule,
                include,
                exclude,
                keep_zeros,
                record,
            ),
        )

    @classmethod
    def published(
        cls, s_init: float, *, include: Selectors | None = None, exclude: Selectors | None = None
    ) -> STRCallback:
        """STR with no target: `s_init` and the optimizer's weight decay decide the sparsity."""
        if not (isinstance(s_init, int | float) and -math.inf < s_init <= 0):
            raise ValueError(
                f"s_init must be a number up to 0, such as -5, not {s_init!r}: the first threshold "
                "is sigmoid(s_init). For a target sparsity, use STRCallback(sparsity=...)."
            )
        callback = cls(0.0, include=include, exclude=exclude)
        options = {"s_init": float(s_init)}
        callback._settings = replace(
            callback._settings, options=options, sparsity=None, targeted=False
        )
        return callback


class STR(Method):
    def __init__(self, pruner: Pruner, s_init: float) -> None:
        super().__init__(pruner)
        self._steered = pruner.settings.targeted
        layers = len(pruner.layers)
        self.per_layer = {name: np.zeros(layers) for name in ("momentum", "variance", "updates")}
        self.per_layer["s"] = np.full(layers, s_init)
        self._rescale()

    def score(self, block: Block, span: slice) -> Tensor:
        magnitudes = super().score(block, span)
        return magnitudes.mul_(self._score_scale.over(block, span)) if self._steered else magnitudes

    def own_cuts(self) -> Array | None:
        return None if self._steered else _sigmoid(self.per_layer["s"])

    def prepare(self) -> None:
        self._rescale()
        scale = _sigmoid(self.per_layer["s"]) if self._steered else 1
        self._thresholds = PerLayer(self.pruner.thresholds * scale, self.kernels)

    def thresholds(self) -> Array:
        return self._thresholds.values

    def hard(self, block: Block) -> Tensor:
        outs = (self.kernels.scratch(len(block.weight), slot) for slot in (0, 1))
        shrink = self.kernels.fused(_shrink)
        return shrink(block.weight, block.keep, self._thresholds.over(block), *outs)

    def before_backward(self, step: Step) -> None:
        self._pulls: dict[Block, Tensor] = {}

    def backward(self, block: Block, grad: Tensor) -> None:
        super().backward(block, grad)
        signs = torch.sign(block.weight.to(self.kernels.dtype), out=self.kernels.scratch(len(grad)))
        self._pulls[block] = self.kernels.reduce(block, signs.mul_(grad), "sum")

    def after_backward(self, step: Step) -> None:
        s = self.per_layer["s"]
        pulls = self.kernels.by_layer(self._pulls, list(self._pulls.values()), len(s))
        pulls = self.pruner.shards.total(pulls.astype(float)) / step.grad_scale
        grads = -pulls * self.thresholds() * (1 - _sigmoid(s))
        if self._steered:
            # What one layer gives back, the factor takes from all, about in step with what they
            # keep. Without this term every s sinks, and the smallest layers lose the race.
            kept = (self.pruner.sizes - self.pruner.pruned) * [bool(own) for own in step.groups]
            grads -= grads.sum() * kept / max(kept.sum(), 1)
        for group in {id(group): group for group in step.groups if group}.values():
            members = np.array([own is group for own in step.groups])
            self._update(members, grads[members], group)
        if self._steered:
            np.clip(s, -_STEERED_S_LIMIT, _STEERED_S_LIMIT, out=s)
        self._rescale()

    def extra_parameters(self) -> int:
        return len(self.pruner.layers)

    def _update(self, members: Array, grad: Array, group: dict) -> None:
        """Step s as its layer's optimizer would: by Adam's rule if that has betas, else SGD's."""
        own = {name: values[members] for name, values in self.per_layer.items()}
        rate = float(group.get("lr") or 0)
        decay = group.get("weight_decay") or 0
        own["updates"] += 1
        if self._decays_apart(group):
            own["s"] *= 1 - rate * decay
        else:
            grad = grad + decay * own["s"]
        if "betas" in group:
            first, second = map(float, group["betas"][:2])
            own["momentum"] += (1 - first) * (grad - own["momentum"])
            own["variance"] += (1 - second) * (grad**2 - own["variance"])
            deviation = np.sqrt(own["variance"] / (1 - second ** own["updates"]))
            change = own["momentum"] / (1 - first ** own["updates"])
            change /= deviation + group.get("eps", 1e-8)
        else:
            beta = group.get("momentum", 0)
            change = own["momentum"] = beta * own["momentum"] + grad
            if group.get("nesterov"):
                change = grad + beta * change
        own["s"] -= rate * change
        for name, values in own.items():
            self.per_layer[name][members] = values

    def _decays_apart(self, group: dict) -> bool:
        # Before torch 2.7, AdamW's groups do not say that their decay is decoupled.
        adamw = (o for o in self.pruner.optimizers if isinstance(o, torch.optim.AdamW))
        in_adamw = any(own is group for optimizer in adamw for own in optimizer.param_groups)
        return bool(group.get("decoupled_weight_decay", in_adamw))

    def _rescale(self) -> None:
        if self._steered:
            self._score_scale = PerLayer(1 / _sigmoid(self.per_layer["s"]), self.kernels)


def _shrink(
    weight: Tensor, keep: Tensor, threshold: Tensor, out: Tensor | None, spare: Tensor | None
) -> Tensor:
    least = off_zero(threshold, weight.dtype)
    weight = weight.to(threshold.dtype)
    size = torch.abs(weight, out=spare).sub_(threshold).clamp_min_(least)
    return masked(size.copysign_(weight), keep, out)


def _sigmoid(s: Array) -> Array:
    with np.errstate(invalid="ignore"):  # The selection reports NaN, with advice.
        return np.exp(-np.logaddexp(0, -s))
