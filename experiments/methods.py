"""The pruning methods by their names on the command line and in results."""

from __future__ import annotations

from collections.abc import Callable

from pdp_lightning import PDPCallback, RectifiedPDPCallback, baselines
from pdp_lightning._engine.callback import PruningCallback

DENSE = "dense"
CALLBACKS: dict[str, Callable[..., PruningCallback]] = {
    "pdp": PDPCallback,
    "rectified": RectifiedPDPCallback,
    "magnitude": baselines.MagnitudeCallback,
    "str": baselines.STRCallback,
    "optg": baselines.OptGCallback,
    "feather": baselines.FeatherCallback,
    "random": baselines.RandomCallback,
}
NAMES = [DENSE, *CALLBACKS]
