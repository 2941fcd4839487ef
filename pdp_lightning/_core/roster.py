"""Which of a model's layers are in a run. Those that start to train later join it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from torch import nn
from torch.optim import Optimizer

from pdp_lightning._channels.ties import Wiring
from pdp_lightning._methods.method import Method
from pdp_lightning._patterns.scope import Scope
from pdp_lightning._patterns.spec import NOfM, Tile
from pdp_lightning._weights.layers import Layer, idle_reasons, matching, take_inventory

_MOST_LISTED = 8


class Roster:
    def __init__(self, model: nn.Module, method: Method) -> None:
        self.inventory = inventory = take_inventory(model, method.include, method.exclude)
        self.wiring: Wiring | None = None
        self.idle: dict[Layer, str] = {}
        """The candidates that do not train yet."""
        self.unfit: dict[Layer, str] = {}
        """Those that the pattern cannot take."""
        self._unit = method.unit
        if isinstance(method.allocation, Mapping):
            everyone, globs = inventory.candidates, method.allocation
            named = {layer for glob in globs for layer in matching(everyone, glob, "allocation")}
            if method.sparsity is None:
                inventory.candidates = [layer for layer in everyone if layer in named]
                inventory.skipped |= {x: "not in `allocation`" for x in everyone if x not in named}

    def has_newcomers(self, optimizers: Sequence[Optimizer]) -> bool:
        return bool(self.idle) and len(idle_reasons(self.idle, optimizers)) < len(self.idle)

    def scope(self, optimizers: Sequence[Optimizer], members: Collection[str]) -> Scope:
        """Of the layers that train now, and the `members` that are in the run already."""
        candidates = self.inventory.candidates
        self.idle = idle_reasons((c for c in candidates if c.name not in members), optimizers)
        layers = [layer for layer in candidates if layer not in self.idle]
        if isinstance(self._unit, NOfM | Tile):
            scope = Scope.of_shapes(self._unit, layers)
        elif self.wiring:
            scope = Scope.of_channels(self.wiring, layers, self.inventory, optimizers)
        else:
            scope = Scope(layers)
        if not scope.layers:
            found = listed(scope.unfit | self.idle | self.inventory.skipped)
            raise ValueError(
                f"There is nothing to prune. Skipped: {found or 'no weight matrices at all'}. "
                + ("Choose another pattern. Or: " if scope.unfit else "")
                + "Unfreeze a layer, loosen `exclude`, or name the weights to prune in `include`."
            )
        self.unfit = scope.unfit
        return scope


def listed(reasons: Mapping[Layer, str]) -> str:
    named = [f"{layer.name} ({reason})" for layer, reason in reasons.items()]
    more = f"; and {len(named) - _MOST_LISTED} more" if len(named) > _MOST_LISTED else ""
    return "; ".join(named[:_MOST_LISTED]) + more
