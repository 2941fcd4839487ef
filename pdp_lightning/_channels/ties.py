"""What tracing a model finds, in names and numbers that a checkpoint can hold."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

# Kernels are fastest on multiples of 16. Narrow layers need finer steps, and so do last channels.
_MULTIPLES, _LEAST_STEPS = (16, 8, 4, 2, 1), 16
_LANES = 8  # A processor takes as long for fewer channels, so finer steps would save no time.


def multiples_for(width: int, is_timed: bool) -> list[int]:
    """The step between a layer's widths, and then the widths that it can have below that."""
    coarsest = max(width // _LEAST_STEPS, min(_LANES, width // 2) * is_timed, 1)
    return [n for n in _MULTIPLES if n <= coarsest]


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
    step: int = 1
    """What its width has to be a multiple of, for its kernel to run."""
    is_bottleneck: bool = False
    """Whether the whole signal passes through it, with no residual connection around."""

    @property
    def name(self) -> str:
        return self.masked[0].name


class Cost(NamedTuple):
    """The multiply-accumulates of some operations of the dense model, or else their time."""

    macs: int
    weight: str | None
    factors: list[dict[str, float]]
    """The sides of the product. For each, the share of it that each tie makes up."""
    path: str = ""
    """Of the module that runs them."""

    def left(self, lost: Mapping[str, float]) -> float:
        """When each tie has lost that share of its width."""
        sides = (sum(x * lost.get(name, 0) for name, x in side.items()) for side in self.factors)
        return self.macs * math.prod(1 - gone for gone in sides)


class Level(NamedTuple):
    """One of a model's repeated layers, such as a transformer's block."""

    path: str
    norms: tuple[str, str] | None = None
    """If it ends in a LayerNorm: the one that gives it its input, and that last one."""

    def holds(self, name: str) -> bool:
        return f"{name}.".startswith(f"{self.path}.")


class Request(NamedTuple):
    """What a method needs of a trace."""

    argument: str
    """The one that asks for it."""
    channels: bool
    heads: bool
    budget: float | None
    """The share of the cost that is kept, if channels or heads are chosen by that."""
    counts: bool
    """Whether it needs the costs."""
    is_even: bool | None
    """None leaves it to the model: one that has a config gets a shape which that describes."""
    speedup: float | None = None
    include: Any = None
    exclude: Any = None


@dataclass
class Wiring:
    OUTPUTS: ClassVar[str] = "its channels are the model's outputs"
    UNSEEN: ClassVar[str] = "not called as a linear or convolution layer of its own"
    NO_HEADS: ClassVar[str] = "it has no attention heads"
    DELETED: ClassVar[str] = "deleted with its whole layer"
    UNDECIDED: ClassVar[str] = "pruned, or deleted with its whole layer"
    FIXED_HEADS: ClassVar[str] = "removing a dead head"

    ties: list[Tie] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)
    """Why the other matrices keep their channels."""
    costs: list[Cost] = field(default_factory=list)
    dense: int | None = None
    """What the dense model costs, if that is not the sum of `costs`."""
    deleted: list[Level] = field(default_factory=list)
    candidates: list[Level] = field(default_factory=list)
    """Until the ramp starts, any of these may take the place of those in `deleted`."""
    is_even: bool = False
    """Whether layers that are alike have to keep the same widths."""
    has_heads: bool = True
    """Whether the model has attention, even if its heads have to stay."""
    passes: list[Cost] = field(default_factory=list)
    """The entries that operations write. They serve the timing, and are not stored."""

    def reject(self, tie: Tie, reason: str) -> None:
        self.ties.remove(tie)
        self.reasons |= dict.fromkeys((part.name for part in tie.masked), reason)

    def without(self, levels: Sequence[Level]) -> Wiring:
        def stays(name: str) -> bool:
            return not any(level.holds(name) for level in levels)

        return replace(
            self,
            ties=[tie for tie in self.ties if stays(tie.name)],
            costs=[cost for cost in self.costs if stays(cost.path)],
            dense=self.dense or sum(cost.macs for cost in self.costs),
            deleted=list(levels),
        )

    def reason(self, name: str) -> str:
        if any(level.holds(name) for level in self.deleted):
            return self.UNDECIDED if self.candidates else self.DELETED
        return self.reasons.get(name, self.UNSEEN)

    def state(self) -> dict[str, Any]:
        ties = [
            [width, [list(part) for part in masked], [list(part) for part in readers], *rest]
            for width, masked, readers, *rest in self.ties
        ]
        costs = [list(cost) for cost in self.costs]
        shape = {"deleted": [list(level) for level in self.deleted], "is_even": self.is_even}
        shape |= {"candidates": list(map(list, self.candidates)), "has_heads": self.has_heads}
        return {"ties": ties, "reasons": self.reasons, "costs": costs, "dense": self.dense} | shape

    @classmethod
    def restored(cls, state: dict[str, Any]) -> Wiring:
        ties = [
            Tie(width, [Slices(*x) for x in masked], [Slices(*x) for x in readers], *rest)
            for width, masked, readers, *rest in state["ties"]
        ]
        costs = [Cost(*cost) for cost in state.get("costs", [])]
        deleted, candidates = (
            [Level(*level) for level in state.get(name, [])] for name in ("deleted", "candidates")
        )
        shape = deleted, candidates, state.get("is_even", False), state.get("has_heads", True)
        return cls(ties, dict(state["reasons"]), costs, state.get("dense"), *shape)
