"""A checkpoint, a state dict or a sparse file, read without running anything in it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pdp_lightning import load_sparse
from pdp_lightning._core import state as stored
from pdp_lightning._weights.layers import plain_name
from pdp_lightning.experiments.errors import SetupError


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
    hyperparameters: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Saved:
        if not path.is_file():
            raise SetupError(f"{path} is no file. Name a checkpoint, such as last.ckpt.")
        if path.suffix.lower() == ".safetensors":
            try:
                return cls(load_sparse(path))
            except ValueError as error:
                raise SetupError(str(error)) from error
        content = _load(path)
        weights = content.get("state_dict", content) if isinstance(content, Mapping) else None
        if not isinstance(weights, Mapping) or not any(map(torch.is_tensor, weights.values())):
            raise SetupError(f"{path} holds no weights. Name a checkpoint or a saved state dict.")
        plain = {plain_name(str(name)): value for name, value in weights.items()}
        if weights is content:
            return cls(plain)
        pruning = stored.find(content) or {}
        try:
            pruning = pruning and stored.migrated(pruning)
        except ValueError as error:
            raise SetupError(f"{path}: {error}") from error
        return cls(plain, pruning, content.get("hyper_parameters", {}))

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
        axes = {name: entry.get("input_axis", 1) for entry in entries for name in entry["names"]}
        return [
            Matrix(name, tensor, axes.get(name))
            for name, tensor in self.tensors().items()
            if tensor.ndim >= 2 and tensor.is_floating_point()
        ]

    def caveat(self) -> str | None:
        """Why this is not the pruned model that a user would want to ship."""
        if not any(matrix.zeros for matrix in self.matrices()):
            return "This model is dense. Unless it has been shrunk, it has not been pruned."
        if self.pruning and self.pruning["position"] < self.pruning["plan"]["anneal_end"]:
            return "This checkpoint is from before pruning had finished. Take a later one."
        return None


def _load(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # What torch raises depends on where a file goes wrong.
        raise SetupError(
            f"{path} is damaged, is no checkpoint, or holds objects other than tensors and plain "
            "values, which are never unpickled here. If you trust it, load it yourself, and save "
            "it with pdp_lightning.save_sparse."
        ) from error
