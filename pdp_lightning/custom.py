"""What a pruning method of your own can be built from. docs/methods.md shows how."""

from typing import TYPE_CHECKING

from pdp_lightning._compress.one_shot import OneShot
from pdp_lightning._compress.sparsegpt import SparseGPT
from pdp_lightning._lazy import lazy_exports
from pdp_lightning._methods.method import LayerLearner, LayerNumbers, LayerStep, Statistics
from pdp_lightning._methods.phases import Shares
from pdp_lightning._methods.schedule import Clock, Curve, Plan, logistic
from pdp_lightning._methods.scores import Scored
from pdp_lightning._methods.settings import added
from pdp_lightning._weights.chunks import Array
from pdp_lightning._weights.layers import Selectors

if TYPE_CHECKING:
    from pdp_lightning._hosts.lightning.callback import MethodCallback, PruningCallback
else:
    __getattr__ = lazy_exports(
        "pdp_lightning", {"_hosts.lightning.callback": "MethodCallback PruningCallback"}
    )

__all__ = [
    "Array",
    "Clock",
    "Curve",
    "LayerLearner",
    "LayerNumbers",
    "LayerStep",
    "MethodCallback",
    "OneShot",
    "Plan",
    "PruningCallback",
    "Scored",
    "Selectors",
    "Shares",
    "SparseGPT",
    "Statistics",
    "added",
    "logistic",
]
