"""`pdp export`: from a checkpoint to a sparse file, an ONNX model or a torch.export program."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.filesize import decimal
from torch import nn

from pdp_lightning import has_pattern, load_shrunk, shrink
from pdp_lightning._export.sparse_file import encode_sparse
from pdp_lightning._files import write_atomically
from pdp_lightning.experiments.deploy.graphs import as_onnx, as_program
from pdp_lightning.experiments.deploy.saved import Saved
from pdp_lightning.experiments.errors import SetupError
from pdp_lightning.experiments.factories import find_model, importing_from_here

_GRAPHS = {".onnx": as_onnx, ".pt2": as_program}
_SPARSE = ".safetensors"


def export(checkpoint: Path, out: Path, model: str | None, input: Sequence[int] | None) -> None:
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    if (suffix := out.suffix.lower()) not in (_SPARSE, *_GRAPHS):
        raise SetupError(f"{out} names no format. End it in {_SPARSE}, {' or '.join(_GRAPHS)}.")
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
                content = _from_model(_build(model, saved), saved, suffix, input, console)
        write_atomically(out, content)
    except (ValueError, OSError) as error:
        raise SetupError(str(error)) from error
    console.print(f"Wrote {out}: {decimal(len(content))}")
    if model is None and _has_dead_channels(saved):
        console.print("Its pruned channels are still there, as zeros. --model removes them.")
    if caveat := saved.caveat():
        console.print(caveat, style="yellow")


def _from_model(
    model: nn.Module, saved: Saved, suffix: str, shape: Sequence[int] | None, console: Console
) -> bytes:
    if _has_dead_channels(saved):
        before, model = _size(model), shrink(model, _example(model, shape))
        console.print(
            f"Removed the pruned channels: {before:,} parameters are now {_size(model):,}."
        )
    if suffix == _SPARSE:
        return encode_sparse(model.state_dict())
    return _GRAPHS[suffix](model, _example(model, shape))


def _has_dead_channels(saved: Saved) -> bool:
    if saved.pruning and saved.pattern != "channel":
        return False
    return any(
        has_pattern(matrix.weight, "channel", axis) and matrix.weight.any()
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
