"""The pruning methods by their names on the command line and in results."""

from __future__ import annotations

from collections.abc import Callable

from pdp_lightning import PDPCallback
from pdp_lightning._engine.callback import PruningCallback
from pdp_lightning.baselines import MagnitudeCallback, OptGCallback, STRCallback

DENSE = "dense"
CALLBACKS: dict[str, Callable[..., PruningCallback]] = {
    "pdp": PDPCallback,
    "magnitude": MagnitudeCallback,
    "str": STRCallback,
    "optg": OptGCallback,
}
NAMES = [DENSE, *CALLBACKS]
