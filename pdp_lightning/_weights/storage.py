"""The engine's one copy of the prunable weights, and its link to the model's parameters."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from pdp_lightning._weights.blocks import Array, Block, pack
from pdp_lightning._weights.kernels import choose_kernels
from pdp_lightning._weights.layers import Layer, parameter_groups
from pdp_lightning._weights.shards import Shards, is_sharded, local

# From this many weights on, it pays to save memory, and to compile the formulas.
LARGE = 2**20


class Storage:
    """Flat tensors, seen both as layers and as blocks.

    `matrices` are pruned and counted. `followers`, such as a channel's bias, are only masked, and
    come after them. Layers share a block if they share that role, a dtype and their optimizers.
    """

    def __init__(
        self,
        matrices: list[Layer],
        followers: list[Layer],
        optimizers: Sequence[Optimizer],
        statistics: Mapping[str, bool],
        hold: bool,
        row_multiples: Sequence[int] | None,
    ) -> None:
        """Without `row_multiples`, each layer is one whole block.

        `statistics` says of each whether float16 will do. A large model then keeps it so.
        """
        self.matrices, self.layers = matrices, matrices + followers
        layers, params = self.layers, [layer.param for layer in self.layers]
        if len(devices := {local(param).device for param in params}) > 1:
            raise ValueError(
                f"The prunable weights lie on several devices ({sorted(map(str, devices))}). "
                "Move them to one, or use `include` to prune those on one device."
            )
        self.kernels = choose_kernels(devices.pop(), {param.dtype for param in params})
        self.shards, self.sizes = Shards(params), np.array([layer.size for layer in matrices])
        self.holds_zeros, self._row_multiples = hold, row_multiples
        self.blocks: list[Block] = []
        self.tensors: list[dict[str, Tensor]] = [{} for _ in layers]
        """For each layer: "weight", "keep", "held" if any, and the method's statistics."""
        self._staging: dict[Block, _Buffer] = {}
        self._stored: dict[Block, _Buffer] = {}
        self._params: dict[Block, list[Tensor]] = {}
        self._windows: dict[Block, _Window] = {}
        self._sharded = any(is_sharded(layer.param) for layer in layers)

        families: dict[tuple, dict[int, torch.Size]] = defaultdict(dict)
        groups = [parameter_groups(layers, optimizer) for optimizer in optimizers]
        for index, param in enumerate(params):
            stepped_by = tuple(bool(by_layer[index]) for by_layer in groups)
            families[param.dtype, index < len(matrices), stepped_by][index] = local(param).shape
        flags = dict.fromkeys(["keep", "held"] if hold else ["keep"], torch.bool)
        wide = self.kernels.dtype
        self.is_large = self.sizes.sum() >= LARGE and wide == torch.float32
        kept_as = {n: torch.half if self.is_large and x else wide for n, x in statistics.items()}
        for (dtype, *_), shapes in families.items():
            self._allocate(shapes, {"weight": dtype} | flags | kept_as)
        self.matrix_blocks = [block for block in self.blocks if not self.follows(block)]
        for block in self.blocks:
            block.keep.fill_(True)
            self.store(block)

    def follows(self, block: Block) -> bool:
        return block.pieces[0].layer >= len(self.matrices)

    def per_matrix(self, parts: list[Tensor]) -> Array:
        """From this rank's figures for the pieces of `matrix_blocks` to each layer's total."""
        return self.kernels.by_layer(self.matrix_blocks, parts, len(self.matrices))

    def zeros(self) -> Array:
        """Each matrix's zeros, counted in the model's own parameters."""
        parts = [self.kernels.zeros(block, self.read(block)) for block in self.matrix_blocks]
        return self.shards.total(self.per_matrix(parts))

    def read(self, block: Block) -> Tensor:
        """The block's part of the parameters, flat. Valid until the next read or write."""
        window = self._window(block)
        return window.copy_to(self._staging[block]) if window.flat is None else window.flat

    def write(self, block: Block, values: Tensor) -> Tensor:
        """Write flat `values` to the parameters, and return them as they now read."""
        return self.fill(block, lambda _, flat: flat.copy_(values))

    def fill(self, block: Block, formula: Callable[[Block, Tensor], object]) -> Tensor:
        """The same, with a formula that writes the values into the flat tensor that it is given."""
        window, staging = self._window(block), self._staging[block]
        flat = staging.flat if window.flat is None else window.flat
        formula(block, flat)
        if window.flat is None:
            torch._foreach_copy_(window.parts, staging.parts)
        return flat

    def read_gradient(self, block: Block) -> Tensor:
        return self._gather(block, self._grads(block)).flat

    @contextmanager
    def gradient(self, block: Block) -> Iterator[Tensor]:
        """The block's gradient, flat, to change in place. Zeros stand in for a missing one."""
        parts = self._grads(block)
        yield (buffer := self._gather(block, parts)).flat
        if buffer.parts is not parts:
            with torch.no_grad():
                torch._foreach_copy_(parts, buffer.parts)

    def gradient_rms(self, blocks: Sequence[Block]) -> Tensor:
        """The root mean square of these blocks' gradients, over all ranks."""
        totals = self.kernels.upload(np.array([0, sum(len(block.keep) for block in blocks)]))
        for block in blocks:
            grad = self.read_gradient(block).to(self.kernels.dtype)
            totals[0] += torch.dot(grad, grad)
        squares, count = self.shards.add(totals)
        return (squares / count).sqrt()

    def store(self, block: Block) -> None:
        """Parameters to stored weights."""
        self._window(block).copy_to(self._stored[block])

    def restore(self, block: Block) -> None:
        """Stored weights to parameters."""
        torch._foreach_copy_(self._window(block).parts, self._stored[block].parts)

    @torch.no_grad()
    def _gather(self, block: Block, parts: list[Tensor]) -> _Buffer:
        if (flat := _as_flat(parts)) is not None:
            return _Buffer(flat, parts)
        buffer = self._staging[block]
        if block.weight.dtype == torch.half and any(x.dtype != torch.half for x in parts):
            buffer = _Buffer(flat := buffer.flat.float(), block.split(flat))  # As under LoRA.
        torch._foreach_copy_(buffer.parts, parts)
        return buffer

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
        places = [
            *map(Tensor.data_ptr, plain),
            *map(Tensor.stride, plain),
            *map(Tensor.numel, plain),
        ]
        window = self._windows.get(block)
        if window is None or self._sharded or window.places != places:
            for piece in block.pieces:
                self._check_shape(piece.layer)
            parts = [piece.of(local(p)) for piece, p in zip(block.pieces, params, strict=True)]
            window = self._windows[block] = _Window(places, parts)
        return window

    def _check_shape(self, index: int) -> None:
        layer, stored = self.layers[index], self.tensors[index]["weight"]
        if (shape := local(layer.param).shape) != stored.shape:
            raise ValueError(
                f"{layer.name} was reshaped from {list(stored.shape)} to {list(shape)} while it "
                "was being pruned. Put a new layer or nn.Parameter in its place, which then joins "
                "the run, or name it in `exclude`."
            )

    def _allocate(self, shapes: dict[int, torch.Size], dtypes: dict[str, torch.dtype]) -> None:
        sizes = [shape.numel() for shape in shapes.values()]
        flats = {
            name: torch.zeros(sum(sizes), dtype=dtype, device=self.kernels.device)
            for name, dtype in dtypes.items()
        }
        for name, flat in flats.items():
            for (index, shape), part in zip(shapes.items(), flat.split(sizes), strict=True):
                self.tensors[index][name] = part.view(shape)

        if self._row_multiples is None:
            packed = list(pack(shapes, 1, [len(layer.param) for layer in self.layers]))
        else:
            packed = list(pack(shapes, self.kernels.block_size, self._row_multiples))
        largest = max((span.stop - span.start for span, _ in packed), default=0)
        staging = flats["weight"].new_empty(largest)
        for span, pieces in packed:
            rest = {name: flat[span] for name, flat in flats.items()}
            weight, keep, held = rest.pop("weight"), rest.pop("keep"), rest.pop("held", None)
            block = Block(pieces, weight, keep, held, statistics=rest)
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
