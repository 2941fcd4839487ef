"""One ResNet18 as each kind of pruning leaves it. Its speed does not depend on its training."""

from __future__ import annotations

import copy
from functools import partial

import lightning.pytorch as pl
import torch
from torch import nn

from pdp_lightning import PDPCallback, shrink
from pdp_lightning.experiments.bench.workloads import Training

IMAGE = (3, 224, 224)


def resnets() -> dict[str, nn.Module]:
    from pdp_lightning.experiments.tasks.vision import image_classifier

    dense = image_classifier("resnet18", 1000, small_images=False)
    batch = {"pixel_values": torch.randn(2, *IMAGE), "labels": torch.randint(1000, (2,))}

    def pruned(sparsity: float, pattern: str | None) -> nn.Module:
        model = Training(copy.deepcopy(dense), partial(torch.optim.SGD, lr=0))
        callback = PDPCallback(sparsity, pattern=pattern, warmup=0, ramp=0, record=False)
        pl.Trainer(
            accelerator="cpu",
            max_steps=1,
            callbacks=[callback],
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        ).fit(model, iter([batch]))
        return model.network

    models = {
        "dense": dense,
        "90% zeros": pruned(0.9, None),
        "half, masked": (masked := pruned(0.5, "channel")),
        "half, shrunk": shrink(masked, batch["pixel_values"]),
    }
    return {name: model.eval() for name, model in models.items()}
