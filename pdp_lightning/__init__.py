"""Parameter-free differentiable pruning for PyTorch Lightning."""

from pdp_lightning._pdp import PDPCallback
from pdp_lightning._rectified import RectifiedPDPCallback
from pdp_lightning._semi_structured import to_semi_structured
from pdp_lightning._shrink import load_shrunk, shrink
from pdp_lightning._sparse_file import load_sparse, save_sparse
from pdp_lightning.functional import hard_mask, has_pattern, soft_mask, threshold

__all__ = [
    "PDPCallback",
    "RectifiedPDPCallback",
    "hard_mask",
    "has_pattern",
    "load_shrunk",
    "load_sparse",
    "save_sparse",
    "shrink",
    "soft_mask",
    "threshold",
    "to_semi_structured",
]
