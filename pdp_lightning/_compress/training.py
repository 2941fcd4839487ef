"""Trains one stage under a method, and can go on after it was killed."""

from __future__ import annotations

import io
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pdp_lightning._core.run import Run
from pdp_lightning._weights.layers import Layer
from pdp_lightning.files import check_version, write_atomically

SECONDS_BETWEEN_SAVES = 60
_VERSION = 1


class Bookmark:
    """One stage's progress in a file. Without a path, it keeps nothing."""

    def __init__(self, path: Path | None, module: nn.Module) -> None:
        self._path, self._module, self._saved_at = path, module, time.monotonic()

    def load(self) -> dict[str, Any]:
        """Puts the saved weights into the module."""
        if not (self._path and self._path.exists()):
            return {}
        saved = torch.load(self._path, map_location="cpu", weights_only=True)
        check_version(self._path, saved["version"], _VERSION)
        self._module.load_state_dict(saved["weights"])
        return saved

    @property
    def is_due(self) -> bool:
        return bool(self._path) and time.monotonic() - self._saved_at >= SECONDS_BETWEEN_SAVES

    def save(self, **state: Any) -> None:
        if self._path:
            state |= {"version": _VERSION, "weights": self._module.state_dict()}
            torch.save(state, file := io.BytesIO())
            write_atomically(self._path, file.getvalue())
            self._saved_at = time.monotonic()


def make_optimizer(
    module: nn.Module, layers: Sequence[Layer], lr: float | None, relative_lr: float
) -> torch.optim.Adam:
    """For `layers`, biases and norms. Models differ in scale, so rates follow each layer's own."""
    sizes = {x.param: x.param.detach().square().mean().sqrt().item() for x in layers}
    typical = float(np.median(list(sizes.values())))
    groups: list[dict[str, Any]] = [
        {"params": [param], "lr": lr or relative_lr * size} for param, size in sizes.items()
    ]
    if vectors := [p for p in module.parameters() if p.ndim < 2 and p.is_floating_point()]:
        groups.append({"params": vectors, "lr": lr or relative_lr * typical})
    for group in groups:
        group["peak_lr"] = group["lr"]
        for param in group["params"]:
            param.requires_grad_()
    return torch.optim.Adam(groups, betas=(0.9, 0.95), fused=True)


def train(
    run: Run, loss: Callable[[int], Tensor], batches: int, steps: int, bookmark: Bookmark
) -> Iterator[float]:
    """From where `run` stands. Yields each step's loss, which `loss` gives for a batch's number."""
    [optimizer], shuffle = run.optimizers, np.random.default_rng(0).permutation
    order = np.concatenate([shuffle(batches) for _ in range(-(-steps // batches))]).tolist()
    for step in range(run.engine.position, steps):
        for group in optimizer.param_groups:  # A short rise, a plateau, and a fall to zero.
            group["lr"] = group["peak_lr"] * min((step + 1) / 8, 1, 1.5 * (1 - step / steps))
        run.before_forward()
        (found := loss(order[step])).backward()
        if not found.isfinite():
            raise FloatingPointError(
                f"The error of step {step + 1} is not finite. Check that the dense model's outputs "
                "are, for every batch, or give a lower lr."
            )
        run.before_step(optimizer, None)
        optimizer.step()
        optimizer.zero_grad()
        run.after_step(step + 1)
        if bookmark.is_due:
            bookmark.save(optimizer=optimizer.state_dict(), pruning=run.state_dict())
        yield found.item()
    run.finish()
