"""Gradual magnitude pruning: Zhu and Gupta, "To prune, or not to prune" (2017)."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor

from pdp_lightning._engine.allocation import AllocationSpec
from pdp_lightning._engine.blocks import Block
from pdp_lightning._engine.callback import PruningCallback
from pdp_lightning._engine.method import Method
from pdp_lightning._engine.pruner import Pruner
from pdp_lightning._engine.schedule import Curve, Duration, Phases
from pdp_lightning._engine.settings import Selectors, Settings, check_interval, under_pattern
from pdp_lightning._patterns.spec import PatternSpec, parse_pattern


class MagnitudeCallback(PruningCallback):
    """A hard mask on the smallest weights. They get no gradient, but keep their stored values.

    Args:
        update_every: Steps between new masks. By default 10, or fewer in a short ramp.

    The other arguments are `PDPCallback`'s.
    """

    def __init__(
        self,
        sparsity: float | None = None,
        *,
        pattern: PatternSpec = None,
        round_to: int = 1,
        allocation: AllocationSpec | None = None,
        warmup: Duration | None = None,
        ramp: Duration | None = None,
        schedule: Curve = "cubic",
        update_every: int | None = None,
        include: Selectors | None = None,
        exclude: Selectors | None = None,
        keep_zeros: bool = False,
        record: bool | str | Path = True,
    ) -> None:
        check_interval("update_every", update_every)
        unit = parse_pattern(pattern)
        sparsity, allocation = under_pattern(unit, sparsity, allocation)
        super().__init__(
            Magnitude,
            Settings(
                "Magnitude",
                {"update_every": update_every},
                sparsity,
                allocation,
                Phases(warmup, ramp, anneal=0),
                schedule,
                include,
                exclude,
                keep_zeros,
                record,
                pattern=unit,
                round_to=round_to,
            ),
        )


class Magnitude(Method):
    def __init__(self, pruner: Pruner, update_every: int | None) -> None:
        super().__init__(pruner)
        self._update_every = update_every

    def slope(self, block: Block, shown: Tensor) -> Tensor:
        return shown.copy_(block.keep.view(torch.uint8))

    def is_due(self, previous: int, position: int) -> bool:
        period = self._update_every or self.pruner.plan.period(masks=10, at_most=10)
        return position // period > previous // period
