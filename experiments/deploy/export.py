"""`pdp export`: from a checkpoint to a sparse file, an ONNX model or a torch.export program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.filesize import decimal
from torch import nn

from pdp_lightning import has_pattern, load_shrunk, shrink
from pdp_lightning._channels.dry_run import call
from pdp_lightning._export.sparse_file import encode_sparse
from pdp_lightning._export.timing import median_seconds
from pdp_lightning._files import write_atomically
from pdp_lightning.experiments.deploy.graphs import as_onnx, as_program, runtime
from pdp_lightning.experiments.deploy.quantizing import output_change, with_int8
from pdp_lightning.experiments.deploy.saved import Saved
from pdp_lightning.experiments.errors import SetupError
from pdp_lightning.experiments.factories import find_model, importing_from_here

_GRAPHS = {".onnx": as_onnx, ".pt2": as_program}
_SPARSE = ".safetensors"
_PATIENCE_SECONDS = 1.0


def export(
    checkpoint: Path, out: Path, model: str | None, input: Sequence[int] | None, int8: bool = False
) -> None:
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    if (suffix := out.suffix.lower()) not in (_SPARSE, *_GRAPHS):
        raise SetupError(f"{out} names no format. End it in {_SPARSE}, {' or '.join(_GRAPHS)}.")
    if int8 and suffix != ".onnx":
        raise SetupError(f"--int8 quantizes through ONNX Runtime. End {out} in .onnx.")
    if model is None and (suffix != _SPARSE or input):
        raise SetupError(
            "A checkpoint holds no code. Name the class or function that builds the model, as in "
            "--model my_file:MyModule."
        )
    saved = Saved.read(checkpoint)
    if out.exists() and out.samefile(checkpoint):
        raise SetupError(f"{out} is the file to export from. Give the new one another name.")
    try:
        if model is None:
            content = encode_sparse(saved.weights)
        else:
            with importing_from_here():
                content = _from_model(_build(model, saved), saved, suffix, input, int8, console)
        write_atomically(out, content)
    except (ValueError, OSError) as error:
        raise SetupError(str(error)) from error
    dense = sum(tensor.nbytes for tensor in saved.tensors().values())
    console.print(f"Wrote {out}: {decimal(len(content))}, from {decimal(dense)} of dense weights.")
    if model is None and _has_dead_channels(saved):
        console.print("Its pruned channels are still there, as zeros. --model removes them.")
    if caveat := saved.caveat():
        console.print(caveat, style="yellow")


def _from_model(
    model: nn.Module,
    saved: Saved,
    suffix: str,
    shape: Sequence[int] | None,
    int8: bool,
    console: Console,
) -> bytes:
    has_dead_channels = _has_dead_channels(saved)
    has_example = shape or getattr(model, "example_input_array", None) is not None
    if suffix == _SPARSE and not (has_dead_channels or has_example):
        return encode_sparse(model.state_dict())
    example = _example(model, shape)
    small = shrink(model, example) if has_dead_channels else model
    if has_dead_channels:
        console.print(
            f"Removed the pruned channels: {_size(model):,} parameters are now {_size(small):,}."
        )
    runs = [partial(call, own, example) for own in (model, small)]
    if suffix == _SPARSE:
        content = encode_sparse(small.state_dict())
    else:
        content = _GRAPHS[suffix](small, example)
    if suffix == ".onnx":  # Both in one runtime, so that its own gain is not put down to pruning.
        before, exact = as_onnx(model, example) if has_dead_channels else content, content
        if int8:
            content = with_int8(exact)
            change = output_change(exact, content, example)
            console.print(f"int8 moves the example's outputs by {change:.1%} of their norm.")
        runs = [partial(runtime(file), example) for file in (before, content)]
    console.print(_latencies(runs, "ONNX Runtime" if suffix == ".onnx" else "torch"))
    return content


@torch.no_grad()
def _latencies(runs: Sequence[Callable[[], object]], place: str) -> str:
    before, after = median_seconds(runs, _PATIENCE_SECONDS)
    return (
        f"Latency of the example in {place}, on {torch.get_num_threads()} threads: "
        f"{1000 * before:.3g} ms before, {1000 * after:.3g} ms after, "
        f"{before / after:.1f} times as fast."
    )


def _has_dead_channels(saved: Saved) -> bool:
    if saved.pruning and saved.pattern not in ("channel", "head"):
        return False
    return any(
        has_pattern(matrix.weight, "channel", axis) and (saved.pruning or matrix.weight.any())
        for matrix in saved.matrices()
        for axis in (0, 1)
    )


def _build(name: str, saved: Saved) -> nn.Module:
    factory = find_model(name)
    arguments = {key: value for key, value in saved.hyperparameters.items() if factory.takes(key)}
    factory.check(arguments)
    model = factory.build(**arguments)
    if not isinstance(model, nn.Module):
        raise SetupError(f"{name} returned a {type(model).__name__}. It has to return the model.")
    return load_shrunk(model, saved.weights).eval()


def _example(model: nn.Module, shape: Sequence[int] | None) -> Any:
    if shape:
        # torch.export would take a batch of one for a fixed size.
        generator = torch.Generator().manual_seed(0)
        return torch.randn(2, *shape, generator=generator).to(next(model.parameters()))
    if (example := getattr(model, "example_input_array", None)) is None:
        raise SetupError(
            "The model has to run once. Give the shape of one example, as in --input 3x32x32, or "
            "set example_input_array on the model."
        )
    return example


def _size(model: nn.Module) -> int:
    return sum(param.numel() for param in model.parameters())
