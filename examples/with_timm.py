"""Prunes a vision transformer from timm, with timm's optimizer, and reloads it with timm."""

import lightning as L
import timm
import torch
from common import QUIET, check
from safetensors.torch import save_file
from timm.optim import create_optimizer_v2
from torch.utils.data import DataLoader

from pdp_lightning import PDPCallback

ARCHITECTURE = {"model_name": "vit_tiny_patch16_224", "img_size": 32, "depth": 2, "num_classes": 2}


class Classifier(L.LightningModule):
    def __init__(self, checkpoint: str | None = None) -> None:
        super().__init__()
        self.network = timm.create_model(**ARCHITECTURE, checkpoint_path=checkpoint)

    def training_step(self, images: torch.Tensor) -> torch.Tensor:
        labels = (images.mean((1, 2, 3)) > 0).long()
        return torch.nn.functional.cross_entropy(self.network(images), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return create_optimizer_v2(self.network, "adamw", lr=1e-3, weight_decay=0.05)


pruning, model = PDPCallback(0.8), Classifier()
images = DataLoader(torch.randn(128, 3, 32, 32), batch_size=16)
L.Trainer(max_epochs=4, callbacks=[pruning], **QUIET).fit(model, images)
save_file(model.network.state_dict(), "timm.safetensors")

check("timm", Classifier("timm.safetensors"), pruning)
