"""Per-layer operations inside a chunk, once for the host and once for CUDA."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pdp_lightning._weights.chunks import Array, Chunk

OnFlips = Callable[[Chunk, Tensor], None]
"""Is told where in a chunk decisions change."""

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_FINGERPRINT_STRIDE = 251


class Kernels:
    """Torch only: nothing here launches work per layer."""

    chunk_size = 1 << 23

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype

    def fingerprint(self, values: Tensor) -> Any:
        """A wrapping sum of all the bits, and a strided one that also notices reordering."""
        bits = values.view(_INTEGERS[values.element_size()])
        return _wrapping_sum(bits) + bits[::_FINGERPRINT_STRIDE].sum()

    def equal(self, left: list[Any], right: list[Any]) -> list[bool]:
        """Compare fingerprints, waiting for the device once."""
        return (torch.stack(left) == torch.stack(right)).tolist() if left else []

    def batches(self, chunks: Sequence[Chunk]) -> Iterable[Sequence[Chunk]]:
        """Which chunks go through one stage together before the next stage starts."""
        return [chunks]

    def magnitudes(self, values: Tensor) -> Tensor:
        return values.abs()

    def spread(self, chunk: Chunk, per_piece: Tensor) -> Tensor:
        """Repeat each piece's value over its weights."""
        places = torch.arange(chunk.weight.numel(), device=self.device)
        return per_piece[torch.bucketize(places, chunk.device_offsets[1:], right=True)]

    def reduce(self, chunk: Chunk, values: Tensor, operation: str) -> Tensor:
        """The "sum" or "min" of each piece."""
        if len(chunk.pieces) == 1:
            return getattr(values, operation)().view(1)
        # On CUDA, segment_reduce would give each piece a single block of threads.
        if operation == "min":
            return -torch.stack(torch._foreach_max(chunk.split(-values)))
        return _total(chunk, values.clamp_min(0)) - _total(chunk, values.clamp_max(0))

    def count(self, chunk: Chunk, flags: Tensor) -> Tensor:
        """How many flags are set in each piece."""
        if len(chunk.pieces) == 1:
            return flags.sum().view(1)
        return _total(chunk, flags.float()).long()  # Such a chunk is small enough to be exact.

    def zeros(self, chunk: Chunk, values: Tensor) -> Tensor:
        return self.count(chunk, values == 0)

    def commit(self, chunk: Chunk, keep: Tensor, on_flips: OnFlips | None) -> Tensor:
        """Make `keep` the chunk's mask, and count each piece's flips. Only `on_flips` waits."""
        flipped = keep ^ chunk.keep
        if on_flips:
            on_flips(chunk, flipped.nonzero().view(-1))
        chunk.keep.copy_(keep)
        return self.count(chunk, flipped)

    def decide(self, chunk: Chunk, score: Tensor, cut: Tensor, ties: Array | None) -> Tensor:
        """Keep what scores above `cut`, and in each piece all but the first `ties` that equal it.

        `ties` is None if everything that equals the cut is pruned.
        """
        if ties is None:
            return ~(score <= cut)
        tied = score == cut
        counts = self.count(chunk, tied)
        last = counts.cumsum(0) - counts + self.upload(ties, torch.int64)
        return ~((score < cut) | (tied & (tied.cumsum(0) <= self.spread(chunk, last))))

    def at_least(self, values: Tensor, bounds: Tensor) -> Tensor:
        """True for NaN too."""
        return ~(values < bounds)

    def may_exceed(self, flags: Tensor, count: int) -> bool:
        """False only if at most `count` are set. Finding out is not worth a wait for the device."""
        return True

    def upload(self, values: Array, dtype: torch.dtype | None = None) -> Tensor:
        # CUDA stages pageable memory before it returns. MPS would read it after it is freed.
        staged = self.device.type == "cuda"
        return torch.tensor(values, dtype=dtype or self.dtype).to(self.device, non_blocking=staged)

    def by_layer(self, chunks: Iterable[Chunk], parts: list[Tensor], layers: int) -> Array:
        """Add up per-piece figures, fetched from the device in one transfer."""
        if not parts:
            return np.zeros(layers, np.int64)
        values = torch.cat(parts).cpu().numpy()
        totals = np.zeros(layers, values.dtype)
        np.add.at(totals, np.concatenate([chunk.layers for chunk in chunks]), values)
        return totals


class HostKernels(Kernels):
    """NumPy compares and counts several times as fast as torch does on a CPU."""

    chunk_size = 1 << 19

    def fingerprint(self, values: Tensor) -> Any:
        bits = values.view(_INTEGERS[values.element_size()])
        return _wrapping_sum(bits).item(), to_numpy(bits)[::_FINGERPRINT_STRIDE].sum()

    def equal(self, left: list[Any], right: list[Any]) -> list[bool]:
        return [a == b for a, b in zip(left, right, strict=True)]

    def batches(self, chunks: Sequence[Chunk]) -> Iterable[Sequence[Chunk]]:
        return ([chunk] for chunk in chunks)  # One at a time, while it is in cache.

    def magnitudes(self, values: Tensor) -> Tensor:
        return self._tensor(np.abs(to_numpy(values)))  # On the core that compares them next.

    def spread(self, chunk: Chunk, per_piece: Tensor) -> Tensor:
        return self._tensor(np.repeat(to_numpy(per_piece), np.diff(chunk.offsets)))

    def reduce(self, chunk: Chunk, values: Tensor, operation: str) -> Tensor:
        if len(chunk.pieces) == 1:
            return super().reduce(chunk, values, operation)
        function = np.add if operation == "sum" else np.minimum
        return self._tensor(function.reduceat(to_numpy(values), chunk.offsets[:-1]))

    def count(self, chunk: Chunk, flags: Tensor) -> Tensor:
        return self._tensor(count_between(to_numpy(flags), chunk.offsets))

    def zeros(self, chunk: Chunk, values: Tensor) -> Tensor:
        return self._tensor(count_between(to_numpy(values.to(self.dtype)) == 0, chunk.offsets))

    def commit(self, chunk: Chunk, keep: Tensor, on_flips: OnFlips | None) -> Tensor:
        places = np.flatnonzero(to_numpy(keep) ^ to_numpy(chunk.keep))
        if on_flips:
            on_flips(chunk, self._tensor(places))
        chunk.keep.copy_(keep)
        return self._tensor(np.diff(np.searchsorted(places, chunk.offsets)))

    def decide(self, chunk: Chunk, score: Tensor, cut: Tensor, ties: Array | None) -> Tensor:
        scores, cuts = to_numpy(score), to_numpy(cut)
        keep = scores <= cuts
        np.logical_not(keep, out=keep)
        if ties is not None:
            tied = np.flatnonzero(scores == cuts)
            starts = np.searchsorted(tied, chunk.offsets)
            keep[tied[np.arange(tied.size) >= np.repeat(starts[:-1] + ties, np.diff(starts))]] = 1
        return self._tensor(keep)

    def at_least(self, values: Tensor, bounds: Tensor) -> Tensor:
        below = to_numpy(values) < to_numpy(bounds)
        return self._tensor(np.logical_not(below, out=below))

    def may_exceed(self, flags: Tensor, count: int) -> bool:
        return bool(np.count_nonzero(to_numpy(flags)) > count)

    def _tensor(self, values: Array) -> Tensor:
        return torch.from_numpy(values).to(self.device)


class PerLayer:
    """One number for each layer, ready to broadcast against any chunk."""

    def __init__(self, values: Array, kernels: Kernels, dtype: torch.dtype | None = None) -> None:
        self.values = values
        self._kernels = kernels
        self._tensor = kernels.upload(values, dtype)

    def replaced(self, values: Array) -> PerLayer:
        return PerLayer(values, self._kernels, self._tensor.dtype)

    def over(self, chunk: Chunk, span: slice = slice(None)) -> Tensor:
        return chunk.take(partial(self._over, span), self._tensor.dtype)

    def _over(self, span: slice, chunk: Chunk) -> Tensor:
        first = chunk.pieces[0].layer
        if len(chunk.pieces) == 1 or (self.values[chunk.layers] == self.values[first]).all():
            return self._tensor[first : first + 1]
        return self._kernels.spread(chunk, self._tensor[chunk.device_layers])[span]


def choose_kernels(device: torch.device, dtypes: Iterable[torch.dtype]) -> Kernels:
    dtype = torch.float64 if torch.float64 in dtypes else torch.float32
    return (Kernels if device.type == "cuda" else HostKernels)(device, dtype)


def to_numpy(tensor: Tensor) -> Array:
    return tensor.numpy(force=True)


def histogram(bins: Tensor, size: int, counted: Tensor) -> Tensor:
    """How many `counted` entries fall into each bin. Unlike bincount, it reads nothing back."""
    if torch.are_deterministic_algorithms_enabled():
        # CUDA's index_add_ then turns into index_put_, which adds a bin's entries one by one.
        ordered = bins.where(counted, size).sort().values
        edges = torch.arange(size + 1, dtype=bins.dtype, device=bins.device)
        return torch.searchsorted(ordered, edges, out_int32=True).diff()
    return bins.new_zeros(size, dtype=torch.int32).index_add_(0, bins, counted.int())


def count_between(flags: Array, offsets: Array) -> Array:
    return np.array([np.count_nonzero(flags[a:b]) for a, b in pairwise(offsets.tolist())])


def count_few_between(flags: Array, offsets: Array) -> Array:
    """The same, but quicker if few flags are set."""
    if len(offsets) == 2:
        return count_between(flags, offsets)
    return np.diff(np.searchsorted(np.flatnonzero(flags), offsets))


def _total(chunk: Chunk, values: Tensor) -> Tensor:
    """Each piece's sum of magnitudes."""
    return torch.stack(torch._foreach_norm(chunk.split(values), 1))


def _wrapping_sum(bits: Tensor) -> Tensor:
    return bits.sum(dtype=torch.int64 if bits.dtype == torch.int64 else torch.int32)
