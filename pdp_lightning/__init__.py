"""Parameter-free differentiable pruning, for PyTorch Lightning and for plain loops."""

from typing import TYPE_CHECKING

from pdp_lightning._lazy import lazy_exports

if TYPE_CHECKING:
    from pdp_lightning._compress.driver import compress, distil
    from pdp_lightning._compress.max_drop import MaxDrop
    from pdp_lightning._core.pruner import Pruner
    from pdp_lightning._export.graphs import save_onnx, save_program
    from pdp_lightning._export.semi_structured import to_semi_structured
    from pdp_lightning._export.sparse_cpu import to_sparse_cpu
    from pdp_lightning._export.sparse_file import load_sparse, save_sparse
    from pdp_lightning._export.vocabulary import prune_vocabulary
    from pdp_lightning._hosts.lightning.callback import PDPCallback, RectifiedPDPCallback
    from pdp_lightning._methods.method import Method, Step
    from pdp_lightning._methods.pdp import PDP
    from pdp_lightning._methods.rectified import RectifiedPDP
    from pdp_lightning._patterns.cut import Cut
    from pdp_lightning._structure.operations import count_macs
    from pdp_lightning._structure.pretrained import load_pretrained
    from pdp_lightning._structure.shrink import load_shrunk, shrink
    from pdp_lightning._structure.timing import measure_speedup
    from pdp_lightning.functional import hard_mask, has_pattern, soft_mask, threshold
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "_structure.operations": "count_macs",
            "_structure.timing": "measure_speedup",
            "_compress.driver": "compress distil",
            "_compress.max_drop": "MaxDrop",
            "_export.vocabulary": "prune_vocabulary",
            "_core.pruner": "Pruner",
            "_export.graphs": "save_onnx save_program",
            "_export.semi_structured": "to_semi_structured",
            "_structure.pretrained": "load_pretrained",
            "_structure.shrink": "load_shrunk shrink",
            "_export.sparse_cpu": "to_sparse_cpu",
            "_export.sparse_file": "load_sparse save_sparse",
            "_hosts.lightning.callback": "PDPCallback RectifiedPDPCallback",
            "_methods.method": "Method Step",
            "_methods.pdp": "PDP",
            "_methods.rectified": "RectifiedPDP",
            "_patterns.cut": "Cut",
            "functional": "hard_mask has_pattern soft_mask threshold",
        },
    )

__all__ = [
    "PDP",
    "Cut",
    "MaxDrop",
    "Method",
    "PDPCallback",
    "Pruner",
    "RectifiedPDP",
    "RectifiedPDPCallback",
    "Step",
    "compress",
    "count_macs",
    "distil",
    "hard_mask",
    "has_pattern",
    "load_pretrained",
    "load_shrunk",
    "load_sparse",
    "measure_speedup",
    "prune_vocabulary",
    "save_onnx",
    "save_program",
    "save_sparse",
    "shrink",
    "soft_mask",
    "threshold",
    "to_semi_structured",
    "to_sparse_cpu",
]
