"""Chunks: the unit in which weights are processed.

Large layers are cut and small ones are packed into flat chunks of bounded size. That bounds
temporary memory, keeps a chunk in cache on a CPU, and makes one kernel serve many layers on a GPU.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of one layer, or all of it if `rows` is None."""

    layer: int
    rows: slice | None
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def of(self, tensor: Tensor) -> Tensor:
        return tensor if self.rows is None else tensor[self.rows]


@dataclass(eq=False)
class Chunk:
    """Flat tensors over the same pieces."""

    pieces: list[Piece]
    weight: Tensor
    """The stored weights: what the optimizer updates."""
    keep: Tensor
    """The hard decision."""
    held: Tensor | None = None
    """Zeros that the model arrived with and must keep."""
    statistics: dict[str, Tensor] = field(default_factory=dict)
    """What the method keeps for each weight."""

    @cached_property
    def layers(self) -> Array:
        return np.array([piece.layer for piece in self.pieces])

    @cached_property
    def has_cut_layer(self) -> bool:
        return any(piece.rows is not None for piece in self.pieces)

    @cached_property
    def offsets(self) -> Array:
        return np.cumsum([0] + [piece.size for piece in self.pieces])

    @cached_property
    def device_layers(self) -> Tensor:
        return torch.tensor(self.layers, device=self.weight.device)

    @cached_property
    def device_offsets(self) -> Tensor:
        return torch.tensor(self.offsets, device=self.weight.device)

    def take(self, get: Callable[[Chunk], Tensor], dtype: torch.dtype = torch.float32) -> Tensor:
        """A flat tensor that depends on the chunk. Formulas get those this way, to be fusable."""
        return get(self)

    def shortened(self, factor: int, dtype: torch.dtype) -> Chunk:
        """A chunk of zeros over the same layers, with one entry for every `factor` weights."""
        pieces = [Piece(piece.layer, None, (piece.size // factor,)) for piece in self.pieces]
        values = self.weight.new_zeros(len(self.weight) // factor, dtype=dtype)
        return Chunk(pieces, values, keep=torch.empty(0))

    def split(self, flat: Tensor) -> list[Tensor]:
        """Views of `flat` in the shapes of the pieces."""
        parts = flat.split([piece.size for piece in self.pieces])
        return [part.view(piece.shape) for part, piece in zip(parts, self.pieces, strict=True)]


def pack(
    shapes: Mapping[int, Sequence[int]], limit: int, row_multiples: Sequence[int] = ()
) -> Iterator[tuple[slice, list[Piece]]]:
    """Lay layers end to end, and give each chunk's range and pieces.

    A chunk holds at most `limit` weights, unless the rows that must stay together have more.
    """
    start = stop = 0
    pieces: list[Piece] = []
    for layer, shape in shapes.items():
        for piece in _cut(layer, tuple(shape), limit, row_multiples[layer] if row_multiples else 1):
            if pieces and stop - start + piece.size > limit:
                yield slice(start, stop), pieces
                start, pieces = stop, []
            pieces.append(piece)
            stop += piece.size
    if pieces:
        yield slice(start, stop), pieces


def _cut(layer: int, shape: tuple[int, ...], limit: int, multiple: int) -> Iterator[Piece]:
    size = math.prod(shape)
    if size > limit:
        step = max(1, limit // (size // shape[0] * multiple)) * multiple
        for row in range(0, shape[0], step):
            stop = min(row + step, shape[0])
            yield Piece(layer, slice(row, stop), (stop - row, *shape[1:]))
    elif size:  # A rank's shard of a small layer can be empty.
        yield Piece(layer, None, shape)
