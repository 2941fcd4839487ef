"""Other pruning methods, on PDP's engine. docs/methods.md lists how they differ from the papers."""

from typing import TYPE_CHECKING

from pdp_lightning._lazy import lazy_exports
from pdp_lightning.baselines._feather import Feather
from pdp_lightning.baselines._magnitude import Magnitude
from pdp_lightning.baselines._optg import OptG
from pdp_lightning.baselines._random import Random
from pdp_lightning.baselines._srste import SRSTE
from pdp_lightning.baselines._str import STR
from pdp_lightning.baselines._wanda import Wanda
from pdp_lightning.custom import SparseGPT

__all__ = [
    "SRSTE",
    "STR",
    "Feather",
    "FeatherCallback",
    "Magnitude",
    "MagnitudeCallback",
    "OptG",
    "OptGCallback",
    "Random",
    "RandomCallback",
    "SRSTECallback",
    "STRCallback",
    "SparseGPT",
    "Wanda",
]

if TYPE_CHECKING:
    from pdp_lightning.baselines._callbacks import (
        FeatherCallback,
        MagnitudeCallback,
        OptGCallback,
        RandomCallback,
        SRSTECallback,
        STRCallback,
    )
else:
    __getattr__ = lazy_exports(__name__, {"_callbacks": " ".join(__all__)})
