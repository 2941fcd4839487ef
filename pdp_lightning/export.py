"""The parts of exporting, for tools that want bytes, times or a look into a checkpoint."""

from pdp_lightning._export.graphs import (
    as_int8,
    as_onnx,
    as_program,
    is_our_program,
    onnx_runner,
)
from pdp_lightning._export.saved import Matrix, Saved
from pdp_lightning._export.sparse_file import encode_sparse, is_sparse_file
from pdp_lightning._structure.operations import OperationCounter
from pdp_lightning._structure.outputs import call, relative_change, tensors_in
from pdp_lightning._structure.timing import least_seconds, timed_rounds

__all__ = [
    "Matrix",
    "OperationCounter",
    "Saved",
    "as_int8",
    "as_onnx",
    "as_program",
    "call",
    "encode_sparse",
    "is_our_program",
    "is_sparse_file",
    "least_seconds",
    "onnx_runner",
    "relative_change",
    "tensors_in",
    "timed_rounds",
]
