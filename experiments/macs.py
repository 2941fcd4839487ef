"""Multiply-accumulates with a weight, per example. Attention's own products have none."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities.data import extract_batch_size
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from pdp_lightning._weights.layers import is_conv1d

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class MacCounter(pl.Callback):
    """Counts on the first batch of a validation, while `armed`."""

    def __init__(self) -> None:
        self.armed = False
        self.dense = self.remaining = 0.0
        self._handles: list[Any] = []

    def on_validation_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, *args: Any, **_: Any
    ) -> None:
        if self.armed:
            self.armed, self._examples = False, extract_batch_size(batch)
            self._handles = [
                module.register_forward_hook(self._count, with_kwargs=True)
                for module in pl_module.modules()
                if next(module.parameters(recurse=False), None) is not None
            ]

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _count(self, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        if isinstance(module, nn.MultiheadAttention):
            args = [*args, *(kwargs[name] for name in ("query", "key", "value") if name in kwargs)]
        for weight, uses in _uses(module, [*args, *kwargs.values()], output):
            self.dense += uses * weight.numel() / self._examples
            self.remaining += uses * int(weight.count_nonzero()) / self._examples


def _uses(module: Any, inputs: list[Any], output: Any) -> Iterator[tuple[Tensor, int]]:
    """Each weight of the module, and how often the call has used each of its entries."""
    if isinstance(module, nn.Linear | nn.Bilinear) or is_conv1d(module):
        yield module.weight, _rows(output)
    elif isinstance(module, _CONVOLUTIONS):
        yield module.weight, output.numel() // module.out_channels
    elif isinstance(module, _TRANSPOSED):
        yield module.weight, inputs[0].numel() // module.in_channels
    elif isinstance(module, nn.RNNBase | nn.RNNCellBase):
        steps = inputs[0].data if isinstance(inputs[0], PackedSequence) else inputs[0]
        yield from ((weight, _rows(steps)) for weight in module.parameters() if weight.ndim == 2)
    elif isinstance(module, nn.MultiheadAttention):
        apart = module.q_proj_weight, module.k_proj_weight, module.v_proj_weight
        weights = apart if module.in_proj_weight is None else module.in_proj_weight.chunk(3)
        yield from zip(weights, map(_rows, inputs[:3]), strict=True)
        yield module.out_proj.weight, _rows(inputs[0])


def _rows(tensor: Tensor) -> int:
    return tensor.numel() // tensor.size(-1)
