"""Other pruning methods, on PDP's engine. docs/methods.md lists how they differ from the papers."""

from pdp_lightning.baselines._feather import FeatherCallback
from pdp_lightning.baselines._magnitude import MagnitudeCallback
from pdp_lightning.baselines._optg import OptGCallback
from pdp_lightning.baselines._random import RandomCallback
from pdp_lightning.baselines._str import STRCallback

__all__ = ["FeatherCallback", "MagnitudeCallback", "OptGCallback", "RandomCallback", "STRCallback"]
