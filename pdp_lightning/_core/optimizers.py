"""Optimizers that would end in a wrongly pruned model, and steps that a scaler skips."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.optim import LBFGS, Optimizer

from pdp_lightning._weights.shards import Shards, local


def check_optimizers(optimizers: Sequence[Optimizer]) -> None:
    for optimizer in optimizers:
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(f"Pruning needs a torch optimizer, not a {type(optimizer).__name__}.")
        if isinstance(optimizer, LBFGS):
            raise repeated_closure(optimizer)
        if type(optimizer).__name__ == "PostLocalSGDOptimizer":
            raise ValueError(
                "Pruning does not support PostLocalSGDOptimizer: the ranks' weights drift apart, "
                "and their masks would too. Use the optimizer that it wraps."
            )


def repeated_closure(optimizer: Optimizer) -> ValueError:
    return ValueError(
        f"Pruning does not support {type(optimizer).__name__}, which evaluates the loss several "
        "times in one step. Use an optimizer that evaluates it once, such as SGD or AdamW."
    )


def has_overflowed(optimizer: Optimizer, shards: Shards) -> bool:
    params = [p for group in optimizer.param_groups for p in group["params"]]
    grads = [p.grad for p in params if p.grad is not None]
    values = [g.coalesce().values() if g.is_sparse else local(g) for g in grads]
    largest = torch.nn.utils.get_total_norm([v for v in values if v.numel()], torch.inf)
    return not shards.add(largest).isfinite()
