from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from pdp_lightning._compress.job import Job, State, Steps
from pdp_lightning._compress.one_shot import OneShot, prune_at_once
from pdp_lightning._core.layer_set import listed
from pdp_lightning._warn import warn
from pdp_lightning._weights.layers import Layer


class OneStroke(NamedTuple):
    """Single weights or N:M, from the inputs that each layer sees."""

    method: OneShot
    path: str
    zeros: Mapping[Layer, int]
    is_final: bool
    title: str = "Pruning at one stroke"
    steps: int = 0

    def __call__(self, job: Job, saved: State) -> Steps:
        module, batches = job.student.get_submodule(self.path), job.inputs.of(self.path)
        unseen = prune_at_once(self.method.resolved(), module, filter(None, batches), self.zeros)
        if unseen and self.is_final:
            found = listed(dict.fromkeys(unseen, "its inputs cannot be seen"))
            warn(f"{self.method.name} pruned by magnitude: {found}.")
        yield from ()
