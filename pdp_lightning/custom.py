"""A pruning method of your own in a Trainer. docs/extending.md shows both ways."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pdp_lightning._hosts.callback import PruningCallback
from pdp_lightning._methods.method import Method
from pdp_lightning._methods.schedule import Curve, Duration
from pdp_lightning._patterns.allocation import AllocationSpec
from pdp_lightning._patterns.chooser import SMALLEST_THRESHOLD
from pdp_lightning._patterns.cut import Cut
from pdp_lightning._patterns.spec import NOfM, PatternSpec
from pdp_lightning._weights.layers import Selectors

__all__ = ["CustomCallback", "PruningCallback"]


class CustomCallback(PruningCallback):
    """Subclass this and override `effective`. The arguments are `PDPCallback`'s.

    The smallest weights are pruned, by a new ranking after every optimizer step. Both formulas
    must work entry by entry: they get flat tensors that may hold parts of several layers.
    """

    def __init__(
        self,
        sparsity: float | None = None,
        *,
        macs: float | None = None,
        pattern: PatternSpec = None,
        allocation: AllocationSpec | None = "global",
        warmup: Duration | None = None,
        ramp: Duration | None = None,
        schedule: Curve = "cubic",
        include: Selectors | None = None,
        exclude: Selectors | None = None,
        keep_zeros: bool = False,
        record: bool | str | Path = True,
    ) -> None:
        method = _Formulas(
            sparsity,
            macs=macs,
            pattern=pattern,
            allocation=None if allocation == "global" else allocation,
            warmup=warmup,
            ramp=ramp,
            schedule=schedule,
            include=include,
            exclude=exclude,
            keep_zeros=keep_zeros,
            owner=self,
        )
        super().__init__(method, record=record)

    def effective(self, weight: Tensor, keep: Tensor, threshold: Tensor) -> Tensor:
        """The weights that training sees. Autograd differentiates this in `weight`.

        `keep` is the hard decision. `threshold` is 0 where nothing is pruned yet.
        """
        return weight * keep

    def delivered(self, weight: Tensor, keep: Tensor, threshold: Tensor) -> Tensor:
        """The weights that are validated and saved. The engine zeroes the pruned ones."""
        return self.effective(weight, keep, threshold)


@dataclass(kw_only=True)
class _Formulas(Method):
    owner: CustomCallback

    patterns = (NOfM,)  # The formulas compare single weights with the threshold.
    is_soft = True

    @property
    def name(self) -> str:
        return type(self.owner).__name__

    def describe(self) -> dict[str, Any]:
        return {name: value for name, value in super().describe().items() if name != "owner"}

    def hyperparameters(self) -> dict[str, Any]:
        """A subclass's own arguments, where it keeps them as attributes of the same names."""
        kind, values = type(self.owner), vars(self.owner)
        shared = inspect.signature(CustomCallback).parameters
        names = [name for name in inspect.signature(kind).parameters if name not in shared]
        return {n: values[n] for n in names if type(values.get(n)) in (bool, int, float, str)}

    def effective(self, weight: Tensor, cut: Cut) -> Tensor:
        return self.owner.effective(*_arguments(weight, cut)).detach()

    def delivered(self, weight: Tensor, cut: Cut) -> Tensor:
        return self.owner.delivered(*_arguments(weight, cut)).detach().where(cut.keep, 0)

    def gradient(self, weight: Tensor, grad: Tensor, mask: Tensor | None, cut: Cut) -> Tensor:
        weight, keep, threshold = _arguments(weight, cut)
        with torch.enable_grad():
            shown = self.owner.effective(weight.requires_grad_(), keep, threshold)
            return torch.autograd.grad(shown, weight, grad.to(shown.dtype))[0]


def _arguments(weight: Tensor, cut: Cut) -> tuple[Tensor, Tensor, Tensor]:
    """Copies, so that a formula which works in place cannot change the engine's state."""
    return weight.clone(), cut.keep.clone(), cut.threshold * (cut.threshold > SMALLEST_THRESHOLD)
