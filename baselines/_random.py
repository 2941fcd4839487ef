"""Random pruning: the control that any criterion has to beat."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pdp_lightning._engine.allocation import AllocationSpec
from pdp_lightning._engine.blocks import Block
from pdp_lightning._engine.callback import PruningCallback
from pdp_lightning._engine.method import Method
from pdp_lightning._engine.pruner import Pruner
from pdp_lightning._engine.schedule import Curve, Duration, Phases
from pdp_lightning._engine.settings import Selectors, Settings, refuse_pattern
from pdp_lightning._patterns.spec import PatternSpec


class RandomCallback(PruningCallback):
    """A hard mask that takes the weights in a random order, whatever their values.

    Args:
        seed: Decides that order, which is the same on every rank.

    The other arguments are `PDPCallback`'s.
    """

    def __init__(
        self,
        sparsity: float | None = None,
        *,
        pattern: PatternSpec = None,
        allocation: AllocationSpec = "global",
        warmup: Duration | None = None,
        ramp: Duration | None = None,
        schedule: Curve = "cubic",
        seed: int = 0,
        include: Selectors | None = None,
        exclude: Selectors | None = None,
        keep_zeros: bool = False,
        record: bool | str | Path = True,
    ) -> None:
        refuse_pattern(self, pattern)
        if not (type(seed) is int and 0 <= seed < 2**63):
            raise ValueError(f"seed must be a whole number, 0 or more, not {seed!r}.")
        phases = Phases(warmup, ramp, anneal=0)
        super().__init__(
            Random,
            Settings(
                "Random",
                {"seed": seed},
                sparsity,
                allocation,
                phases,
                schedule,
                include,
                exclude,
                keep_zeros,
                record,
            ),
        )


class Random(Method):
    ranks_magnitudes = False
    per_weight = ("order",)

    def __init__(self, pruner: Pruner, seed: int) -> None:
        super().__init__(pruner)
        self._seed = seed

    def initialize(self, layer: int, tensors: dict[str, Tensor]) -> None:
        own = self.pruner.layers[layer]
        entropy = [self._seed, *own.name.encode()]
        order = np.random.default_rng(entropy).random(own.param.shape, np.float32)
        tensors["order"].copy_(self.pruner.shards.part(torch.from_numpy(order)))

    def score(self, block: Block, span: slice) -> Tensor:
        # Zero times the magnitude lets the selection notice weights that are not finite.
        return super().score(block, span).mul_(0).add_(block.extra["order"][span])
