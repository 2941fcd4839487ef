import gc
import sys
import weakref

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks, strategies
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringDataModule, BoringModel
from lightning.pytorch.tuner import Tuner
from torch import nn

from pdp_lightning import PDPCallback
from tests.support.training import (
    EXPORTED,
    Net,
    Recorder,
    Stream,
    assert_same,
    by_state,
    fit,
    load,
    loader,
    make_trainer,
    matrices,
    mlp,
    on,
    sgd,
    snapshot,
    soft_and_hard,
    zeros,
)

pytestmark = pytest.mark.filterwarnings("error:Training ended")


@pytest.mark.parametrize(
    "options",
    [
        {"accumulate_grad_batches": 3},
        {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
        {"fast_dev_run": True},
        {"fast_dev_run": 5},
        {"overfit_batches": 2},
        {"limit_train_batches": 0.3},
        {"barebones": True},
        {"detect_anomaly": True},
        {"data": Stream(), "max_epochs": None, "max_steps": 30},
        {"data": Stream(), "limit_train_batches": 4},
    ],
    ids=lambda options: " ".join(options),
)
def test_trainer_options(options, accelerator):
    assert zeros(fit(PDPCallback(0.8), validate=True, accelerator=accelerator, **options)) == 720


def test_phases_in_steps_need_no_length():
    assert zeros(fit(PDPCallback(0.8, warmup=5, ramp=15), data=Stream())) == 720


def test_fast_dev_run_ignores_long_phases():
    assert zeros(fit(PDPCallback(0.8, warmup="9 epochs", ramp=5000), fast_dev_run=True)) == 720


def test_accumulation_that_changes():
    assert (
        zeros(fit(PDPCallback(0.8), callbacks.GradientAccumulationScheduler({1: 4, 3: 8}))) == 720
    )


def test_epochs_that_shrink():
    class Shrinking(Net):
        def train_dataloader(self):
            return loader(2 if self.current_epoch else 20)

    make_trainer(PDPCallback(0.8), reload_dataloaders_every_n_epochs=1).fit(model := Shrinking())
    assert zeros(model) == 720


@pytest.mark.filterwarnings("ignore:.*None", "ignore:Training ended.*before annealing")
def test_skipped_batches(method):
    class Skipping(Net):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 7 else None

        def training_step(self, batch, batch_idx):
            return None if batch_idx % 3 == 0 else self.loss(batch)

    seen, batches = [], [None if i == 4 else batch for i, batch in enumerate(loader())]
    data = torch.utils.data.DataLoader(batches, batch_size=None)
    look = on(train_epoch_end=lambda trainer, model: seen.append(zeros(model)))
    assert zeros(fit(look, method(0.8), model=Skipping(), data=data)) == 720
    assert seen[-2:] == [720, 720]


class GAN(L.LightningModule):
    def __init__(self, generator_every):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization, self.generator_every = False, generator_every
        self.generator, self.critic = nn.Linear(25, 12), mlp()
        self.views = []

    def training_step(self, batch, batch_idx):
        for_generator, for_critic = self.optimizers()
        fake = self.generator(torch.randn(8, 25, device=self.device))
        for_critic.zero_grad()
        self.manual_backward((self.critic(fake.detach()) - self.critic(batch[0])).tanh().mean())
        for_critic.step()
        self.views.append(int((self.critic[2].weight.abs() < 1e-4).sum()))
        if batch_idx % self.generator_every == 0:
            self.toggle_optimizer(for_generator)
            for_generator.zero_grad()
            self.manual_backward(-self.critic(fake).tanh().mean())
            self.clip_gradients(for_generator, 1.0, "norm")
            for_generator.step()
            self.untoggle_optimizer(for_generator)

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 1e-3) for part in (self.generator, self.critic)]


@pytest.mark.parametrize("limit", [{}, {"max_epochs": None, "max_steps": 50}, {"max_steps": 45}])
@pytest.mark.parametrize("generator_every", [1, 3])
def test_the_clock_of_a_gan(limit, generator_every, accelerator):
    prune_a_gan(PDPCallback, limit, generator_every, accelerator)


@by_state
def test_a_gan(method, accelerator):
    prune_a_gan(method, {}, 3, accelerator)


def prune_a_gan(method, limit, generator_every, accelerator):
    model = GAN(generator_every)
    fit(method(0.8, allocation="uniform"), model=model, accelerator=accelerator, **limit)
    assert zeros(model.generator) == 240
    assert zeros(model.critic) == 720
    assert model.views[-1] > 380, "the critic is masked again right after its step"


@soft_and_hard
def test_manual_accumulation(method):
    class Accumulating(Net):
        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch) / 4)
            if batch_idx % 4 == 3:
                self.optimizers().step()
                self.optimizers().zero_grad()

    model = Accumulating()
    model.automatic_optimization = False
    assert zeros(fit(method(0.8), model=model)) == 720


def test_frozen_layers_stay_as_they_are():
    model = Net(optimizer=lambda params: sgd(list(params)[:4]))
    model.net[0].requires_grad_(False)
    fit(PDPCallback(0.8), model=model)
    assert zeros(model.net[2]) == 400
    assert_same(model.net[0], Net().net[0])
    assert_same(model.net[4], Net().net[4])


class Thaw(callbacks.BaseFinetuning):
    def __init__(self, epoch):
        super().__init__()
        self.epoch = epoch

    def freeze_before_training(self, model):
        self.freeze(model.net[0])

    def finetune_function(self, model, epoch, optimizer):
        if epoch == self.epoch:
            self.unfreeze_and_add_param_group(model.net[0], optimizer)


@pytest.mark.parametrize(("allocation", "epoch"), [("global", 4), ("global_once", 2), ("erk", 2)])
@soft_and_hard
def test_a_layer_unfrozen_later_joins_the_ramp(method, allocation, epoch):
    def run(*others, **options):
        model = Net(optimizer=lambda params: sgd([p for p in params if p.requires_grad]))
        return fit(method(0.8, allocation=allocation), Thaw(epoch), *others, model=model, **options)

    saver, log = callbacks.ModelCheckpoint(".", "{step}", save_top_k=-1), Recorder()
    model = run(saver, logger=log, log_every_n_steps=1)
    assert zeros(model) == 720
    assert sum(log.series("dropped")) - sum(log.series("regrown")) == 720
    assert log.series("sparsity")[8 * epoch] < 0.75
    assert_same(run(ckpt_path="step=16.ckpt"), model)


@by_state
def test_resuming_after_a_layer_has_joined(method):
    def run(*others, **options):
        model = Net()
        model.net[0].requires_grad_(False)
        thaw = on(train_epoch_start=lambda t, m: m.net[0].requires_grad_(t.current_epoch >= 2))
        return fit(method(0.8), thaw, *others, model=model, **options)

    model = run(callbacks.ModelCheckpoint(".", "{step}", save_top_k=-1))
    assert_same(run(ckpt_path="step=24.ckpt"), model)


class Tunable(Net):
    lr, batch_size = 0.05, 8

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)

    def train_dataloader(self):
        return loader(64 // self.batch_size, self.batch_size)

    def val_dataloader(self):
        return loader(1)


def test_the_tuner_then_fit_then_test():
    trainer, model = make_trainer(PDPCallback(0.8)), Tunable()
    Tuner(trainer).lr_find(model, num_training=15, update_attr=False)
    Tuner(trainer).scale_batch_size(model, max_trials=2)
    assert_same(model, Net())
    trainer.fit(model)
    trainer.test(model, loader(1), verbose=False)
    assert zeros(model) == 720


def test_the_learning_rate_finder_as_a_callback():
    finder = callbacks.LearningRateFinder(max_lr=0.1, num_training_steps=25)
    make_trainer(PDPCallback(0.8), finder).fit(model := Tunable())
    assert zeros(model) == 720


def test_one_callback_fits_twice_and_keeps_no_old_model():
    callback = PDPCallback(0.8)
    model = fit(callback)
    first, weight = snapshot(model), weakref.ref(model.net[0].weight)
    del model
    assert_same(fit(callback), first)
    gc.collect()
    assert weight() is None


def test_one_trainer_fits_twice():
    log = Recorder()
    trainer = make_trainer(PDPCallback(0.8), logger=log, log_every_n_steps=1)
    trainer.fit(model := Net(), loader())
    listed = len(trainer.callbacks)
    trainer.fit_loop.max_epochs = 7
    trainer.fit(model, loader())
    assert log.series("sparsity")[40:] == [0.8] * 18
    assert len(trainer.callbacks) == listed


def test_added_by_the_module_itself():
    model = Net()
    model.configure_callbacks = lambda: PDPCallback(0.8)
    assert zeros(fit(model=model)) == 720


@pytest.mark.parametrize("method", [EXPORTED["pdp"], EXPORTED["optg"]], ids=["pdp", "optg"])
def test_lightning_cli(method, tmp_path, monkeypatch):
    exclude = "null" if method.__name__ == "PDPCallback" else "[layer.bias]"
    monkeypatch.setattr(sys, "argv", ["train"])
    package = "pdp_lightning" + ".baselines" * ("baselines" in method.__module__)
    (tmp_path / "config.yaml").write_text(f"""
trainer:
  max_epochs: 2
  limit_train_batches: 5
  accelerator: cpu
  enable_progress_bar: false
  callbacks:
    - class_path: {package}.{method.__name__}
      init_args:
        sparsity: 0.75
        warmup: 0.2
        ramp: 1 epoch
        allocation: {{layer: 0.75}}
        include: [torch.nn.Linear, "lay*"]
        exclude: {exclude}
""")
    cli = LightningCLI(
        BoringModel,
        BoringDataModule,
        args=["fit", "-c", "config.yaml"],
        seed_everything_default=False,
    )
    assert zeros(load(cli.trainer.checkpoint_callback.best_model_path)["state_dict"]) == 48


class TwoPasses(torch.optim.SGD):
    def step(self, closure):
        closure()
        return super().step(closure)


@pytest.mark.filterwarnings("ignore:Training was interrupted")
@pytest.mark.parametrize("optimizer", [torch.optim.LBFGS, TwoPasses])
def test_optimizers_that_repeat_the_closure_are_refused(optimizer):
    model = Net(optimizer=optimizer)
    with pytest.raises(ValueError, match=f"not support {optimizer.__name__}.*SGD or AdamW"):
        fit(PDPCallback(0.8), model=model)
    assert_same(matrices(model), matrices(Net()))


@pytest.mark.parametrize("name", ["FSDPStrategy", "DeepSpeedStrategy", "XLAStrategy"])
def test_unsupported_strategies_are_refused(name):
    # These cannot be constructed without their hardware or packages.
    trainer = make_trainer(callback := PDPCallback(0.8))
    trainer._accelerator_connector.strategy = object.__new__(getattr(strategies, name))
    with pytest.raises(ValueError, match=f"not support {name}.*ModelParallelStrategy"):
        callback.setup(trainer, Net(), "fit")
