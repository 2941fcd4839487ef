"""Whatever code runs between two batches sees the hard-pruned weights."""

import lightning as L
import pytest
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.plugins import TorchCheckpointIO
from torch.utils.data import DataLoader, SequentialSampler, Subset, default_collate

from pdp_lightning import PDPCallback
from tests.support.training import Net, fit, loader, make_trainer, zeros


def pdp():
    return PDPCallback(0.8, warmup=0, ramp=0, anneal=1.0)


@pytest.mark.parametrize(
    "hook",
    [
        "on_train_batch_end",
        "on_after_batch_transfer",
        "on_validation_start",
        "on_validation_model_eval",
        "on_train_epoch_end",
    ],
)
def test_a_hook_of_the_module(hook):
    def look(self, *args):
        seen.append(zeros(self))
        return getattr(L.LightningModule, hook)(self, *args)

    seen, model = [], type("Looking", (Net,), {hook: look})()
    options = {"val_check_interval": 3, "num_sanity_val_steps": 0, "limit_val_batches": 1}
    fit(pdp(), model=model, validate=True, **options)
    assert set(seen) == {720}


@pytest.mark.parametrize("who", ["lambda", "bar", "checkpoint", "data"])
def test_other_code_between_batches(who):
    model, seen = Net(), []

    def look(*_, **__):
        seen.append(zeros(model))
        return {}

    class Agent:
        def __iter__(self):
            for batch in loader():
                yield batch
                look()

    class Writer(TorchCheckpointIO):
        save_checkpoint = look

    callbacks, options = {
        "lambda": ([LambdaCallback(on_train_batch_start=look)], {}),
        "bar": ([type("Bar", (TQDMProgressBar,), {"get_metrics": look})()], {}),
        "checkpoint": ([ModelCheckpoint(".", every_n_train_steps=3)], {"plugins": Writer()}),
        "data": ([], {"data": Agent()}),
    }[who]
    fit(pdp(), *callbacks, model=model, enable_progress_bar=True, **options)
    assert len(seen) > 10
    assert set(seen[1:]) == {720}


@pytest.mark.parametrize("who", ["dataset", "collate", "sampler", "one of two", "data module"])
def test_code_that_makes_the_batches(who):
    model, seen, rows = Net(), [], list(loader().dataset)

    def looking(value):
        seen.append(zeros(model))
        return value

    class Rows(list):
        def __getitem__(self, index):
            return looking(rows[index])

    class Order(SequentialSampler):
        def __iter__(self):
            return map(looking, super().__iter__())

    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return loader()

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return looking(batch)

    data = {
        "dataset": DataLoader(Subset(Rows(rows), range(len(rows))), 16),
        "collate": DataLoader(rows, 16, collate_fn=lambda own: looking(default_collate(own))),
        "sampler": DataLoader(rows, 16, sampler=Order(rows)),
        "one of two": [loader(), DataLoader(Rows(rows), 16)],
        "data module": Data(),
    }[who]
    if who == "one of two":
        model.training_step = lambda batches: model.loss(batches[0])
    make_trainer(pdp()).fit(model, data)
    assert len(seen) > 10
    assert set(seen[len(seen) // 4 :]) == {720}


def test_an_error_between_batches_leaves_the_model_pruned():
    batches = list(loader())
    broken = DataLoader([*batches[:3], [OSError, OSError]])
    model = Net()
    model.training_step = lambda batch: model.loss([own[0] for own in batch])
    with pytest.raises(TypeError, match="must contain"), pytest.warns(match="interrupted"):
        fit(pdp(), model=model, data=broken)
    assert zeros(model) == 720
