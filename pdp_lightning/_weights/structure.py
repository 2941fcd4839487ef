"""A model's repeated layers, and whether it has gained, lost or replaced a parameter."""

from __future__ import annotations

from collections.abc import Iterator
from operator import is_

from torch import nn


def repeated_modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that stand in a list with others of their class, and hold layers."""
    children = dict(module.named_children())
    kinds = [type(child) for child in children.values()]
    for name, child in children.items():
        is_listed = isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict)
        has_layers = any(p.ndim > 1 for part in child.children() for p in part.parameters())
        is_callable = type(child).forward is not nn.Module.forward
        if is_listed and has_layers and is_callable and kinds.count(type(child)) > 1:
            yield prefix + name, child
        else:
            yield from repeated_modules(child, f"{prefix}{name}.")


class Structure:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._note()

    def has_changed(self) -> bool:
        """Since the last call. Other modules, such as metrics, may come and go."""
        parts = self._parts_now()
        if len(parts) == len(self._parts) and all(map(is_, parts, self._parts)):
            return False
        before = self._places
        self._note()
        return before != self._places

    def _note(self) -> None:
        self.modules = list(self._model.modules())
        self._parts = self._parts_now()
        self._places = {name: id(param) for name, param in self._model.named_parameters()}

    def _parts_now(self) -> list[object]:
        """Several times as quick as `parameters()`, which matters as it runs in every step."""
        return [x for m in self.modules for x in (*m._modules.values(), *m._parameters.values())]
