"""The engine's one copy of the prunable weights, and its link to the model's parameters."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, cast

import torch
from torch import Tensor

from pdp_lightning._engine.blocks import Block, pack
from pdp_lightning._engine.kernels import Kernels
from pdp_lightning._engine.layers import Layer
from pdp_lightning._engine.shards import is_sharded, local


class Storage:
    """Flat tensors, seen both as layers and as blocks.

    Layers share a block only if they share a dtype and an `owner`: the optimizers that step them.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        owners: Sequence[Hashable],
        kernels: Kernels,
        extra: Sequence[str],
        hold: bool,
        row_multiples: Sequence[int],
    ) -> None:
        self.layers, self._row_multiples = layers, row_multiples
        self.blocks: list[Block] = []
        self.tensors: list[dict[str, Tensor]] = [{} for _ in layers]
        """For each layer: "weight", "keep", "held" if any, and the method's own tensors."""
        self._staging: dict[Block, _Buffer] = {}
        self._stored: dict[Block, _Buffer] = {}
        self._params: dict[Block, list[Tensor]] = {}
        self._windows: dict[Block, _Window] = {}
        self._sharded = any(is_sharded(layer.param) for layer in layers)

        families: dict[tuple[torch.dtype, Hashable], dict[int, torch.Size]] = defaultdict(dict)
        for index, (layer, owner) in enumerate(zip(layers, owners, strict=True)):
            families[layer.param.dtype, owner][index] = local(layer.param).shape
        for (dtype, _), shapes in families.items():
            dtypes = {"weight": dtype, "keep": torch.bool} | dict.fromkeys(extra, kernels.dtype)
            self._allocate(shapes, dtypes | ({"held": torch.bool} if hold else {}), kernels)
        for block in self.blocks:
            block.keep.fill_(True)
            self.store(block)

    def read(self, block: Block) -> Tensor:
        """The block's part of the parameters, flat. Valid until the next read or write."""
        window = self._window(block)
        return window.copy_to(self._staging[block]) if window.flat is None else window.flat

    def reread(self, block: Block) -> Tensor:
        """The same, without copying, if the last read or write was of this block.

        Values that are computed into this tensor need no further copy in `write`.
        """
        flat = self._window(block).flat if len(block.pieces) == 1 else None
        return self._staging[block].flat if flat is None else flat

    def write(self, block: Block, values: Tensor) -> Tensor:
        """Write flat `values` to the parameters, and return them as they now read."""
        window, staging = self._window(block), self._staging[block]
        flat = staging.flat if window.flat is None else window.flat
        if values is not flat:
            flat.copy_(values)
        if window.flat is None:
            torch._foreach_copy_(window.parts, staging.parts)
        return flat

    def read_gradient(self, block: Block) -> Tensor:
        return self._gather(block, self._grads(block))

    @contextmanager
    def gradient(self, block: Block) -> Iterator[Tensor]:
        """The block's gradient, flat, to change in place. Zeros stand in for a missing one."""
        parts = self._grads(block)
        yield self._gather(block, parts)
        if _as_flat(parts) is None:
            with torch.no_grad():
                torch._foreach_copy_(parts, self._staging[block].parts)

    @torch.no_grad()
    def scale_gradient(self, block: Block, factor: Tensor) -> None:
        parts = self._grads(block)
        flat, views = self._staging[block]
        torch._foreach_mul_(parts, views if factor is flat else block.split(factor))

    def store(self, block: Block) -> None:
        """Parameters to stored weights."""
        self._window(block).copy_to(self._stored[block])

    def restore(self, block: Block) -> None:
        """Stored weights to parameters."""
        torch._foreach_copy_(self._window(block).parts, self._stored[block].parts)

    @torch.no_grad()
    def _gather(self, block: Block, parts: list[Tensor]) -> Tensor:
        if (flat := _as_flat(parts)) is not None:
            return flat
        flat, views = self._staging[block]
        torch._foreach_copy_(views, parts)
        return flat

    def _grads(self, block: Block) -> list[Tensor]:
        grads = [param.grad for param in self._params[block]]
        if any(grad is None for grad in grads):
            return [
                block.weight.new_zeros(piece.shape) if grad is None else piece.of(local(grad))
                for piece, grad in zip(block.pieces, grads, strict=True)
            ]
        return self._pieces(block, cast(list[Tensor], grads))

    def _pieces(self, block: Block, tensors: list[Tensor]) -> list[Tensor]:
        if self._sharded or block.has_cut_layer:
            return [piece.of(local(t)) for piece, t in zip(block.pieces, tensors, strict=True)]
        return tensors

    def _window(self, block: Block) -> _Window:
        params = self._params[block]
        # Users may replace `.data`. A window holds the old memory, so its address is not reused.
        plain = [] if self._sharded else params
        places = [*map(Tensor.data_ptr, plain), *map(Tensor.stride, plain)]
        window = self._windows.get(block)
        if window is None or self._sharded or window.places != places:
            parts = [piece.of(local(p)) for piece, p in zip(block.pieces, params, strict=True)]
            window = self._windows[block] = _Window(places, parts)
        return window

    def _allocate(
        self, shapes: dict[int, torch.Size], dtypes: dict[str, torch.dtype], kernels: Kernels
    ) -> None:
        sizes = [shape.numel() for shape in shapes.values()]
        flats = {
            name: torch.zeros(sum(sizes), dtype=dtype, device=kernels.device)
            for name, dtype in dtypes.items()
        }
        for name, flat in flats.items():
            for (index, shape), part in zip(shapes.items(), flat.split(sizes), strict=True):
                self.tensors[index][name] = part.view(shape)

        packed = list(pack(shapes, kernels.block_size, self._row_multiples))
        largest = max((span.stop - span.start for span, _ in packed), default=0)
        staging = flats["weight"].new_empty(largest)
        for span, pieces in packed:
            own = {name: flat[span] for name, flat in flats.items()}
            block = Block(pieces, own.pop("weight"), own.pop("keep"), own.pop("held", None), own)
            flat = staging[: span.stop - span.start]
            self.blocks.append(block)
            self._staging[block] = _Buffer(flat, block.split(flat))
            self._stored[block] = _Buffer(block.weight, block.split(block.weight))
            self._params[block] = [self.layers[piece.layer].param for piece in pieces]


class _Buffer(NamedTuple):
    flat: Tensor
    parts: list[Tensor]


class _Window:
    """A block's part of the parameters' memory. Writes here spare graphs that outlive a batch."""

    def __init__(self, places: object, parts: list[Tensor]) -> None:
        self.places, self.parts, self.flat = places, parts, _as_flat(parts)
        joinable = len(parts) > 1 and all(part.is_contiguous() for part in parts)
        self._rows = [part.view(-1) for part in parts] if joinable else None

    def copy_to(self, buffer: _Buffer) -> Tensor:
        if self._rows:  # On a CPU, one cat is quicker than many copies.
            return torch.cat(self._rows, out=buffer.flat)
        torch._foreach_copy_(buffer.parts, self.parts)
        return buffer.flat


def _as_flat(parts: list[Tensor]) -> Tensor | None:
    return parts[0].data.view(-1) if len(parts) == 1 and parts[0].is_contiguous() else None
