"""Few weights change sides in a step. The pass that scores them also finds those that may."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from pdp_lightning._weights.blocks import Block
from pdp_lightning._weights.fusion import Formula


class Sieve:
    def __init__(
        self, ranked: Callable[[Block], Tensor], fuse: Callable[[Formula], Formula]
    ) -> None:
        self._ranked, self._fuse = ranked, fuse
        self._formula: Formula | None = None

    def __call__(self, block: Block, low: float, high: float) -> tuple[Tensor, Tensor]:
        """The scores, and flags on the kept ones up to `high` and the pruned ones from `low` on."""
        self._low, self._high = block.weight.new_tensor([[low], [high]])
        self._flags, scores = torch.empty_like(block.keep), torch.empty_like(block.weight)
        self._formula = self._formula or self._fuse(self._sift)
        self._formula(block, scores)
        return scores, self._flags

    def forget(self) -> None:
        """A number that the scores depend on has changed."""
        self._formula = None

    def _sift(self, block: Block, scores: Tensor) -> None:
        scores.copy_(self._ranked(block))
        low, high = block.take(lambda _: self._low), block.take(lambda _: self._high)
        is_settled = torch.where(block.keep, high - scores, scores - low) < 0  # NaN is not.
        block.take(lambda _: self._flags, torch.bool).copy_(is_settled.logical_not())
