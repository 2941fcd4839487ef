"""A finished ResNet18, and Torch-Pruning's choice of its channels as a method for `compress`."""

from __future__ import annotations

import copy
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch_pruning as tp
from torch import Tensor, nn
from torch.nn.functional import interpolate
from transformers import AutoModelForImageClassification

from pdp_lightning import Method, count_macs
from pdp_lightning.custom import Statistics
from pdp_lightning.experiments.tasks.data import pretrained


def enlarged(images: Tensor) -> Tensor:
    return interpolate(images, scale_factor=2, mode="bilinear").expand(-1, 3, -1, -1)


def fine_tuned(batches: Sequence[tuple[Tensor, Tensor]]) -> nn.Module:
    torch.manual_seed(0)
    head = {"num_labels": 10, "ignore_mismatched_sizes": True}
    model = pretrained(AutoModelForImageClassification, "microsoft/resnet-18", **head).train()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-4, len(batches))
    for images, labels in batches:
        model(enlarged(images), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model.eval()


@dataclass(kw_only=True)
class Chosen(Method):
    """Prunes the given channels at once, so that only the choice differs from PDP's run."""

    kept: Mapping[str, Iterable[int]]

    def statistics(self, layer: str, shape: Sequence[int]) -> Mapping[str, Tensor | float]:
        flags = torch.zeros(tuple(shape))
        if layer in self.kept:
            flags[list(self.kept[layer])] = 1
        return {"is_kept": flags}

    def importance(self, weight: Tensor, statistics: Statistics) -> Tensor:
        return statistics["is_kept"]


def by_torch_pruning(model: nn.Module, example: Tensor, macs: float) -> Method:
    """Group magnitude, with the lowest ratio that meets the budget."""

    def pruned(percent: int) -> tuple[Any, Any]:
        small: Any = copy.deepcopy(model)
        pruner = tp.pruner.BasePruner(
            small,
            example,
            importance=tp.importance.GroupMagnitudeImportance(p=2),
            pruning_ratio=percent / 100,
            ignored_layers=[small.classifier],
            output_transform=lambda outputs: outputs.logits,
        )
        pruner.step()
        return small, pruner.pruning_history()

    budget = macs * count_macs(model, example)
    percent = bisect_left(
        range(99), True, key=lambda n: count_macs(pruned(n)[0], example) <= budget
    )
    small, history = pruned(percent)
    before, after = (dict(own.named_parameters()) for own in (model, small))
    ratios = {name: 1 - len(after[name]) / len(x) for name, x in before.items() if x.ndim == 4}
    kept = {
        f"{name}.weight": sorted(set(range(len(before[f"{name}.weight"]))) - set(gone))
        for name, _, gone in history
    }
    return Chosen(pattern="channel", allocation=ratios, ramp=0, kept=kept)
