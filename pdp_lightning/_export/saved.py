"""A checkpoint, a state dict or safetensors files, read without running anything in them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from pdp_lightning._core import state as stored
from pdp_lightning._export.sparse_file import is_sparse_file, load_sparse
from pdp_lightning._structure.shrink import load_shrunk
from pdp_lightning._weights.layers import plain_name
from pdp_lightning.functional import has_pattern


@dataclass(frozen=True)
class Matrix:
    name: str
    weight: Tensor
    input_axis: int | None
    """Known for the layers that a pruning callback has saved, and only for those."""

    @property
    def zeros(self) -> int:
        return int((self.weight == 0).sum())


@dataclass(frozen=True)
class Saved:
    weights: dict[str, Any]
    pruning: dict[str, Any] = field(default_factory=dict)
    checkpoint: dict[str, Any] = field(default_factory=dict)
    """All of a Lightning checkpoint."""

    @classmethod
    def read(cls, path: Path) -> Saved:
        if files := cls.safetensors_at(path):
            return cls({name: x for file in files for name, x in _load_safetensors(file).items()})
        if not path.is_file():
            raise ValueError(
                f"{path} is no file, and no folder of safetensors files. Name a checkpoint, such "
                "as last.ckpt."
            )
        content = _load(path)
        weights = content.get("state_dict", content) if isinstance(content, Mapping) else None
        if not isinstance(weights, Mapping) or not any(map(torch.is_tensor, weights.values())):
            raise ValueError(f"{path} holds no weights. Name a checkpoint or a saved state dict.")
        plain = {plain_name(str(name)): value for name, value in weights.items()}
        if weights is content:
            return cls(plain)
        pruning = stored.find(content)
        return cls(plain, stored.migrated(pruning) if pruning else {}, dict(content))

    @staticmethod
    def safetensors_at(path: Path) -> list[Path]:
        paths = sorted(path.iterdir()) if path.is_dir() else [path]
        return [file for file in paths if file.is_file() and file.suffix.lower() == ".safetensors"]

    def arguments_for(self, factory: Callable[..., Any]) -> dict[str, Any]:
        """The saved hyperparameters, as `load_from_checkpoint` would pass them."""
        saved = dict(self.checkpoint.get("hyper_parameters", {}))
        saved.pop("_instantiator", None)  # LightningCLI's, which names code to run.
        parameters = inspect.signature(factory).parameters
        named = {
            n for n, parameter in parameters.items() if parameter.kind is not parameter.VAR_KEYWORD
        }
        if (bundle := self.checkpoint.get("hparams_name")) in named:
            saved = {bundle: saved}
        return {n: x for n, x in saved.items() if n in named or len(named) < len(parameters)}

    def load_into(self, model: nn.Module) -> nn.Module:
        """With the hooks that `load_from_checkpoint` calls."""
        if self.checkpoint and hasattr(model, "on_load_checkpoint"):
            untyped: Any = model
            untyped.configure_model()
            untyped.on_load_checkpoint(self.checkpoint | {"state_dict": self.weights})
        return load_shrunk(model, self.weights).eval()

    @property
    def pattern(self) -> str | None:
        return self.pruning.get("settings", {}).get("pattern")

    def tensors(self) -> dict[str, Tensor]:
        """Each once, under the first of its names."""
        first: dict[object, tuple[str, Tensor]] = {}
        for name, tensor in self.weights.items():
            if isinstance(tensor, Tensor) and tensor.layout == torch.strided and tensor.numel():
                first.setdefault((tensor.data_ptr(), tensor.shape, tensor.stride()), (name, tensor))
        return dict(first.values())

    def matrices(self) -> list[Matrix]:
        entries = self.pruning.get("layers", {}).values()
        axes = {name: entry["input_axis"] for entry in entries for name in entry["names"]}
        return [
            Matrix(name, tensor, axes.get(name))
            for name, tensor in self.tensors().items()
            if tensor.ndim >= 2 and tensor.is_floating_point()
        ]

    def has_dead_channels(self) -> bool:
        if self.pruning and self.pattern not in ("channel", "head"):
            return False
        return any(
            has_pattern(matrix.weight, "channel", axis) and (self.pruning or matrix.weight.any())
            for matrix in self.matrices()
            for axis in (0, 1)
        )

    def caveat(self) -> str | None:
        """Why this is not the pruned model that a user would want to ship."""
        if not any(matrix.zeros for matrix in self.matrices()):
            return "This model is dense. Unless it has been shrunk, it has not been pruned."
        if self.pruning and self.pruning["position"] < self.pruning["plan"]["anneal_end"]:
            return "This checkpoint is from before pruning had finished. Take a later one."
        return None


def _load_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_sparse(path) if is_sparse_file(path) else load_file(path)
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}. Copy or save it again.") from error


def _load(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # What torch raises depends on where a file goes wrong.
        raise ValueError(
            f"{path} is damaged, is no checkpoint, or holds objects other than tensors and plain "
            "values, which are never unpickled here. If you trust it, load it yourself, and save "
            "it with pdp_lightning.save_sparse."
        ) from error
