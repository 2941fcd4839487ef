"""Tiles and channels: sets of weights that are ranked by their L2 norm, and go together."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from pdp_lightning._channels.ties import Tie
from pdp_lightning._engine.allocation import Pool
from pdp_lightning._engine.blocks import Array, Block, Piece, pack
from pdp_lightning._engine.shards import local
from pdp_lightning._patterns.chooser import Choice, Chooser
from pdp_lightning._patterns.spec import Tile

if TYPE_CHECKING:
    from pdp_lightning._engine.pruner import Pruner


class UnitChooser(Chooser, ABC):
    """A tensor "per unit" has this rank's units, pool by pool, and then one spare entry.

    The spare one stands for the weights that belong to no unit.
    """

    def __init__(
        self, pruner: Pruner, pools: list[Pool], local_sizes: Sequence[int], roots: Array
    ) -> None:
        super().__init__(pruner)
        self.pools, self.roots = pools, roots
        self._starts = np.cumsum([0, *local_sizes])
        self.norms = self.kernels.upload(np.zeros(self._starts[-1] + 1))
        self._held = torch.zeros_like(self.norms, dtype=torch.bool)
        self._sizes = self.kernels.upload(np.array([*local_sizes, 1]), torch.int64)
        shapes = {pool: (size,) for pool, size in enumerate(local_sizes)}
        hold = pruner.settings.keep_zeros
        self._blocks = [
            Block(pieces, self.norms[span], torch.empty(0), self._held[span] if hold else None)
            for span, pieces in pack(shapes, self.kernels.block_size)
        ]
        pool_of = {layer: number for number, pool in enumerate(pools) for layer in pool.layers}
        self._pool_of = np.array([pool_of[layer] for layer in pruner.layers])
        self._pool_of[roots] = np.arange(len(pools))

    def allocate(self, held: Array) -> None:
        """A unit is held if all its weights are."""
        pruner, counts = self.pruner, np.zeros(len(self.pools), np.int64)
        if pruner.settings.keep_zeros:
            free = self.sums(pruner.matrix_blocks, lambda block: ~_held(block))
            self._held[:-1] = free[:-1] == 0
            for block in pruner.blocks[len(pruner.matrix_blocks) :]:
                _held(block).copy_(self.spread(block, self._held.to(free.dtype), 0))
            parts = [self.kernels.count(own, _held(own)) for own in self._blocks]
            counts = pruner.shards.total(self.kernels.by_layer(self._blocks, parts, len(counts)))
        super().allocate(counts)

    def measure(self, fraction: float) -> None:
        def squares(block: Block) -> Tensor:
            weight = block.weight.to(self.kernels.dtype)
            return torch.mul(weight, weight, out=self.kernels.scratch(len(weight)))

        torch.sqrt(self.sums(self.pruner.matrix_blocks, squares), out=self.norms)

    def choose(self, fraction: float) -> Choice:
        selection = self.allocation.choose(fraction, self._select)
        spare = self._held.new_ones(1)
        keep = torch.cat([*(self._keep(selection, own) for own in self._blocks), spare])
        keep = (keep & ~self._held).to(self.kernels.dtype)
        half = keep.new_full((1,), 0.5)
        return Choice(
            lambda block: self.kernels.at_least(self.spread(block, keep, 1), half),
            selection.threshold[self._pool_of],
        )

    def per_unit(self, per_layer: Array) -> Tensor:
        values = self.kernels.upload(np.append(per_layer[self.roots], 0))
        return values.repeat_interleave(self._sizes, output_size=len(self.norms))

    def sums(self, blocks: Iterable[Block], values: Callable[[Block], Tensor]) -> Tensor:
        """Add up flat `values` of the blocks, per unit."""
        totals = torch.zeros_like(self.norms)
        for block in blocks:
            parts = block.split(values(block).to(totals.dtype))
            for piece, part in zip(block.pieces, parts, strict=True):
                self._add(piece, part, totals)
        return totals

    def spread(self, block: Block, per_unit: Tensor, otherwise: float) -> Tensor:
        """Repeat each unit's value over its weights, in scratch slot 2."""
        per_unit[-1:].fill_(otherwise)
        flat = self.kernels.empty(len(block.keep), slot=2)
        for piece, part in zip(block.pieces, block.split(flat), strict=True):
            self._fill(piece, part, per_unit)
        return flat

    @property
    def _ranked(self) -> Sequence[Block]:
        return self._blocks

    def _unit_scores(self, block: Block, span: slice) -> Tensor:
        return block.weight[span]

    @abstractmethod
    def _add(self, piece: Piece, values: Tensor, totals: Tensor) -> None: ...

    @abstractmethod
    def _fill(self, piece: Piece, target: Tensor, per_unit: Tensor) -> None: ...


class TileChooser(UnitChooser):
    units = "blocks"

    def __init__(self, pruner: Pruner, tile: Tile) -> None:
        layers, area = pruner.layers, tile.outputs * tile.inputs
        self._extents = [tile.extent(layer.input_axis) for layer in layers]
        pools = [Pool(layer.size // area, [layer]) for layer in layers]
        local_sizes = [local(layer.param).numel() // area for layer in layers]
        super().__init__(pruner, pools, local_sizes, np.arange(len(layers)))

    def _add(self, piece: Piece, values: Tensor, totals: Tensor) -> None:
        tiles, units = self._views(piece, values, totals)
        units.add_(tiles.sum(1, keepdim=True).sum(3, keepdim=True))

    def _fill(self, piece: Piece, target: Tensor, per_unit: Tensor) -> None:
        tiles, units = self._views(piece, target, per_unit)
        # One row of each tile first, so that the large copy runs along whole rows.
        tiles.copy_(units.expand(-1, 1, -1, tiles.shape[3], -1).contiguous())

    def _views(self, piece: Piece, weights: Tensor, per_unit: Tensor) -> tuple[Tensor, Tensor]:
        (height, width), (rows, columns, *kernel) = self._extents[piece.layer], piece.shape
        down, across, depth = rows // height, columns // width, math.prod(kernel)
        first_row = piece.rows.start // height if piece.rows else 0
        units = per_unit[self._starts[piece.layer] + first_row * across * depth :]
        return (
            weights.view(down, height, across, width, depth),
            units[: down * across * depth].view(down, 1, across, 1, depth),
        )


class ChannelChooser(UnitChooser):
    units = "channels"

    def __init__(self, pruner: Pruner, ties: Sequence[Tie]) -> None:
        masked = pruner.storage.layers
        index = {layer.name: number for number, layer in enumerate(masked)}
        members = [[index[own.name] for own in tie.masked] for tie in ties]
        pools = [
            Pool(tie.width, [masked[number] for number in own if number < len(pruner.layers)])
            for tie, own in zip(ties, members, strict=True)
        ]
        roots = np.array([own[0] for own in members])
        super().__init__(pruner, pools, [tie.width for tie in ties], roots)

        self._axes: dict[int, int] = {}
        units: dict[int, Array] = {}
        for tie, start in zip(ties, self._starts, strict=False):
            for own in tie.masked:
                number, channels = index[own.name], np.array(own.channels)
                others = units.get(number, self._starts[-1])
                units[number] = np.where(channels < 0, others, start + channels)
                self._axes[number] = own.axis
        self._units = {n: self.kernels.upload(own, torch.int64) for n, own in units.items()}

    def _add(self, piece: Piece, values: Tensor, totals: Tensor) -> None:
        rows, units = self._views(piece, values)
        # Unlike index_add_, this adds in a fixed order on CUDA, which keeps the ranks alike.
        totals.index_put_((units,), rows.sum((0, 2)), accumulate=True)

    def _fill(self, piece: Piece, target: Tensor, per_unit: Tensor) -> None:
        rows, units = self._views(piece, target)
        rows.copy_(per_unit[units, None])

    def _views(self, piece: Piece, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The weights with their channels on the middle axis, and each channel's unit."""
        axis, units = self._axes[piece.layer], self._units[piece.layer]
        rows = weights.view(math.prod(piece.shape[:axis]), piece.shape[axis], -1)
        return rows, units if axis else piece.of(units)


def _held(block: Block) -> Tensor:
    assert block.held is not None
    return block.held
