"""Notices when a model gains, loses or replaces a parameter."""

from __future__ import annotations

from operator import is_

from torch import nn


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
