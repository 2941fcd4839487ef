"""Parameter-free differentiable pruning for PyTorch Lightning."""

from pdp_lightning._pdp import PDPCallback
from pdp_lightning._rectified import RectifiedPDPCallback
from pdp_lightning._sparse_file import load_sparse, save_sparse
from pdp_lightning.functional import hard_mask, soft_mask, threshold

__all__ = [
    "PDPCallback",
    "RectifiedPDPCallback",
    "hard_mask",
    "load_sparse",
    "save_sparse",
    "soft_mask",
    "threshold",
]
