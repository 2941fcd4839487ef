"""Gives layers smaller tensors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pdp_lightning._channels.sizes import describe
from pdp_lightning._channels.ties import Slices, Tie
from pdp_lightning._weights.blocks import Array
from pdp_lightning._weights.layers import plain_name

Removal = Sequence[tuple[Tie, Array]]
"""Ties, each with a flag for every channel that goes."""


class Anatomy:
    """A model's tensors, by their plain names."""

    def __init__(self, model: nn.Module) -> None:
        named = list(model.named_modules(remove_duplicate=False))
        self._modules: dict[str, Any] = {plain_name(name): module for name, module in named}

    def __getitem__(self, name: str) -> Tensor:
        return getattr(*self.place(name))

    def module(self, path: str) -> Any:
        return self._modules[path]

    def place(self, name: str) -> tuple[Any, str]:
        path, _, attribute = plain_name(name).rpartition(".")
        return self._modules[path], attribute

    def dead(self, tie: Tie, slices: Sequence[Slices]) -> Array:
        """The tie's channels that are zero in all of `slices`."""
        alive = np.zeros(tie.width + 1, bool)
        for part in slices:
            rows = self[part.name].movedim(part.axis, 0).reshape(len(part.channels), -1)
            alive[np.array(part.channels)[(rows != 0).any(1).cpu().numpy()]] = True
        return ~alive[:-1]

    def zeroed(self, removal: Removal) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for (name, axis), gone in _places(removal, with_readers=False).items():
            tensor = self[name].detach()
            tensors[name] = tensor.index_fill(axis, _indices(gone, tensor), 0)
        return tensors

    def without(self, removal: Removal) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for (name, axis), gone in _places(removal, with_readers=True).items():
            tensor = tensors.get(name, self[name].detach())
            tensors[name] = tensor.index_select(axis, _indices(~gone, tensor))
        return tensors

    def replace(self, tensors: Mapping[str, Tensor]) -> None:
        before: dict[nn.Module, torch.Size] = {}
        for name, tensor in tensors.items():
            module, attribute = self.place(name)
            old = getattr(module, attribute)
            if old.ndim == 4 and not old.is_contiguous() and old.stride(1) == 1:
                tensor = tensor.contiguous(memory_format=torch.channels_last)
            if isinstance(old, nn.Parameter):
                tensor = nn.Parameter(tensor, old.requires_grad)
            setattr(module, attribute, tensor)
            if attribute == "weight" and tensor.shape != old.shape:
                before[module] = old.shape
        describe(list(dict.fromkeys(self._modules.values())), before)

    @contextmanager
    def trying(self, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        before = [
            (
                module,
                type(module),
                dict(vars(module)),
                dict(module._parameters),
                dict(module._buffers),
            )
            for module in self._modules.values()
        ]
        try:
            self.replace(tensors)
            yield
        finally:
            for module, kind, attributes, parameters, buffers in before:
                if not isinstance(module, torch.jit.ScriptModule):
                    module.__class__ = kind
                    vars(module).update(attributes, _parameters=parameters, _buffers=buffers)


def _places(removal: Removal, with_readers: bool) -> dict[tuple[str, int], Array]:
    """For an axis of a tensor, the indices that go. After a concatenation, ties share one."""
    places: dict[tuple[str, int], Array] = {}
    for tie, gone in removal:
        for name, axis, channels in tie.masked + tie.readers * with_readers:
            places[name, axis] = np.append(gone, False)[channels] | places.get((name, axis), False)
    return places


def _indices(flags: Array, like: Tensor) -> Tensor:
    return torch.from_numpy(np.flatnonzero(flags)).to(like.device)
