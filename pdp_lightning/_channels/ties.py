"""What tracing a model finds, in names and numbers that a checkpoint can hold."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

# Kernels are fastest on multiples of 16. Narrow layers need finer steps, and so do last channels.
_MULTIPLES, _LEAST_STEPS = (16, 8, 4, 2, 1), 16


def multiples_for(width: int) -> list[int]:
    """The step between a layer's widths, and then the widths that it can have below that."""
    return [n for n in _MULTIPLES if n * _LEAST_STEPS <= width] or [1]


class Slices(NamedTuple):
    """Where a tie's channels lie in one tensor."""

    name: str
    axis: int
    channels: list[int]
    """For each index along `axis`, its channel, or -1 if it is none of this tie's."""


class Tie(NamedTuple):
    """Channels that run through several layers, and can only be removed from all of them.

    A "channel" can be several rows: an attention head, or a group of a convolution.
    """

    width: int
    masked: list[Slices]
    """The weights and biases that are zero in a pruned channel. The first is a matrix."""
    readers: list[Slices]
    """What goes with a removed channel but needs no mask, such as the next layer's inputs."""
    is_heads: bool = False
    optional: bool = False
    """Whether all can go, as they make up a sublayer beside a residual connection."""
    storable: list[int] | None = None
    """The widths that the model's Hugging Face config can describe, if that is not all."""

    @property
    def name(self) -> str:
        return self.masked[0].name


class Cost(NamedTuple):
    """The multiply-accumulates of some operations of the dense model, or else their time."""

    macs: int
    weight: str | None
    factors: list[dict[str, float]]
    """The sides of the product. For each, the share of it that each tie makes up."""


class Request(NamedTuple):
    """What a method needs of a trace."""

    argument: str
    """The one that asks for it."""
    channels: bool
    heads: bool
    budget: bool
    """Whether channels or heads are chosen by their cost."""
    counts: bool
    """Whether it needs the costs."""
    is_even: bool
    speedup: float | None = None


@dataclass
class Wiring:
    OUTPUTS: ClassVar[str] = "its channels are the model's outputs"
    UNSEEN: ClassVar[str] = "not called as a linear or convolution layer of its own"
    NO_HEADS: ClassVar[str] = "it has no attention heads"
    FIXED_HEADS: ClassVar[str] = "removing a dead head"

    ties: list[Tie] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)
    """Why the other matrices keep their channels."""
    costs: list[Cost] = field(default_factory=list)
    dense: int | None = None
    """What the dense model was measured to cost, if the costs are times."""
    passes: list[Cost] = field(default_factory=list)
    """The entries that operations write. They serve the timing, and are not stored."""

    def reject(self, tie: Tie, reason: str) -> None:
        self.ties.remove(tie)
        self.reasons |= dict.fromkeys((part.name for part in tie.masked), reason)

    def state(self) -> dict[str, Any]:
        ties = [
            [width, [list(part) for part in masked], [list(part) for part in readers], *rest]
            for width, masked, readers, *rest in self.ties
        ]
        costs = [list(cost) for cost in self.costs]
        return {"ties": ties, "reasons": self.reasons, "costs": costs, "dense": self.dense}

    @classmethod
    def restored(cls, state: dict[str, Any]) -> Wiring:
        ties = [
            Tie(width, [Slices(*x) for x in masked], [Slices(*x) for x in readers], *rest)
            for width, masked, readers, *rest in state["ties"]
        ]
        costs = [Cost(*cost) for cost in state.get("costs", [])]
        return cls(ties, dict(state["reasons"]), costs, state.get("dense"))
