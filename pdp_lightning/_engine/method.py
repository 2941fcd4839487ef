"""What a pruning method defines. The defaults are magnitude pruning with a hard mask."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from pdp_lightning._engine.blocks import Array, Block
from pdp_lightning._engine.layers import Layer, parameter_groups

if TYPE_CHECKING:
    from pdp_lightning._engine.pruner import Pruner


@dataclass
class Step:
    """The optimizer step for which gradients are being converted."""

    optimizer: Optimizer
    layers: Sequence[Layer]
    blocks: Sequence[Block]
    grad_scale: float
    """What the gradients are still multiplied by, if the optimizer unscales them itself."""

    @cached_property
    def groups(self) -> list[dict[str, Any]]:
        return parameter_groups(self.layers, self.optimizer)

    def setting(self, name: str) -> Array:
        return np.array([float(group.get(name) or 0) for group in self.groups])


class Method:
    """Formulas over one flat block at a time. Their results may lie in the kernels' scratch."""

    soft: ClassVar[bool] = False
    """Whether training sees something other than the hard-pruned weights."""
    ranks_magnitudes: ClassVar[bool] = True
    """Whether `thresholds` are magnitudes of weights."""
    per_weight: ClassVar[tuple[str, ...]] = ()
    """Names of zero-initialized tensors in `Block.extra`. They are checkpointed."""

    def __init__(self, pruner: Pruner) -> None:
        self.pruner = pruner
        self.kernels = pruner.kernels
        self.per_layer: dict[str, Array] = {}
        """The method's own numbers for each layer. They are checkpointed."""

    def initialize(self, layer: int, tensors: dict[str, Tensor]) -> None:
        """Fill the `per_weight` tensors of a layer that joins the run."""

    def score(self, block: Block, span: slice) -> Tensor:
        """What is ranked, in `kernels.dtype`. The lowest scores are pruned."""
        return self.kernels.magnitudes(block.weight[span])

    def hard(self, block: Block) -> Tensor:
        """The weights that are validated, saved and delivered."""
        return masked(block.weight, block.keep, self.kernels.scratch(len(block.keep)))

    def effective(self, block: Block) -> Tensor:
        """The weights that the training pass sees."""
        return self.hard(block)

    def backward(self, block: Block, grad: Tensor) -> None:
        """Turn the effective weights' gradient into the stored weights', in place."""
        grad.mul_(as_numbers(block.keep, self.kernels.scratch(len(grad))))

    def slope(self, block: Block, shown: Tensor) -> Tensor | None:
        """A shortcut for `backward` on the host: the gradient's factor, if there is a quick one.

        `shown` holds the effective weights, and may be overwritten.
        """
        return None

    def before_backward(self, step: Step) -> None:
        """Runs once per optimizer step, before `backward` on its blocks."""

    def after_backward(self, step: Step) -> None:
        """Runs once per optimizer step, after `backward` on its blocks."""

    def is_due(self, previous: int, position: int) -> bool:
        """Whether to choose a new mask as the clock moves from `previous` to `position`."""
        return True

    def own_cuts(self) -> Array | None:
        """Each layer's cut, for a method that follows no target."""
        return None

    def prepare(self) -> None:
        """Derive what the formulas need from the pruner's position and thresholds."""

    def thresholds(self) -> Array:
        return self.pruner.thresholds

    def temperatures(self) -> Array:
        return np.zeros_like(self.pruner.thresholds)

    def extra_parameters(self) -> int:
        return 0


def masked(values: Tensor, keep: Tensor, out: Tensor | None) -> Tensor:
    # Several times as fast as torch.where on a CPU. Adding to zero turns -0.0 into 0.0.
    return torch.addcmul(values.new_zeros(1), as_numbers(keep, out), values, out=out)


def as_numbers(keep: Tensor, out: Tensor | None) -> Tensor:
    return keep if out is None else out.copy_(keep.view(torch.uint8))


def off_zero(threshold: Tensor, dtype: torch.dtype) -> Tensor:
    """The least magnitude of a shrunk weight. One that ties with the threshold may be kept."""
    return (threshold * 1e-12).clamp_min(torch.finfo(dtype).tiny) * (threshold > 0)
