"""What a model costs, in operations or in time, as a function of its widths and its depth."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

# Kernels are fastest on multiples of 16. Narrow layers need finer steps, and so do last channels.
_MULTIPLES, _LEAST_STEPS = (16, 8, 4, 2, 1), 16
_LANES = 8  # A processor takes as long for fewer channels, so finer steps would save no time.


def multiples_for(width: int, is_timed: bool) -> list[int]:
    """The step between a layer's widths, and then the widths that it can have below that."""
    coarsest = max(width // _LEAST_STEPS, min(_LANES, width // 2) if is_timed else 1, 1)
    return [n for n in _MULTIPLES if n <= coarsest]


class Cost(NamedTuple):
    """Of some operations of the dense model."""

    amount: int
    weight: str | None
    factors: list[dict[str, float]]
    """The sides of the product. For each, the share of it that each group makes up."""
    path: str = ""
    """Of the module that runs them."""

    def left(self, lost: Mapping[str, float]) -> float:
        """When each group has lost that share of its width."""
        sides = (sum(x * lost.get(name, 0) for name, x in side.items()) for side in self.factors)
        return self.amount * math.prod(1 - gone for gone in sides)


class Costs(NamedTuple):
    """Multiply-accumulates, or with `is_time` billionths of the dense model's time."""

    terms: Sequence[Cost]
    dense: int
    is_time: bool = False

    @classmethod
    def of(cls, terms: Sequence[Cost], is_time: bool = False) -> Costs:
        return cls(terms, sum(term.amount for term in terms), is_time)

    def within(self, stays: Callable[[str], bool]) -> Costs:
        """Without the modules whose paths do not stay."""
        return self._replace(terms=[term for term in self.terms if stays(term.path)])

    def share(self, lost: Mapping[str, float]) -> float:
        return sum(term.left(lost) for term in self.terms) / (self.dense or 1)
