"""PDP's mask m = sigmoid((x² - t²) / tau) and its gradient. x is a weight, or a unit's norm."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pdp_lightning._engine.blocks import Array, Block
from pdp_lightning._engine.kernels import HostKernels, PerLayer
from pdp_lightning._engine.method import Method, Step
from pdp_lightning._engine.pruner import Pruner
from pdp_lightning._patterns.n_of_m import NOfMChooser
from pdp_lightning._patterns.spec import Channel, NOfM
from pdp_lightning._patterns.units import UnitChooser

# Below this, 1 / tau would overflow float32, and the mask hides nothing of consequence.
SMALLEST_THRESHOLD = 1e-12
# A mask this far out on its tail is rounded to zero, before it breeds denormal numbers.
_CUTOFFS = {torch.float32: -30.0, torch.float64: -200.0}


def soft_mask_for(pruner: Pruner, **options: Any) -> Method:
    if (pattern := pruner.settings.pattern) is None:
        return PDP(pruner, **options)
    if isinstance(pattern, Channel):
        return ChannelPDP(pruner, **options)
    return (GroupPDP if isinstance(pattern, NOfM) else UnitPDP)(pruner, **options)


class _Annealed(Method):
    """The logits are offset + steepness x², with offset = -t² / tau and steepness = 1 / tau."""

    soft = True

    def __init__(
        self, pruner: Pruner, temperature: float, final_temperature: float, tau: float | None
    ) -> None:
        super().__init__(pruner)
        self._hot, self._cold, self._fixed_tau = temperature, final_temperature, tau
        # A mask sharper than bfloat16's spacing would kick the weights that tie with the threshold.
        self._resolution = np.array([torch.finfo(layer.param.dtype).eps for layer in pruner.layers])

    def prepare(self) -> None:
        pruner, thresholds = self.pruner, self.pruner.thresholds
        if not self._fixed_tau:
            cooled = pruner.plan.anneal_progress(pruner.position)
            relative = self._hot * (self._cold / self._hot) ** cooled
            self._relative = np.maximum(relative, self._resolution)
        active = thresholds > SMALLEST_THRESHOLD
        tau = np.where(active, self._fixed_tau or self._relative * thresholds**2, 1)
        self._dense, self._tau = not active.any(), tau * active
        # A layer with nothing to prune gets a sigmoid that is 1 for any weight.
        self._offset = PerLayer(np.where(active, -(thresholds**2) / tau, 1e3), self.kernels)
        self._steepness = PerLayer(1 / tau, self.kernels)

    def temperatures(self) -> Array:
        return self._tau


class PDP(_Annealed):
    """For single weights."""

    def effective(self, block: Block) -> Tensor:
        if self._dense:
            return block.weight
        weight, out = block.weight, self.kernels.scratch(len(block.weight))
        if (numbers := self._plain_numbers(block)) is None:
            return self.kernels.fused(_soft_weights)(weight, *self._sigmoid(block), out)
        offset, steepness = numbers
        logits = torch.addcmul(self._offset.over(block), weight, weight, value=steepness, out=out)
        return _mask(logits, cut_off=offset < _CUTOFFS[logits.dtype]).mul_(weight)

    def backward(self, block: Block, grad: Tensor) -> None:
        if not self._dense:
            outs = (self.kernels.scratch(len(grad), slot) for slot in (0, 1))
            self.kernels.fused(_chain_rule)(grad, block.weight, *self._sigmoid(block), *outs)

    def slope(self, block: Block, shown: Tensor) -> Tensor | None:
        """m + (2 / tau) v (w - v), where v = mw is at hand, which saves the sigmoid."""
        if self._dense or shown.dtype != self.kernels.dtype:
            return None
        gap = torch.sub(block.weight, shown, out=self.kernels.scratch(len(shown)))
        numbers = self._plain_numbers(block)
        if numbers is None:
            gap.mul_(self._steepness_over(block))
        mask = torch.div(shown, block.weight, out=self.kernels.scratch(len(shown), slot=1))
        factor = torch.addcmul(
            mask, gap, shown, value=2 * (numbers[1] if numbers else 1), out=shown
        )
        return None if math.isnan(factor.sum()) else factor  # A weight of zero hides its mask.

    def _plain_numbers(self, block: Block) -> tuple[float, float] | None:
        """On the host, a block's one offset and steepness, which save a pass over it."""
        if not isinstance(self.kernels, HostKernels) or block.weight.dtype != self.kernels.dtype:
            return None
        offset, steepness = self._offset.single(block), self._steepness.single(block)
        return None if offset is None or steepness is None else (offset, steepness)

    def _sigmoid(self, block: Block) -> tuple[Tensor, Tensor]:
        return self._offset.over(block), self._steepness_over(block)

    def _steepness_over(self, block: Block) -> Tensor:
        return self._steepness.over(block)


class GroupPDP(PDP):
    """For N:M, where each group has its own threshold."""

    @property
    def _chooser(self) -> NOfMChooser:
        assert isinstance(self.pruner.chooser, NOfMChooser)
        return self.pruner.chooser

    def _plain_numbers(self, block: Block) -> None:
        return None

    def _sigmoid(self, block: Block) -> tuple[Tensor, Tensor]:
        if self._fixed_tau:
            offset = self._chooser.spread(block, self._t_squared(block).div_(-self._fixed_tau))
        else:
            offset = self.kernels.upload(-1 / self._relative[block.layers[:1]])
        return offset, self._steepness_over(block)

    def _steepness_over(self, block: Block) -> Tensor:
        if self._fixed_tau:
            return self.kernels.upload(np.array([1 / self._fixed_tau]))
        tau = self._t_squared(block).mul_(self._relative[block.layers[0]])
        return self._chooser.spread(block, tau.reciprocal_())

    def _t_squared(self, block: Block) -> Tensor:
        cuts = self._chooser.cuts(block)
        out = self.kernels.scratch(len(cuts), slot=1)
        return torch.clamp_min(cuts, SMALLEST_THRESHOLD, out=out).square_()


class UnitPDP(_Annealed):
    """For tiles and channels. With g the gradient of mw, and sums over a unit, that of w is

    m g + (2 / tau) m (1 - m) w sum(g w). A bias or a norm's scale is masked and enters that sum,
    but is no part of the unit's norm, so it gets the first term alone.
    """

    @property
    def _chooser(self) -> UnitChooser:
        assert isinstance(self.pruner.chooser, UnitChooser)
        return self.pruner.chooser

    def prepare(self) -> None:
        super().prepare()
        if self._dense:
            return
        chooser = self._chooser
        offset, steepness = (chooser.per_unit(x.values) for x in (self._offset, self._steepness))
        self._masks = _mask(_logits(chooser.norms, offset, steepness, None))
        self._slopes = (1 - self._masks).mul_(self._masks).mul_(steepness).mul_(2)

    def effective(self, block: Block) -> Tensor:
        if self._dense:
            return block.weight
        masks = self._chooser.spread(block, self._masks, 1)
        return torch.mul(masks, block.weight, out=self.kernels.scratch(len(masks)))

    def before_backward(self, step: Step) -> None:
        def products(block: Block) -> Tensor:
            grad = self.pruner.storage.read_gradient(block).to(self.kernels.dtype)
            return torch.mul(grad, block.weight, out=self.kernels.scratch(len(grad)))

        if not self._dense:
            self._pulls = self._chooser.sums(step.blocks, products).mul_(self._slopes)

    def backward(self, block: Block, grad: Tensor) -> None:
        if self._dense:
            return
        grad.mul_(self._chooser.spread(block, self._masks, 1))
        if block.layers[0] < len(self.pruner.layers):
            grad.addcmul_(self._chooser.spread(block, self._pulls, 0), block.weight)


class ChannelPDP(UnitPDP):
    """Once annealed, the mask is hard, as cooling alone does not decide channels.

    A BatchNorm's scale makes up for any mask above zero, and leaves the norm free to grow. So the
    norms crowd at the threshold and rise with it as it cools, until rounding can ruin the model.
    """

    def prepare(self) -> None:
        super().prepare()
        self._hard = not self._fixed_tau and self.pruner.position >= self.pruner.plan.anneal_end

    def effective(self, block: Block) -> Tensor:
        return self.hard(block) if self._hard else super().effective(block)

    def before_backward(self, step: Step) -> None:
        if not self._hard:
            super().before_backward(step)

    def backward(self, block: Block, grad: Tensor) -> None:
        (Method if self._hard else UnitPDP).backward(self, block, grad)

    def temperatures(self) -> Array:
        return super().temperatures() * (not self._hard)


def _logits(values: Tensor, offset: Tensor, steepness: Tensor, out: Tensor | None) -> Tensor:
    return torch.addcmul(offset, torch.mul(values, steepness, out=out), values, out=out)


def _mask(logits: Tensor, cut_off: bool = True) -> Tensor:
    if cut_off:
        torch.threshold_(logits, _CUTOFFS[logits.dtype], -math.inf)
    return logits.sigmoid_()


def _soft_weights(weight: Tensor, offset: Tensor, steepness: Tensor, out: Tensor | None) -> Tensor:
    weight = weight.to(offset.dtype)
    return _mask(_logits(weight, offset, steepness, out)).mul_(weight)


def _chain_rule(
    grad: Tensor,
    weight: Tensor,
    offset: Tensor,
    steepness: Tensor,
    out: Tensor | None,
    spare: Tensor | None,
) -> None:
    """Multiply `grad` by m + (2w² / tau) m (1 - m)."""
    weight = weight.to(offset.dtype)
    mask = _mask(_logits(weight, offset, steepness, out))
    slope = torch.addcmul(mask, mask, mask, value=-1, out=spare).mul_(steepness).mul_(weight)
    grad.mul_(mask.addcmul_(slope, weight, value=2))
