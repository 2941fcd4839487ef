"""The engine's one copy of the prunable weights, and its link to the model's parameters."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from pdp_lightning._engine.blocks import Block, pack
from pdp_lightning._engine.kernels import Kernels
from pdp_lightning._engine.layers import Layer
from pdp_lightning._engine.shards import local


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
    ) -> None:
        self.layers = layers
        self.blocks: list[Block] = []
        self.tensors: list[dict[str, Tensor]] = [{} for _ in layers]
        """For each layer: "weight", "keep", "held" if any, and the method's own tensors."""
        self._staging: dict[Block, tuple[Tensor, list[Tensor]]] = {}
        self._stored: dict[Block, list[Tensor]] = {}

        families: dict[tuple[torch.dtype, Hashable], dict[int, torch.Size]] = defaultdict(dict)
        for index, (layer, owner) in enumerate(zip(layers, owners, strict=True)):
            families[layer.param.dtype, owner][index] = local(layer.param).shape
        for (dtype, _), shapes in families.items():
            dtypes = {"weight": dtype, "keep": torch.bool} | dict.fromkeys(extra, kernels.dtype)
            self._allocate(shapes, dtypes | ({"held": torch.bool} if hold else {}), kernels)
        for block in self.blocks:
            block.keep.fill_(True)
            self.store(block)

    def live(self, block: Block) -> list[Tensor]:
        """The block's pieces of the parameters. Looked up anew: users may replace `.data`."""
        return [piece.of(local(self.layers[piece.layer].param)) for piece in block.pieces]

    def grads(self, block: Block) -> list[Tensor | None]:
        grads = [self.layers[piece.layer].param.grad for piece in block.pieces]
        pairs = zip(block.pieces, grads, strict=True)
        return [None if grad is None else piece.of(local(grad)) for piece, grad in pairs]

    def read(self, block: Block, parts: Sequence[Tensor | None]) -> Tensor:
        """`parts` as one flat tensor, valid until the next read or write. None reads as zeros."""
        if (flat := _as_flat(parts)) is not None:
            return flat
        flat, views = self._staging[block]
        if any(part is None for part in parts):
            flat.zero_()
        _copy(views, parts)
        return flat

    def write(self, block: Block, parts: Sequence[Tensor | None], values: Tensor) -> Tensor:
        """Write flat `values` to `parts`, and return them as they now read."""
        if (flat := _as_flat(parts)) is not None:
            return flat.copy_(values)
        flat, views = self._staging[block]
        flat.copy_(values)
        _copy(parts, views)
        return flat

    def store(self, block: Block) -> None:
        """Parameters to stored weights."""
        _copy(self._stored[block], self.live(block))

    def restore(self, block: Block) -> None:
        """Stored weights to parameters."""
        _copy(self.live(block), self._stored[block])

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

        packed = list(pack(shapes, kernels.block_size))
        largest = max((span.stop - span.start for span, _ in packed), default=0)
        staging = flats["weight"].new_empty(largest)
        for span, pieces in packed:
            own = {name: flat[span] for name, flat in flats.items()}
            block = Block(pieces, own.pop("weight"), own.pop("keep"), own.pop("held", None), own)
            flat = staging[: span.stop - span.start]
            self.blocks.append(block)
            self._staging[block] = flat, block.split(flat)
            self._stored[block] = block.split(block.weight)


def _as_flat(parts: Sequence[Tensor | None]) -> Tensor | None:
    only = parts[0] if len(parts) == 1 else None
    return only.view(-1) if only is not None and only.is_contiguous() else None


def _copy(targets: Sequence[Tensor | None], sources: Sequence[Tensor | None]) -> None:
    pairs = zip(targets, sources, strict=True)
    present = [(t, s) for t, s in pairs if t is not None and s is not None]
    if present:
        torch._foreach_copy_([target for target, _ in present], [source for _, source in present])
