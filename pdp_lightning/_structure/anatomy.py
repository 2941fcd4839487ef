"""Gives layers smaller tensors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pdp_lightning._structure.graph.channel_graph import ChannelGroup, Member
from pdp_lightning._structure.sizes import describe
from pdp_lightning._weights.chunks import Array
from pdp_lightning._weights.layers import plain_name

Removal = Sequence[tuple[ChannelGroup, Array]]
"""Groups, each with a flag for every channel that goes."""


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

    def has(self, member: Member) -> bool:
        path, _, attribute = member.name.rpartition(".")
        tensor = getattr(self._modules.get(path), attribute, None)
        return isinstance(tensor, Tensor) and tensor.shape[member.axis] == len(member.channels)

    def alive(self, group: ChannelGroup) -> list[int]:
        """The channels that are not zero in all of the group's masked tensors."""
        alive = np.zeros(group.width + 1, bool)
        for name, axis, channels in group.masked:
            rows = self[name].movedim(axis, 0).reshape(len(channels), -1)
            alive[np.array(channels)[(rows != 0).any(1).cpu().numpy()]] = True
        return np.flatnonzero(alive[:-1]).tolist()

    def zeroed(self, removal: Removal) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for (name, axis), gone in gone_by_axis(removal, with_readers=False).items():
            tensor = self[name].detach()
            tensors[name] = tensor.index_fill(axis, _indices(gone, tensor), 0)
        return tensors

    def without(self, removal: Removal) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for (name, axis), gone in gone_by_axis(removal, with_readers=True).items():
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


def gone_by_axis(removal: Removal, with_readers: bool) -> dict[tuple[str, int], Array]:
    """For an axis of a tensor, the indices that go. After a concatenation, groups share one."""
    places: dict[tuple[str, int], Array] = {}
    for group, gone in removal:
        for name, axis, channels in group.masked + (group.readers if with_readers else []):
            places[name, axis] = np.append(gone, False)[channels] | places.get((name, axis), False)
    return places


def _indices(flags: Array, like: Tensor) -> Tensor:
    return torch.from_numpy(np.flatnonzero(flags)).to(like.device)
