"""From the stored weights to a mask. The base class ranks single weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pdp_lightning._engine.allocation import SHARED, Allocation, Pool
from pdp_lightning._engine.blocks import Array, Block
from pdp_lightning._engine.selection import Selection, select, select_below

if TYPE_CHECKING:
    from pdp_lightning._engine.pruner import Pruner


class Choice(NamedTuple):
    """A mask that is decided, and can be applied block by block."""

    keep: Callable[[Block], Tensor]
    thresholds: Array
    """Per layer."""
    pruned: Array | None = None
    """Each layer's pruned weights, if that is known without counting."""


class Chooser:
    """Ranks units within pools. Here a unit is a weight, and a pool is a layer."""

    units: ClassVar[str] = "weights"

    def __init__(self, pruner: Pruner) -> None:
        self.pruner, self.kernels = pruner, pruner.kernels
        self.pools = [Pool(layer.size, [layer]) for layer in pruner.layers]
        self.roots = np.arange(len(pruner.layers))
        """Each pool's own layer, under whose name its numbers are saved."""

    def allocate(self, held: Array) -> None:
        """Plan the run, given each layer's held zeros."""
        settings = self.pruner.settings
        sparsity = settings.sparsity if settings.targeted else held.sum() / self.pruner.sizes.sum()
        self.allocation = Allocation(
            settings.allocation, sparsity, self.pools, held, settings.round_to
        )

    def restart(self) -> None:
        """Begin a new ramp at what is pruned now."""
        weights_per_unit = self.pruner.sizes[self.roots] // self.allocation.sizes
        self.allocation.start = self.pruner.pruned[self.roots] // weights_per_unit

    def is_whole(self, fraction: float) -> bool:
        """Whether the mask at `fraction` of the ramp meets the target."""
        return self.allocation.count(fraction) == self.allocation.total

    def measure(self, fraction: float) -> None:
        """Derive from the stored weights what `choose` and the method's formulas need."""

    def choose(self, fraction: float) -> Choice:
        if (cuts := self.pruner.method.own_cuts()) is not None:
            selection, pruned = select_below(cuts, self.kernels), None
        else:
            selection = self.allocation.choose(fraction, self._select)
            pruned = selection.pruned + self.allocation.held
        return Choice(lambda block: self._keep(selection, block), selection.threshold, pruned)

    def fix_ratios(self) -> None:
        """The one ranking of "global_once"."""
        if (self.allocation.final == SHARED).all():
            self.measure(1.0)
            self.allocation.fix_ratios(self._select)

    @property
    def _ranked(self) -> Sequence[Block]:
        return self.pruner.blocks

    def _unit_scores(self, block: Block, span: slice) -> Tensor:
        return self.pruner.method.score(block, span)

    def _score(self, block: Block, span: slice) -> Tensor:
        scores = self._unit_scores(block, span)
        # Held zeros are pruned already, and stand outside the ranking.
        return scores if block.held is None else scores.masked_fill(block.held[span], torch.inf)

    def _select(self, groups: Array, counts: Array) -> Selection:
        return select(self._ranked, self._score, groups, counts, self.kernels, self.pruner.shards)

    def _keep(self, selection: Selection, block: Block) -> Tensor:
        return selection.keep(block, self._score, self.kernels)
