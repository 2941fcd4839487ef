"""A pattern laid over a model: what is masked, and what has to be left out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch.optim import Optimizer

from pdp_lightning._patterns.chooser import Chooser, Scorer
from pdp_lightning._patterns.n_of_m import NOfMChooser
from pdp_lightning._patterns.spec import NOfM, Pattern, Tile, misfit
from pdp_lightning._patterns.units import ChannelChooser, TileChooser
from pdp_lightning._structure.graph.channel_graph import ChannelGroup
from pdp_lightning._structure.space import ShapeSpace
from pdp_lightning._weights.layers import Inventory, Layer, parameter_groups
from pdp_lightning._weights.storage import Storage


@dataclass
class Scope:
    layers: list[Layer]
    """The weight matrices that are pruned and counted."""
    pattern: Pattern | None = None
    unfit: dict[Layer, str] = field(default_factory=dict)
    """The matrices that the pattern cannot take, each with its reason."""
    followers: list[Layer] = field(default_factory=list)
    """Biases and norms that are masked with their channels."""
    groups: list[ChannelGroup] = field(default_factory=list)
    space: ShapeSpace = field(default_factory=ShapeSpace)

    @classmethod
    def of_shapes(cls, pattern: NOfM | Tile, layers: Sequence[Layer]) -> Scope:
        unfit = {layer: reason for layer in layers if (reason := misfit(pattern, layer))}
        return cls([layer for layer in layers if layer not in unfit], pattern, unfit)

    @classmethod
    def of_channels(
        cls,
        space: ShapeSpace,
        layers: Sequence[Layer],
        inventory: Inventory,
        optimizers: Sequence[Optimizer],
    ) -> Scope:
        """Tied channels are pruned only if all their matrices are among `layers`."""
        vectors = {layer.name: layer for layer in inventory.followers}
        named = vectors | {layer.name: layer for layer in layers}
        reasons, groups = dict[str, str](), []
        for group in space.groups:
            names = [part.name for part in group.masked]
            if absent := [name for name in names if name not in named]:
                reasons |= dict.fromkeys(names, f"tied to {absent[0]}, which is not pruned")
            elif sum(any(parameter_groups([named[n] for n in names], o)) for o in optimizers) > 1:
                reasons |= dict.fromkeys(names, "its channels are shared between optimizers")
            else:
                groups.append(group)
        masked = {part.name for group in groups for part in group.masked}
        others = [layer for layer in layers if layer.name not in masked]
        unfit = {x: reasons.get(x.name) or space.reason(x.name) for x in others}
        followers = [layer for name, layer in vectors.items() if name in masked]
        return cls([x for x in layers if x not in unfit], None, unfit, followers, groups)

    def row_multiple(self, layer: Layer) -> int:
        """A large layer may be cut into chunks only between units."""
        pattern = self.pattern
        if layer.is_stack or not isinstance(pattern, NOfM | Tile):
            return 1
        return pattern.extent(layer.input_axis)[0]

    def chooser(self, storage: Storage, scorer: Scorer) -> Chooser:
        if isinstance(self.pattern, NOfM):
            return NOfMChooser(storage, scorer, self.pattern)
        if isinstance(self.pattern, Tile):
            return TileChooser(storage, scorer, self.pattern)
        return (
            ChannelChooser(storage, scorer, self.groups)
            if self.groups
            else Chooser(storage, scorer)
        )
