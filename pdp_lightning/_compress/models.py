"""Private copies of the user's model, in the state that learning from a teacher needs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain

import torch
from torch import nn

from pdp_lightning._channels.dry_run import copy_of


def sharing_weights(model: nn.Module) -> nn.Module:
    return copy_of(model, {id(p): nn.Parameter(p.detach(), False) for p in model.parameters()})


@contextmanager
def repeatable(model: nn.Module) -> Iterator[None]:
    """Frozen, and without dropout, moving statistics or a cache of earlier calls."""
    with ExitStack() as undo:

        def change(owner: object, **values: object) -> None:
            for name, value in values.items():
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)

        for module in model.modules():
            change(module, training=False)
            if isinstance(module, nn.RNNBase):  # cuDNN has no backward pass in evaluation mode.
                change(module, training=True, dropout=0.0)
            if getattr(config := getattr(module, "config", None), "use_cache", False):
                change(config, use_cache=False)
        for param in model.parameters():
            change(param, requires_grad=False, grad=None)
        yield


@contextmanager
def in_single_precision(module: nn.Module) -> Iterator[None]:
    """Adam's steps would be lost in half precision."""
    tensors = chain(module.parameters(), module.buffers())
    halves = {x: x.dtype for x in tensors if x.dtype in (torch.float16, torch.bfloat16)}
    for tensor in halves:
        tensor.data = tensor.data.float()
    yield
    for tensor, dtype in halves.items():
        # A kept weight must not round to zero.
        least = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
        tensor.data = tensor.data.abs().clamp_min(least).mul(tensor.data.sign()).to(dtype)
