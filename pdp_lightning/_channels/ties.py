"""What tracing a model finds, in names and numbers that a checkpoint can hold."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple


class Slices(NamedTuple):
    """Where a tie's channels lie in one tensor."""

    name: str
    axis: int
    channels: list[int]
    """For each index along `axis`, its channel, or -1 if it is none of this tie's."""


class Tie(NamedTuple):
    """Channels that run through several layers, and can only be removed from all of them."""

    width: int
    masked: list[Slices]
    """The weights and biases that are zero in a pruned channel. The first is a matrix."""
    readers: list[Slices]
    """What goes with a removed channel but needs no mask, such as the next layer's inputs."""


@dataclass
class Wiring:
    OUTPUTS: ClassVar[str] = "its channels are the model's outputs"
    UNSEEN: ClassVar[str] = "not called as a linear or convolution layer of its own"

    ties: list[Tie] = field(default_factory=list)
    reasons: dict[str, str] = field(default_factory=dict)
    """Why the other matrices keep their channels."""

    def reject(self, tie: Tie, reason: str) -> None:
        self.ties.remove(tie)
        self.reasons |= dict.fromkeys((part.name for part in tie.masked), reason)

    def state(self) -> dict[str, Any]:
        ties = [[tie.width, *([list(s) for s in side] for side in tie[1:])] for tie in self.ties]
        return {"ties": ties, "reasons": self.reasons}

    @classmethod
    def restored(cls, state: dict[str, Any]) -> Wiring:
        ties = [
            Tie(width, [Slices(*part) for part in masked], [Slices(*part) for part in readers])
            for width, masked, readers in state["ties"]
        ]
        return cls(ties, dict(state["reasons"]))
