"""int8 through ONNX Runtime. Weights are quantized symmetrically, so zeros stay zeros."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from pdp_lightning.experiments.deploy.graphs import runtime
from pdp_lightning.experiments.errors import SetupError


def with_int8(onnx_file: bytes) -> bytes:
    """Linear layers only. Their inputs are quantized as they come, which needs no calibration."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    def quantize(model: Any, path: Path) -> None:
        quantize_dynamic(model, path, op_types_to_quantize=["MatMul"], per_channel=True)

    content = quantized(onnx_file, quantize)
    if all(node.op_type != "MatMulInteger" for node in onnx.load_from_string(content).graph.node):
        raise SetupError(
            "--int8 found no linear layer. Convolutions need calibration data: export without it, "
            "and use ONNX Runtime's quantize_static."
        )
    return content


def quantized(onnx_file: bytes, quantize: Callable[[Any, Path], None]) -> bytes:
    import onnx

    model = onnx.load_from_string(onnx_file)
    del model.graph.value_info[:]  # The quantizer transposes weights, and trips over their shapes.
    with TemporaryDirectory() as folder:
        quantize(model, path := Path(folder) / "int8.onnx")
        return path.read_bytes()


def output_change(exact: bytes, rounded: bytes, example: Any) -> float:
    before, after = (
        torch.cat([output.flatten().double() for output in runtime(file)(example)])
        for file in (exact, rounded)
    )
    return float((after - before).norm() / before.norm())
