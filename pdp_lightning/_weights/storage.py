"""The engine's one copy of the prunable weights, and its link to the model's parameters."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from pdp_lightning._weights.chunks import Array, Chunk, pack
from pdp_lightning._weights.kernels import choose_kernels
from pdp_lightning._weights.layers import Layer, parameter_groups
from pdp_lightning._weights.shards import Shards, is_sharded, local

# From this many weights on, it pays to save memory, and to compile the formulas.
LARGE = 2**20


class Storage:
    """Flat tensors, seen both as layers and as chunks.

    `matrices` are pruned and counted. `followers`, such as a channel's bias, are only masked, and
    come after them. Layers share a chunk if they share that role, a dtype and their optimizers.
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
        """Without `row_multiples`, each layer is one whole chunk.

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
        self.chunks: list[Chunk] = []
        self.tensors: list[dict[str, Tensor]] = [{} for _ in layers]
        """For each layer: "weight", "keep", "held" if any, and the method's statistics."""
        self._staging: dict[Chunk, _Buffer] = {}
        self._stored: dict[Chunk, _Buffer] = {}
        self._params: dict[Chunk, list[Tensor]] = {}
        self._windows: dict[Chunk, _Window] = {}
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
        self.matrix_chunks = [chunk for chunk in self.chunks if not self.follows(chunk)]
        for chunk in self.chunks:
            chunk.keep.fill_(True)
            self.store(chunk)

    def follows(self, chunk: Chunk) -> bool:
        return chunk.pieces[0].layer >= len(self.matrices)

    def per_matrix(self, parts: list[Tensor]) -> Array:
        """From this rank's figures for the pieces of `matrix_chunks` to each layer's total."""
        return self.kernels.by_layer(self.matrix_chunks, parts, len(self.matrices))

    def zeros(self) -> Array:
        """Each matrix's zeros, counted in the model's own parameters."""
        parts = [self.kernels.zeros(chunk, self.read(chunk)) for chunk in self.matrix_chunks]
        return self.shards.total(self.per_matrix(parts))

    def read(self, chunk: Chunk) -> Tensor:
        """The chunk's part of the parameters, flat. Valid until the next read or write."""
        window = self._window(chunk)
        return window.copy_to(self._staging[chunk]) if window.flat is None else window.flat

    def write(self, chunk: Chunk, values: Tensor) -> None:
        with self.writing(chunk) as flat:
            flat.copy_(values)

    @contextmanager
    def writing(self, chunk: Chunk) -> Iterator[Tensor]:
        """What is written into this flat tensor goes to the chunk's part of the parameters."""
        window, staging = self._window(chunk), self._staging[chunk]
        yield staging.flat if window.flat is None else window.flat
        if window.flat is None:
            torch._foreach_copy_(window.parts, staging.parts)

    def read_gradient(self, chunk: Chunk) -> Tensor:
        return self._gather(chunk, self._grads(chunk)).flat

    @contextmanager
    def gradient(self, chunk: Chunk) -> Iterator[Tensor]:
        """The chunk's gradient, flat, to change in place. Zeros stand in for a missing one."""
        parts = self._grads(chunk)
        yield (buffer := self._gather(chunk, parts)).flat
        if buffer.parts is not parts:
            with torch.no_grad():
                torch._foreach_copy_(parts, buffer.parts)

    def gradient_rms(self, chunks: Sequence[Chunk]) -> Tensor:
        """The root mean square of these chunks' gradients, over all ranks."""
        totals = self.kernels.upload(np.array([0, sum(len(chunk.keep) for chunk in chunks)]))
        for chunk in chunks:
            grad = self.read_gradient(chunk).to(self.kernels.dtype)
            totals[0] += torch.dot(grad, grad)
        squares, count = self.shards.add(totals)
        return (squares / count).sqrt()

    def store(self, chunk: Chunk) -> None:
        """Parameters to stored weights."""
        self._window(chunk).copy_to(self._stored[chunk])

    def restore(self, chunk: Chunk) -> None:
        """Stored weights to parameters."""
        torch._foreach_copy_(self._window(chunk).parts, self._stored[chunk].parts)

    @torch.no_grad()
    def _gather(self, chunk: Chunk, parts: list[Tensor]) -> _Buffer:
        if (flat := _as_flat(parts)) is not None:
            return _Buffer(flat, parts)
        buffer = self._staging[chunk]
        if chunk.weight.dtype == torch.half and any(x.dtype != torch.half for x in parts):
            buffer = _Buffer(flat := buffer.flat.float(), chunk.split(flat))  # As under LoRA.
        torch._foreach_copy_(buffer.parts, parts)
        return buffer

    def _grads(self, chunk: Chunk) -> list[Tensor]:
        grads = [param.grad for param in self._params[chunk]]
        if any(grad is None for grad in grads):
            return [
                chunk.weight.new_zeros(piece.shape) if grad is None else piece.of(local(grad))
                for piece, grad in zip(chunk.pieces, grads, strict=True)
            ]
        return self._pieces(chunk, cast(list[Tensor], grads))

    def _pieces(self, chunk: Chunk, tensors: list[Tensor]) -> list[Tensor]:
        if self._sharded or chunk.has_cut_layer:
            return [piece.of(local(t)) for piece, t in zip(chunk.pieces, tensors, strict=True)]
        return tensors

    def _window(self, chunk: Chunk) -> _Window:
        params = self._params[chunk]
        # Users may replace `.data`. A window holds the old memory, so its address is not reused.
        plain = [] if self._sharded else params
        places = [
            *map(Tensor.data_ptr, plain),
            *map(Tensor.stride, plain),
            *map(Tensor.numel, plain),
        ]
        window = self._windows.get(chunk)
        if window is None or self._sharded or window.places != places:
            for piece in chunk.pieces:
                self._check_shape(piece.layer)
            parts = [piece.of(local(p)) for piece, p in zip(chunk.pieces, params, strict=True)]
            window = self._windows[chunk] = _Window(places, parts)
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
            packed = list(pack(shapes, self.kernels.chunk_size, self._row_multiples))
        largest = max((span.stop - span.start for span, _ in packed), default=0)
        staging = flats["weight"].new_empty(largest)
        for span, pieces in packed:
            rest = {name: flat[span] for name, flat in flats.items()}
            weight, keep, held = rest.pop("weight"), rest.pop("keep"), rest.pop("held", None)
            chunk = Chunk(pieces, weight, keep, held, statistics=rest)
            flat = staging[: span.stop - span.start]
            self.chunks.append(chunk)
            self._staging[chunk] = _Buffer(flat, chunk.split(flat))
            self._stored[chunk] = _Buffer(chunk.weight, chunk.split(chunk.weight))
            self._params[chunk] = [self.layers[piece.layer].param for piece in pieces]


class _Buffer(NamedTuple):
    flat: Tensor
    parts: list[Tensor]


class _Window:
    """A chunk's part of the parameters' memory. Writes here spare graphs that outlive a batch."""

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
