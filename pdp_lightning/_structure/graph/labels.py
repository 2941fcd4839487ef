"""How channels are followed through a run.

Each index along an axis of a parameter has a number, its label. A tensor that is computed carries,
for each entry, the label of the channel that it belongs to. Operations say which labels are tied.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

FIXED = 0
"""The label of entries that belong to no channel."""


@dataclass(eq=False)
class Node:
    """What one operation demands. That counts only if its result is used."""

    place: str
    parents: list[Node]
    path: str = ""
    """Of the module that runs it."""
    pairs: list[Tensor] = field(default_factory=list)
    """Two rows of labels that can only go together."""
    forbidden: list[tuple[Tensor, str]] = field(default_factory=list)
    heads: list[Tensor] = field(default_factory=list)
    bypassed: list[str] = field(default_factory=list)
    """Layers whose output this adds to another, as a residual connection does."""
    weight: str | None = None
    """The parameter that this multiplies by."""
    starts_channels: bool = False
    factors: list[Tensor] = field(default_factory=list)
    """The work is proportional to the share that is kept of each of these sets of labels."""
    macs: int = 0
    has_gradients: bool = field(default_factory=torch.is_grad_enabled)
    number: int = field(default_factory=count().__next__)
    """Rises in the order of the operations."""

    def join(self, first: Tensor, second: Tensor) -> None:
        self.pairs.append(torch.stack(torch.broadcast_tensors(first, second)).flatten(1))

    def forbid(self, labels: Tensor, reason: str) -> None:
        self.forbidden.append((labels, reason))

    def mix(self, labels: Tensor, axes: Iterable[int], verb: str = "are mixed by") -> Tensor:
        """Tie the labels along `axes`. Those that differ along others, as heads do, stay apart."""
        first = labels
        for axis in axes:
            first = first.narrow(axis, 0, 1)
        if first.numel() < labels.numel():
            self.join(labels, first)
            if (first := compact(first)).numel() == 1:
                self.forbid(first, f"its channels {verb} {self.place}")
        return first


class Value(NamedTuple):
    """What is known of a tensor."""

    labels: Tensor | None = None
    """It broadcasts to the tensor's shape."""
    active: bool = False
    """Whether these are a layer's channels, and not a parameter's that has yet to meet any."""
    name: str | None = None
    """The parameter that it comes from, or the layer's weight."""
    inputs: Tensor | None = None
    """In a layer's weight, the labels of its inputs. `labels` are those of its outputs."""
    node: Node | None = None
    shape: torch.Size = torch.Size()

    @property
    def varies(self) -> bool:
        return self.labels is not None and self.labels.numel() > 1

    @property
    def channels(self) -> Tensor | None:
        return self.labels if self.active and self.varies else None


def compact(labels: Tensor) -> Tensor:
    """With one entry along each axis where all are equal, so that labels take little memory."""
    for axis in sorted(range(labels.ndim), key=labels.stride):
        if not varies_along(labels, axis):
            labels = labels.narrow(axis, 0, min(1, labels.shape[axis]))
    return labels.clone(memory_format=torch.contiguous_format)


def varies_along(tensor: Tensor, axis: int) -> bool:
    if tensor.shape[axis] < 2 or not tensor.stride(axis):
        return False
    return not torch.equal(tensor, tensor.narrow(axis, 0, 1).expand_as(tensor))


def aligned(tensor: Tensor, ndim: int) -> Tensor:
    return tensor[(None,) * (ndim - tensor.ndim)]


def fits(shape: torch.Size, onto: torch.Size) -> bool:
    pairs = zip(reversed(shape), reversed(onto), strict=False)
    return len(shape) <= len(onto) and all(size in (1, other) for size, other in pairs)
