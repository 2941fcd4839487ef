"""Files that run without the model's code. Each is checked against the model before it is kept."""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping, Sequence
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
    import onnxruntime  # noqa: F401  # Either would be missed only after the tracing.
    import onnxscript  # noqa: F401

    program = _trace(model, example)
    try:
        converted: Any = torch.onnx.export(program, (), dynamo=True, verbose=False)
        content = converted.model_proto.SerializeToString()
        outputs = runtime(content)(example)
    except Exception as error:
        raise SetupError(f"The model does not convert to ONNX. Try .pt2. {error}") from error
    _check(outputs, model, example)
    return content


def runtime(onnx_file: bytes) -> Callable[[Any], list[Tensor]]:
    """The model in ONNX Runtime, on the CPU, with as many threads as torch has."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Idle threads would otherwise spin, and slow down whatever is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(onnx_file, options, ["CPUExecutionProvider"])

    def run(example: Any) -> list[Tensor]:
        inputs = zip(session.get_inputs(), tensors_in(example), strict=True)
        outputs = session.run(None, {port.name: value.numpy() for port, value in inputs})
        return list(map(torch.as_tensor, outputs))

    return run


def _trace(model: nn.Module, example: Any) -> ExportedProgram:
    positional = example if isinstance(example, tuple) else (example,)
    args, kwargs = ((), dict(example)) if isinstance(example, Mapping) else (positional, {})
    shapes: Any = ShapesCollection()
    for tensor in tensors_in(example):
        free = tensor.shape[: 1 if tensor.is_floating_point() else 2]  # Tokens have a length too.
        shapes[tensor] = {axis: Dim.AUTO for axis, size in enumerate(free) if size > 1}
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
