"""Callbacks that take their method's arguments themselves: `PDPCallback(0.9)`."""

from dataclasses import dataclass, fields
from pathlib import Path

import lightning.pytorch as pl

from pdp_lightning._hosts.callback import PruningCallback
from pdp_lightning._methods.method import Method
from pdp_lightning._methods.pdp import PDP
from pdp_lightning._methods.rectified import RectifiedPDP


@dataclass(eq=False, kw_only=True)
class MethodCallback(PruningCallback):
    """A method as the second base class lends its fields, which editors and LightningCLI read.

    Args:
        record: The folder for the flip record, which `pdp report` reads. True is the logger's
            folder. False turns off the record, and the pictures and warnings made from it.
    """

    record: bool | str | Path = True

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __post_init__(self) -> None:
        bases = type(self).__mro__
        kind = next(b for b in bases if issubclass(b, Method) and not issubclass(b, pl.Callback))
        method = kind(**{field.name: getattr(self, field.name) for field in fields(kind)})
        soft = getattr(self, "soft_validation", False)
        PruningCallback.__init__(self, method, record=self.record, soft_validation=soft)


@dataclass(eq=False, kw_only=True)
class PDPCallback(MethodCallback, PDP):
    """Trains a model through PDP's soft mask, and leaves it with exactly `sparsity` zeros.

    docs/callback.md describes all the arguments, which are those of `PDP`, and:

    Args:
        soft_validation: Validate through the soft mask until it has cooled, so that the scores
            do not dip. Checkpoints hold the hard-pruned weights all the same.
    """

    soft_validation: bool = False


@dataclass(eq=False)
class RectifiedPDPCallback(MethodCallback, RectifiedPDP):
    """`RectifiedPDP` in a Trainer."""
