"""Between batches, the hard-pruned weights are written only if something may read them."""

import lightning as L
import pytest
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.plugins import TorchCheckpointIO

from pdp_lightning import PDPCallback
from pdp_lightning._engine.swapping import Swapper, View
from tests.support.training import Net, assert_same, fit, loader, on, zeros


def pdp():
    return PDPCallback(0.8, warmup=0, ramp=0, anneal=1.0)


def test_without_onlookers_most_writes_are_saved_and_the_result_is_the_same(
    monkeypatch, accelerator
):
    write, views = Swapper._write, []
    monkeypatch.setattr(Swapper, "_write", lambda *args: (views.append(args[2]), write(*args)))
    options = {"validate": True, "accelerator": accelerator}
    alone = fit(pdp(), ModelCheckpoint("."), enable_progress_bar=True, **options)
    assert views.count(View.HARD) < 15
    views.clear()
    assert_same(alone, fit(pdp(), on(train_batch_end=lambda *_: None), **options))
    assert views.count(View.HARD) >= 40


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


def test_an_error_between_batches_leaves_the_model_pruned():
    class Failing(list):
        def __iter__(self):
            yield from self[:3]
            raise OSError("no disk")

    with pytest.raises(OSError, match="no disk"), pytest.warns(UserWarning, match="interrupted"):
        fit(pdp(), model=(model := Net()), data=Failing(loader()))
    assert zeros(model) == 720
