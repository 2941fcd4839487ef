import math

import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, StochasticWeightAveraging
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from pdp_lightning import PDPCallback
from tests.support.training import (
    Net,
    assert_same,
    fit,
    load,
    loader,
    matrices,
    mlp,
    on,
    snapshot,
    soft_and_hard,
    timed,
    zeros,
)

needs_ema = pytest.mark.skipif(not hasattr(callbacks, "WeightAveraging"), reason="Lightning 2.6+")


class Worsening(Net):
    """Scores best while it is still dense."""

    def validation_step(self, batch, batch_idx):
        self.log("rising", float(self.current_epoch))
        self.log("falling", -float(self.current_epoch))
        self.log("nan", torch.nan)


@pytest.mark.parametrize(("monitor", "mode"), [("rising", "min"), ("falling", "max")])
@pytest.mark.parametrize("top_k", [1, 2])
def test_the_best_checkpoint_is_at_the_target(monitor, mode, top_k, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{epoch}", monitor=monitor, mode=mode, save_top_k=top_k)
    fit(
        saver,
        timed(PDPCallback, 0.8, schedule="linear"),
        model=Worsening(),
        validate=True,
        max_epochs=10,
    )
    assert saver.best_model_path.endswith("epoch=7.ckpt")
    assert [zeros(load(path)["state_dict"]) for path in tmp_path.glob("*.ckpt")] == [720] * top_k


@pytest.mark.parametrize("phases", [{}, {"warmup": 0, "ramp": 0}])
def test_a_best_checkpoint_from_earlier_dense_training_is_replaced(phases):
    saver = ModelCheckpoint(".", monitor="rising")
    fit(saver, model=Worsening(), validate=True, max_epochs=1)
    fit(saver, PDPCallback(0.8, **phases), model=Worsening(), validate=True, ckpt_path="best")
    assert zeros(load(saver.best_model_path)["state_dict"]) == 720


def test_the_last_checkpoint_keeps_up_during_the_ramp():
    saved = []
    look = on(train_epoch_start=lambda t, m: t.current_epoch and saved.append(load("last.ckpt")))
    saver = ModelCheckpoint(".", monitor="rising", save_last=True)
    fit(saver, timed(PDPCallback, 0.8), look, model=Worsening(), validate=True)
    assert [checkpoint["global_step"] for checkpoint in saved[:3]] == [8, 16, 24]


def test_if_no_finished_mask_is_validated_the_final_model_is_the_best():
    saver, callback = ModelCheckpoint(".", monitor="rising"), PDPCallback(0.8, warmup=24, ramp=16)
    model = fit(saver, callback, model=Worsening(), validate=True, check_val_every_n_epoch=3)
    assert (zeros(model), saver.best_model_score) == (720, None)
    assert_same(load(saver.best_model_path)["state_dict"], model)


@pytest.mark.filterwarnings("error:Training ended")
@pytest.mark.parametrize(
    "rule",
    [{"patience": 1}, {"divergence_threshold": 0.5}, {"stopping_threshold": 99.0}],
    ids=lambda rule: next(iter(rule)),
)
@soft_and_hard
def test_early_stopping_waits_for_the_target_and_then_works(method, rule):
    stopper = EarlyStopping("rising", **rule)
    model = fit(
        stopper, timed(method, 0.8), model=Worsening(), data=loader(2), validate=True, max_epochs=30
    )
    assert zeros(model) == 720
    assert 18 <= model.trainer.current_epoch < 30
    assert all(getattr(stopper, name) == value for name, value in rule.items())


def test_a_plateau_is_counted_only_once_the_mask_has_cooled():
    class Plateau(Worsening):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return [optimizer], [{"scheduler": plateau, "monitor": "rising"}]

    def halvings(*pruning):
        rates = []
        look = on(
            train_epoch_start=lambda t, m: rates.append(t.optimizers[0].param_groups[0]["lr"])
        )
        fit(*pruning, look, model=Plateau(), data=loader(2), validate=True, max_epochs=8)
        return [round(math.log2(0.05 / rate)) for rate in rates]

    assert halvings() == [0, 0, 1, 2, 3, 4, 5, 6]
    assert halvings(PDPCallback(0.8, warmup=2, ramp=4, anneal=4)) == [0, 0, 0, 0, 0, 0, 1, 2]


def test_early_stopping_still_catches_nan():
    with pytest.warns(UserWarning, match="short of the 80.00%"):
        model = fit(EarlyStopping("nan"), PDPCallback(0.8), model=Worsening(), validate=True)
    assert model.trainer.current_epoch == 1


def test_a_loss_that_is_not_watched_may_be_nan():
    class Unlabelled(Worsening):
        def on_validation_epoch_end(self):
            self.log("val_loss", torch.nan)

    stopper = EarlyStopping("rising", patience=1)
    model = fit(stopper, PDPCallback(0.8), model=Unlabelled(), validate=True, max_epochs=99)
    assert zeros(model) == 720


class Watched(Net):
    def validation_step(self, batch, batch_idx):
        self.validated = snapshot(self)

    def on_train_end(self):
        self.exported = snapshot(self)


def test_soft_validation_lasts_until_the_mask_has_cooled_and_changes_nothing_else():
    class Comparing(Worsening):
        def validation_step(self, batch, batch_idx):
            validated[self.global_step] = snapshot(self)
            super().validation_step(batch, batch_idx)

        def training_step(self, batch, batch_idx):
            trained[self.global_step] = snapshot(self)
            return self.loss(batch)

    validated, trained = {}, {}
    best, every = ModelCheckpoint("best", monitor="rising"), ModelCheckpoint(".", save_top_k=-1)
    callback = timed(PDPCallback, 0.8, soft_validation=True)
    model = fit(callback, best, every, model=Comparing(), validate=True)
    for step in (16, 24):
        assert_same(validated[step], trained[step])
    assert zeros(validated[24]) < zeros(load("epoch=2-step=24.ckpt")["state_dict"]) == 720
    assert_same(validated[32], load("epoch=3-step=32.ckpt")["state_dict"])
    assert best.best_model_path.endswith("step=32.ckpt"), "a soft score is never the best"
    assert_same(model, fit(timed(PDPCallback, 0.8)))


def ema():
    return callbacks.WeightAveraging(multi_avg_fn=get_ema_multi_avg_fn(0.9))


@needs_ema
@pytest.mark.parametrize("order", [1, -1])
def test_ema_is_validated_saved_and_delivered_at_the_target(order, accelerator):
    saver, options = ModelCheckpoint(".", "{step}", save_top_k=-1), {"accelerator": accelerator}
    model = fit(
        *[ema(), PDPCallback(0.8)][::order], saver, model=Watched(), validate=True, **options
    )
    assert zeros(model) == zeros(load("step=32.ckpt")["state_dict"]) == 720
    for other in (model.validated, model.exported, load("step=40.ckpt")["state_dict"]):
        assert_same(other, model)
    model.trainer.save_checkpoint("after.ckpt")
    assert_same(load("after.ckpt")["state_dict"], model)
    # Neither validating nor resuming disturbs the average.
    assert_same(fit(ema(), PDPCallback(0.8), **options), model)
    assert_same(fit(ema(), PDPCallback(0.8), ckpt_path="step=16.ckpt", **options), model)


@needs_ema
@soft_and_hard
def test_ema_delivers_the_average_of_the_pruned_models(method):
    history = []
    last = fit(method(0.8), on(train_batch_end=lambda t, m: history.append(snapshot(m))))
    averaged = fit(method(0.8), ema())
    for name, weight in matrices(last).items():
        average = history[0][name]
        for state in history[1:]:
            average = 0.9 * average + 0.1 * state[name]
        assert_same(averaged.state_dict()[name], average * (weight != 0), 1e-6)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("batch_norm", [False, True])
def test_swa_delivers_the_target(order, batch_norm, accelerator):
    def build():
        return nn.Sequential(mlp(), nn.BatchNorm1d(5)) if batch_norm else mlp()

    swa = StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=1)
    pair, plain = [swa, PDPCallback(0.8)][::order], Net(build)
    model = fit(*pair, model=Watched(build), validate=True, accelerator=accelerator)
    assert zeros(model) == zeros(model.validated) == 720
    average = swa.state_dict()["average_model_state"]
    for name, weight in matrices(model).items():
        expected = average[name].cpu()
        both = (weight != 0) & (expected != 0)
        assert_same(weight[both], expected[both])
    if batch_norm:
        plain.load_state_dict(model.state_dict())
        inputs = loader().dataset.tensors[0]
        assert_same(model.net[1].running_mean, plain.net[0](inputs).mean(0), 1e-5)


@soft_and_hard
def test_restoring_an_earlier_epochs_weights_at_the_end(method):
    epochs = []
    remember = on(train_epoch_end=lambda trainer, model: epochs.append(snapshot(model)))
    restore = on(train_end=lambda trainer, model: model.load_state_dict(epochs[2]))
    assert_same(fit(remember, restore, timed(method, 0.8)), epochs[2])


@soft_and_hard
def test_a_users_own_average_swapped_in_for_validation(method):
    average = {}

    def update(trainer, model):
        for name, value in snapshot(model).items():
            average[name] = 0.9 * average.get(name, value) + 0.1 * value

    def swap(trainer, model):
        current = snapshot(model)
        model.load_state_dict(average)
        average.update(current)

    own = on(train_batch_end=update, validation_start=swap, validation_end=swap)
    model = fit(own, method(0.8), model=Watched(), validate=True, num_sanity_val_steps=0)
    assert zeros(average) < zeros(model.validated) == 720
    assert_same(model, fit(method(0.8)))
