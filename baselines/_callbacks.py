"""Each baseline as a Lightning callback, with the baseline's own arguments."""

from dataclasses import dataclass

from pdp_lightning.baselines._feather import Feather
from pdp_lightning.baselines._magnitude import Magnitude
from pdp_lightning.baselines._optg import OptG
from pdp_lightning.baselines._random import Random
from pdp_lightning.baselines._srste import SRSTE
from pdp_lightning.baselines._str import STR
from pdp_lightning.custom import MethodCallback


@dataclass(eq=False)
class FeatherCallback(MethodCallback, Feather):
    """`Feather` in a Trainer."""


@dataclass(eq=False)
class MagnitudeCallback(MethodCallback, Magnitude):
    """`Magnitude` in a Trainer."""


@dataclass(eq=False)
class OptGCallback(MethodCallback, OptG):
    """`OptG` in a Trainer."""


@dataclass(eq=False)
class RandomCallback(MethodCallback, Random):
    """`Random` in a Trainer."""


@dataclass(eq=False)
class SRSTECallback(MethodCallback, SRSTE):
    """`SRSTE` in a Trainer."""


@dataclass(eq=False)
class STRCallback(MethodCallback, STR):
    """`STR` in a Trainer."""
