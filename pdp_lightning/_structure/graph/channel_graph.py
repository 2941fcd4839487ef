"""What tracing finds: the channels that go together, the blocks, and what they cost."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pdp_lightning._structure.costs import Cost

OUTPUTS = "its channels are the model's outputs"
UNSEEN = "not called as a linear or convolution layer of its own"


class Member(NamedTuple):
    """Where a group's channels lie in one tensor."""

    name: str
    axis: int
    channels: list[int]
    """For each index along `axis`, its channel, or -1 if it is none of this group's."""


class ChannelGroup(NamedTuple):
    """Channels that run through several layers, and can only be removed from all of them.

    A "channel" can be several rows: an attention head, or a group of a convolution.
    """

    width: int
    masked: list[Member]
    """The weights and biases that are zero in a pruned channel. The first is a matrix."""
    readers: list[Member]
    """What goes with a removed channel but needs no mask, such as the next layer's inputs."""
    is_heads: bool = False
    optional: bool = False
    """Whether all can go, as they make up a sublayer beside a residual connection."""
    storable: list[int] | None = None
    """The widths that the model's Hugging Face config can describe, if that is not all."""
    step: int = 1
    """What its width has to be a multiple of, for its kernel to run."""
    is_bottleneck: bool = False
    """Whether the whole signal passes through it, with no residual connection around."""

    @property
    def name(self) -> str:
        return self.masked[0].name

    def state(self) -> list[Any]:
        width, masked, readers, *rest = self
        return [width, list(map(list, masked)), list(map(list, readers)), *rest]

    @classmethod
    def restored(cls, state: Sequence[Any]) -> ChannelGroup:
        width, masked, readers, *rest = state
        return cls(width, [Member(*x) for x in masked], [Member(*x) for x in readers], *rest)


class Block(NamedTuple):
    """One of a model's repeated modules, such as a transformer's."""

    path: str
    norms: tuple[str, str] | None = None
    """If it ends in a LayerNorm: the one that gives it its input, and that last one."""

    def holds(self, name: str) -> bool:
        return f"{name}.".startswith(f"{self.path}.")

    @classmethod
    def restored(cls, state: Sequence[Any]) -> Block:
        return cls(state[0], state[1] and tuple(state[1]))


@dataclass(frozen=True)
class ChannelGraph:
    groups: Sequence[ChannelGroup]
    reasons: Mapping[str, str]
    """Why the other matrices keep their channels."""
    operations: Sequence[Cost]
    writes: Sequence[Cost]
    """The entries of the results that have channels."""
    called: Collection[str]
    """The matrices that were multiplied by, also for a loss or in a teacher."""
    has_heads: bool
    """Whether the model has attention, even if its heads have to stay."""
    stuck_heads: Sequence[str] = ()
    """The matrices whose heads the model's code cannot do without."""
    unreached: Sequence[str] = ()
    """Layers that were not called, and may read the channels of one of several groups."""
