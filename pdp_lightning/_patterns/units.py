"""Tiles and channels: sets of weights that go together.

A unit's score is the L2 norm of its weights' scores, or their sum if those are signed.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pdp_lightning._channels.ties import Tie
from pdp_lightning._patterns.allocation import AllocationSpec, Pool
from pdp_lightning._patterns.budget import Demand
from pdp_lightning._patterns.chooser import BlockCut, Choice, Chooser, Scorer
from pdp_lightning._patterns.spec import Tile
from pdp_lightning._weights.blocks import Array, Block, Piece
from pdp_lightning._weights.storage import Storage


class UnitChooser(Chooser, ABC):
    """Units lie in blocks of their own, whose `weight` holds their scores."""

    def __init__(self, storage: Storage, scorer: Scorer, units_of: dict[Block, Block]) -> None:
        super().__init__(storage, scorer)
        self.units_of, self._ranked = units_of, list(dict.fromkeys(units_of.values()))
        self.pulls: dict[Block, Tensor] = {}
        """For each unit, the gradient of its mask, or that of its score in a single formula."""
        self._pool_of = np.arange(len(storage.matrices))

    def allocate(
        self, spec: AllocationSpec, goal: float | Demand | None, round_to: int | None, held: Array
    ) -> None:
        """A unit is held if all its weights are."""
        storage, counts = self.storage, np.zeros(len(self.pools), np.int64)
        if storage.holds_zeros:
            for units, free in self._sums(storage.matrix_blocks, lambda b: ~_held(b)).items():
                units.held = free == 0
            for block in filter(storage.follows, storage.blocks):
                held_units = _held(self.units_of[block]).to(self.kernels.dtype)
                _held(block).copy_(self.spread(block, held_units, 0))
            parts = [self.kernels.count(units, _held(units)) for units in self._ranked]
            counts = storage.shards.total(self.kernels.by_layer(self._ranked, parts, len(counts)))
        super().allocate(spec, goal, round_to, counts)

    def measure(self, fraction: float) -> None:
        def terms(block: Block) -> Tensor:
            scores = self.scorer.of(block.weight.to(self.kernels.dtype), block, slice(None))
            return scores if self.scorer.signed else scores * scores

        for units, sums in self._sums(self.storage.matrix_blocks, terms).items():
            units.weight = sums if self.scorer.signed else sums.sqrt_()

    def choose(self, fraction: float) -> Choice:
        selection, kept = self.allocation.choose(fraction, self._select), {}
        for units in self._ranked:
            keep = self._keep(selection, units)
            kept[units] = (keep if units.held is None else keep & ~units.held).to(units.weight)
        half = self.kernels.upload(np.array([0.5]))
        return Choice(
            lambda b: self.kernels.at_least(self.spread(b, kept[self.units_of[b]], 1), half),
            selection.threshold[self._pool_of],
        )

    def set_thresholds(self, thresholds: Array) -> None:
        super().set_thresholds(thresholds[self.roots])

    def thresholds_of(self, block: Block) -> Tensor:
        return super().thresholds_of(self.units_of[block])

    def before_gradients(self, blocks: Sequence[Block], pulls: Callable[[Block], Tensor]) -> None:
        self.pulls = self._sums(blocks, pulls)

    def cut(self, block: Block, cooled: float, traced: bool = False) -> BlockCut:
        return _UnitCut(self, block, cooled, traced)

    @abstractmethod
    def spread(self, block: Block, per_unit: Tensor, otherwise: float) -> Tensor:
        """Repeat each unit's value over its weights. Weights in no unit get `otherwise`."""

    @abstractmethod
    def _add(self, block: Block, values: Tensor, totals: Tensor) -> None: ...

    def _unit_scores(self, block: Block, span: slice) -> Tensor:
        return block.weight[span]

    def _sums(
        self, blocks: Iterable[Block], values: Callable[[Block], Tensor]
    ) -> dict[Block, Tensor]:
        """Add up flat `values` of the blocks, per unit."""
        totals = {units: torch.zeros_like(units.weight) for units in self._ranked}
        for block in blocks:
            self._add(block, values(block).to(self.kernels.dtype), totals[self.units_of[block]])
        return totals


class _UnitCut(BlockCut):
    _chooser: UnitChooser

    @cached_property
    def score(self) -> Tensor:  # type: ignore[override]
        units = self._chooser.units_of[self._block]
        return self._chooser.lifted(units, units.weight).expand_as(units.weight)

    def spread(self, per_unit: Tensor) -> Tensor:
        return self._chooser.spread(self._block, per_unit, 1)

    def chain(self, mask: Tensor, slope: Tensor, weight: Tensor, grad: Tensor) -> Tensor:
        return self.spread(mask).mul_(grad).add_(self._through_units(slope))

    def pull_back(self, by_score: Tensor) -> Tensor:
        return self._through_units(1)  # A unit reaches over blocks, so `pulls` has the sums.

    def _for_weights(self, per_unit: Tensor, otherwise: float) -> Tensor:
        return self._chooser.spread(self._block, per_unit.expand_as(self.score), otherwise)

    def _through_units(self, slope: Tensor | int) -> Tensor:
        """A bias or a norm's scale is masked, but is no part of its unit's score."""
        chooser = self._chooser
        if chooser.storage.follows(self._block):
            return self.score.new_zeros(1)
        by_unit = slope * chooser.pulls[chooser.units_of[self._block]]
        if chooser.scorer.signed:
            by_score = chooser.spread(self._block, by_unit, 0)
        else:  # The derivative of a norm X by one of its terms x is x / X.
            by_unit /= self.score.clamp_min(torch.finfo(self._dtype).tiny)
            by_score = chooser.spread(self._block, by_unit, 0).mul_(self._weight_scores.detach())
        return self._through_scores(by_score)


class TileChooser(UnitChooser):
    units = "blocks"

    def __init__(self, storage: Storage, scorer: Scorer, tile: Tile) -> None:
        area, dtype = tile.outputs * tile.inputs, storage.kernels.dtype
        super().__init__(storage, scorer, {b: b.shortened(area, dtype) for b in storage.blocks})
        self.pools = [Pool(layer.size // area, [layer]) for layer in storage.matrices]
        self._stretches = {block: self._lay_out(block, tile) for block in storage.blocks}

    def spread(self, block: Block, per_unit: Tensor, otherwise: float) -> Tensor:
        flat = per_unit.new_empty(len(block.keep))
        for tiles, units in self._views(block, flat, per_unit):
            # One row of each tile first, so that the large copy runs along whole rows.
            tiles.copy_(units.expand(-1, 1, -1, tiles.shape[3], -1).contiguous())
        return flat

    def _add(self, block: Block, values: Tensor, totals: Tensor) -> None:
        for tiles, units in self._views(block, values, totals):
            units.add_(tiles.sum(1, keepdim=True).sum(3, keepdim=True))

    def _lay_out(self, block: Block, tile: Tile) -> list[tuple[int, ...]]:
        """The shapes of the block's rows of tiles. Neighbouring pieces that lie alike share one."""
        shapes: list[tuple[int, ...]] = []
        for piece in block.pieces:
            layer = self.storage.layers[piece.layer]
            height, width = tile.extent(layer.input_axis - layer.is_stack)
            rows, columns, *kernel = piece.shape
            if layer.is_stack:
                rows, columns = rows * columns, kernel.pop()
            row = height, columns // width, width, math.prod(kernel)
            above = shapes.pop()[0] if shapes and shapes[-1][1:] == row else 0
            shapes.append((above + rows // height, *row))
        return shapes

    def _views(
        self, block: Block, weights: Tensor, per_unit: Tensor
    ) -> Iterable[tuple[Tensor, Tensor]]:
        shapes = self._stretches[block]
        pooled = [(down, 1, across, 1, depth) for down, _, across, _, depth in shapes]
        return zip(_parts(weights, shapes), _parts(per_unit, pooled), strict=True)


class ChannelChooser(UnitChooser):
    """All channels are one block of units, with a piece for each tie."""

    def __init__(self, storage: Storage, scorer: Scorer, ties: Sequence[Tie]) -> None:
        heads = [tie.is_heads for tie in ties]
        self.units = "heads" if all(heads) else "channels" + " and heads" * any(heads)
        starts = np.cumsum([0, *(tie.width for tie in ties)])
        pieces = [Piece(pool, None, (tie.width,)) for pool, tie in enumerate(ties)]
        units = Block(pieces, storage.kernels.upload(np.zeros(starts[-1])), torch.empty(0))
        super().__init__(storage, scorer, dict.fromkeys(storage.blocks, units))

        index = {layer.name: number for number, layer in enumerate(storage.layers)}
        self.roots = np.array([index[tie.masked[0].name] for tie in ties])
        self.pools, self._axes = [], {}
        places: dict[int, Array] = {}
        for pool, (tie, start) in enumerate(zip(ties, starts, strict=False)):
            matrices = [n for part in tie.masked if (n := index[part.name]) < len(storage.matrices)]
            self.pools.append(Pool(tie.width, [storage.layers[number] for number in matrices], tie))
            self._pool_of[matrices] = pool
            for part in tie.masked:
                number, channels = index[part.name], np.array(part.channels)
                others = places.get(number, starts[-1])
                places[number] = np.where(channels < 0, others, start + channels)
                self._axes[number] = part.axis
        self._pool_of[self.roots] = np.arange(len(ties))
        self._places = {n: self.kernels.upload(found, torch.int64) for n, found in places.items()}
        """Each channel's unit. One past the last stands for none."""

    def spread(self, block: Block, per_unit: Tensor, otherwise: float) -> Tensor:
        flat = per_unit.new_empty(len(block.keep))
        padded = torch.nn.functional.pad(per_unit, (0, 1), value=otherwise)
        for rows, places in self._views(block, flat):
            rows.copy_(padded[places, None])
        return flat

    def _add(self, block: Block, values: Tensor, totals: Tensor) -> None:
        padded = totals.new_zeros(len(totals) + 1)
        for rows, places in self._views(block, values):
            # Unlike index_add_, this adds in a fixed order on CUDA, which keeps the ranks alike.
            padded.index_put_((places,), rows.sum((0, 2)), accumulate=True)
        totals += padded[:-1]

    def _views(self, block: Block, flat: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
        """Each piece with its channels on the middle axis, and each channel's unit."""
        for piece, part in zip(block.pieces, block.split(flat), strict=True):
            axis, places = self._axes[piece.layer], self._places[piece.layer]
            rows = part.view(math.prod(piece.shape[:axis]), piece.shape[axis], -1)
            yield rows, places if axis else piece.of(places)


def _parts(flat: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    parts = flat.split([math.prod(shape) for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def _held(block: Block) -> Tensor:
    assert block.held is not None
    return block.held
