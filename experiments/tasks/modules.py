"""The LightningModules that every method trains. They know nothing of pruning."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import lightning.pytorch as pl
import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim.lr_scheduler import OneCycleLR
from torchmetrics import Metric
from torchmetrics.classification import MulticlassAccuracy
from torchmetrics.text import Perplexity

Batch = tuple[Tensor | dict[str, Tensor], Tensor]


@dataclass(frozen=True)
class Optimization:
    """SGD with Nesterov momentum, or AdamW, on a one-cycle learning rate."""

    kind: Literal["sgd", "adamw"]
    lr: float
    weight_decay: float
    rise: float = 0.3
    """The share of the run in which the learning rate rises."""


class Supervised(pl.LightningModule):
    """Cross-entropy on a network's logits, which may be a Hugging Face model's."""

    def __init__(
        self, network: nn.Module, optimization: Optimization, name: str, metric: Metric
    ) -> None:
        super().__init__()
        self.network, self._optimization, self._name = network.train(), optimization, name
        self.val_score, self.test_score = metric, metric.clone()

    def forward(self, inputs: Tensor | dict[str, Tensor]) -> Tensor:
        outputs = self.network(**inputs) if isinstance(inputs, dict) else self.network(inputs)
        return getattr(outputs, "logits", outputs)

    def training_step(self, batch: Batch) -> Tensor:
        loss = nn.functional.cross_entropy(self(batch[0]).flatten(0, -2), batch[1].flatten())
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch: Batch) -> None:
        self._score("val", self.val_score, batch)

    def test_step(self, batch: Batch) -> None:
        self._score("test", self.test_score, batch)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        plan, params = self._optimization, list(self.parameters())
        optimizer: torch.optim.Optimizer
        if plan.kind == "sgd":
            optimizer = torch.optim.SGD(
                params, plan.lr, momentum=0.9, nesterov=True, weight_decay=plan.weight_decay
            )
        else:
            groups: list[dict[str, Any]] = [
                {"params": [p for p in params if p.ndim > 1], "weight_decay": plan.weight_decay},
                {"params": [p for p in params if p.ndim <= 1], "weight_decay": 0.0},
            ]
            # Under mixed precision, Lightning refuses to clip gradients for a fused step.
            fused = not self.trainer.precision.endswith("mixed")
            optimizer = torch.optim.AdamW(groups, plan.lr, fused=fused)
        # OneCycleLR divides by zero if the rise is exactly one step long.
        steps = max(int(self.trainer.estimated_stepping_batches), int(2 / plan.rise))
        scheduler = OneCycleLR(optimizer, plan.lr, steps, pct_start=plan.rise, cycle_momentum=False)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    def _score(self, split: str, metric: Metric, batch: Batch) -> None:
        metric.update(self(batch[0]).float(), batch[1])
        self.log(f"{split}/{self._name}", metric, batch_size=len(batch[1]))


def classifier(network: nn.Module, classes: int, optimization: Optimization) -> Supervised:
    accuracy = MulticlassAccuracy(classes, average="micro", validate_args=False)
    return Supervised(network, optimization, "accuracy", accuracy)


def language_model(network: nn.Module, optimization: Optimization) -> Supervised:
    return Supervised(network, optimization, "perplexity", Perplexity())
