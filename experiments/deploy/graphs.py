"""Files that run without the model's code. Each is checked against the model before it is kept."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, ShapesCollection

from pdp_lightning._channels.dry_run import call, tensors_in
from pdp_lightning.experiments.errors import SetupError


def as_program(model: nn.Module, example: Any) -> bytes:
    program, file = _trace(model, example), io.BytesIO()
    _check(list(tensors_in(call(program.module(), example))), model, example)
    torch.export.save(program, file)
    return file.getvalue()


def as_onnx(model: nn.Module, example: Any) -> bytes:
    import onnxruntime
    import onnxscript  # noqa: F401  # torch needs it, and would say so only after the tracing.

    program = _trace(model, example)
    try:
        converted: Any = torch.onnx.export(program, (), dynamo=True, verbose=False)
        content = converted.model_proto.SerializeToString()
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        inputs = zip(session.get_inputs(), tensors_in(example), strict=True)
        outputs = session.run(None, {port.name: value.numpy() for port, value in inputs})
    except Exception as error:
        raise SetupError(f"The model does not convert to ONNX. Try .pt2. {error}") from error
    _check([torch.as_tensor(output) for output in outputs], model, example)
    return content


def _trace(model: nn.Module, example: Any) -> ExportedProgram:
    positional = example if isinstance(example, tuple) else (example,)
    args, kwargs = ((), dict(example)) if isinstance(example, Mapping) else (positional, {})
    shapes: Any = ShapesCollection()
    for tensor in tensors_in(example):
        if tensor.ndim and len(tensor) > 1:
            shapes[tensor] = {0: Dim.AUTO}
    try:
        return torch.export.export(model, args, kwargs, dynamic_shapes=shapes, strict=False)
    except Exception as error:
        raise SetupError(
            "torch.export cannot trace the model's forward. Check the example input, or export "
            f"to .safetensors. {type(error).__name__}: {error}"
        ) from error


@torch.no_grad()
def _check(outputs: Sequence[Tensor], model: nn.Module, example: Any) -> None:
    expected = list(tensors_in(call(model, example)))
    precision = max(torch.finfo(p.dtype).eps for p in model.parameters() if p.is_floating_point())
    if [x.shape for x in outputs] != [x.shape for x in expected] or any(
        not (a.double() - b.double()).norm() <= precision**0.5 * b.double().norm()
        for a, b in zip(outputs, expected, strict=True)
    ):
        raise SetupError(
            "The exported graph does not give the model's outputs, so nothing was written. Take "
            "randomness and state out of forward, or export to .safetensors."
        )
