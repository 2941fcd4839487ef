"""The shape that a model is cut to, as a value."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from pdp_lightning._structure.anatomy import Anatomy, Removal
from pdp_lightning._structure.blocks import outside
from pdp_lightning._structure.graph.channel_graph import Block, ChannelGroup

# As text, which costs a copy of the model nothing, and needs no class of ours to be unpickled.
_NOTE = "_pdp_shape_plan"


@dataclass(frozen=True)
class ShapePlan:
    groups: Sequence[ChannelGroup] = ()
    kept: Sequence[Sequence[int]] = ()
    """Each group's channels or heads."""
    deleted: Sequence[Block] = ()

    @classmethod
    def from_zeros(
        cls, model: nn.Module, groups: Sequence[ChannelGroup], deleted: Sequence[Block]
    ) -> ShapePlan:
        anatomy, stays = Anatomy(model), outside(deleted)
        groups = [group for group in groups if stays(group.name)]
        kept = [anatomy.alive(group) or ([] if group.optional else [0]) for group in groups]
        return cls(groups, kept, deleted)

    @property
    def removal(self) -> Removal:
        pairs = zip(self.groups, self.kept, strict=True)
        return [(x, ~np.isin(range(x.width), kept)) for x, kept in pairs if len(kept) < x.width]

    @property
    def lost(self) -> dict[str, float]:
        """The share of its width that each group loses."""
        return {
            x.name: 1 - len(kept) / x.width for x, kept in zip(self.groups, self.kept, strict=True)
        }

    def state(self) -> dict[str, Any]:
        return {
            "groups": [group.state() for group in self.groups],
            "kept": list(map(list, self.kept)),
            "deleted": list(map(list, self.deleted)),
        }

    @classmethod
    def restored(cls, state: dict[str, Any]) -> ShapePlan:
        groups = list(map(ChannelGroup.restored, state["groups"]))
        return cls(groups, state["kept"], list(map(Block.restored, state["deleted"])))

    def leave_on(self, model: nn.Module) -> None:
        """For `shrink`, which could not see the layers that only the training calls."""
        vars(model)[_NOTE] = json.dumps(self.state())

    @classmethod
    def taken_from(cls, model: nn.Module) -> ShapePlan | None:
        """Unless the model's layers have changed since."""
        if _NOTE not in vars(model):
            return None
        plan, anatomy = cls.restored(json.loads(vars(model).pop(_NOTE))), Anatomy(model)
        members = (member for group in plan.groups for member in group.masked + group.readers)
        return plan if all(map(anatomy.has, members)) else None
