"""The default task: the 1,797 handwritten digits that ship with scikit-learn.

The data is by E. Alpaydin and C. Kaynak, from the UCI Machine Learning Repository.
"""

from __future__ import annotations

import lightning.pytorch as pl
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

from pdp_lightning.experiments.classifier import Classifier

EPOCHS = 20
_BATCH_SIZE = 64
_HELD_OUT = 360


def make_model(seed: int) -> Classifier:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = nn.Sequential(
            nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
        )
    return Classifier(network, classes=10)


class Digits(pl.LightningDataModule):
    """The splits are the same for every seed, which decides only the order of training."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.seed = seed
        images, labels = load_digits(return_X_y=True)
        rest, test = train_test_split(
            range(len(labels)), test_size=_HELD_OUT, stratify=labels, random_state=0
        )
        train, val = train_test_split(
            rest, test_size=_HELD_OUT, stratify=labels[rest], random_state=0
        )
        images = (images - images[train].mean()) / images[train].std()
        self.train, self.val, self.test = (
            TensorDataset(torch.tensor(images[rows]).float(), torch.tensor(labels[rows]).long())
            for rows in (train, val, test)
        )

    def train_dataloader(self) -> DataLoader[tuple[Tensor, ...]]:
        order = RandomSampler(self.train, generator=torch.Generator().manual_seed(self.seed))
        # One index list per batch, which is much faster than collating single images.
        batches = BatchSampler(order, _BATCH_SIZE, drop_last=False)
        return DataLoader(self.train, sampler=batches, batch_size=None)

    def val_dataloader(self) -> DataLoader[tuple[Tensor, ...]]:
        return _one_batch(self.val)

    def test_dataloader(self) -> DataLoader[tuple[Tensor, ...]]:
        return _one_batch(self.test)


def _one_batch(data: TensorDataset) -> DataLoader[tuple[Tensor, ...]]:
    return DataLoader(data, sampler=[slice(None)], batch_size=None)
