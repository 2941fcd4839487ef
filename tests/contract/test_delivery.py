"""What is logged is what the user gets, whatever their own code does to the model."""

import json

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn.utils import parametrizations

from pdp_lightning import PDP, PDPCallback, Pruner
from tests.support.records import read
from tests.support.training import (
    Net,
    Recorder,
    assert_same,
    by_state,
    fit,
    load,
    loader,
    matrices,
    mlp,
    on,
    sgd,
    snapshot,
    soft_and_hard,
    zeros,
)


class Averaging(Net):
    def on_train_start(self):
        self.average = snapshot(self)

    def on_train_batch_end(self, *args):
        self.average = {k: v.lerp(self.state_dict()[k], 0.1) for k, v in self.average.items()}

    def load_average(self, stage=None):
        self.load_state_dict(self.average)


def masked(weights, masks):
    return weights | {name: weights[name] * mask for name, mask in masks.items()}


@pytest.mark.parametrize("hook", ["on_train_end", "on_fit_end", "teardown"])
@soft_and_hard
def test_an_average_that_the_module_loads_at_the_end(method, hook):
    model = type("Loading", (Averaging,), {hook: Averaging.load_average})()
    with pytest.warns(UserWarning, match="too few zeros into the model"):
        fit(callback := method(0.8), model=model, logger=(log := Recorder()))
    assert_same(model, masked(model.average, callback.masks()))
    assert zeros(model) / 900 == log.series("sparsity")[-1] == 0.8
    assert log.series("sparsity_all")[-1] == 720 / 950
    assert "teardown" not in vars(model)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("weights_only", [False, True])
def test_an_average_that_the_module_puts_into_its_checkpoints(in_place, weights_only):
    class Saving(Averaging):
        def on_save_checkpoint(self, checkpoint):
            if in_place:
                self.load_average()
            else:
                checkpoint["state_dict"] = dict(self.average)

    saver = ModelCheckpoint(".", save_weights_only=weights_only)
    with pytest.warns(UserWarning, match="too few zeros into a checkpoint"):
        model = fit(callback := PDPCallback(0.8), saver, model=Saving())
    model.trainer.save_checkpoint("later.ckpt", weights_only)
    for path in (saver.best_model_path, "later.ckpt"):
        assert_same(load(path)["state_dict"], masked(model.average, callback.masks()))
    assert zeros(model.average) < 720


def test_weights_alone_that_are_saved_inside_a_step():
    def save(trainer, model):
        trainer.save_checkpoint(f"{trainer.global_step}.ckpt", weights_only=True)

    at_rest = []
    fit(
        PDPCallback(0.8),
        on(after_backward=save, train_epoch_end=lambda t, m: at_rest.append(snapshot(m))),
    )
    assert_same(load("16.ckpt")["state_dict"], at_rest[1])


def test_a_plain_loop_prunes_an_average_when_it_finishes_again():
    optimizer = sgd((model := Net()).parameters())
    pruner = Pruner(model, optimizer, PDP(0.8, warmup=0, ramp=0, anneal=0))
    masks = pruner.masks()
    model.load_state_dict(other := snapshot(Net(seed=1)))
    with pytest.warns(UserWarning, match="too few zeros"):
        pruner.finish()
    assert_same(model, masked(other, masks))


def test_demoted_checkpoint_scores_are_valid_json():
    def dump(trainer, model):
        scores.append(json.dumps([*map(float, saver.best_k_models.values())], allow_nan=False))

    scores, saver = [], ModelCheckpoint(".", monitor="val_loss", save_top_k=5)
    fit(PDPCallback(0.8), saver, on(train_epoch_start=dump), validate=True)
    assert "e+38" in scores[-1]


class ScheduleFree(torch.optim.SGD):
    def train(self): ...

    def eval(self): ...


class SAM(torch.optim.SGD):
    def first_step(self): ...

    def second_step(self): ...


@pytest.mark.parametrize("optimizer", [ScheduleFree, SAM])
def test_optimizers_that_move_the_weights_outside_their_step_are_refused(optimizer):
    with pytest.raises(ValueError, match=f"not support {optimizer.__name__}.*SGD or AdamW"):
        fit(PDPCallback(0.8), model=Net(optimizer=optimizer))


@pytest.mark.filterwarnings("ignore:Training was interrupted")
def test_updates_by_hand_are_refused():
    class ByHand(Net):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss(batch))
            for weight in self.parameters():
                weight.data -= 0.1 * weight.grad
            self.zero_grad()

    with pytest.raises(RuntimeError, match=r"without calling step\(\)"):
        fit(PDPCallback(0.8), model=ByHand())


def in_epoch_two(change):
    def apply(trainer, model):
        if trainer.current_epoch == 2:
            change(model)
            trainer.strategy.setup_optimizers(trainer)

    return on(train_epoch_start=apply)


def widen(model):
    model.net[2], model.net[4] = nn.Linear(25, 40), nn.Linear(40, 5)


@pytest.mark.parametrize(
    ("change", "weights"),
    [
        (lambda model: model.net.__setitem__(2, nn.Linear(25, 20)), 900),
        (widen, 1500),
        (lambda model: model.net.append(nn.Linear(5, 5)), 925),
        (lambda model: model.net.__delitem__(4), 800),
    ],
    ids=["replaced", "widened", "added", "removed"],
)
@pytest.mark.parametrize("allocation", ["global", "uniform"])
def test_the_run_follows_the_models_layers(change, weights, allocation):
    callback = PDPCallback(0.8, allocation=allocation, record="record")
    model = fit(callback, in_epoch_two(change), logger=(log := Recorder()))
    assert zeros(model) == 0.8 * weights
    assert log.series("sparsity")[-1] == 0.8
    assert_same({name: w != 0 for name, w in matrices(model).items()}, callback.masks())


def test_a_new_layer_that_no_optimizer_steps_is_named():
    def replace(trainer, model):
        if trainer.current_epoch == 2:
            model.net[2] = nn.Linear(25, 20)

    with pytest.warns(UserWarning, match=r"new one is dense: net\.2\.weight \(in no optimizer"):
        assert zeros(fit(PDPCallback(0.8), on(train_epoch_start=replace))) == 320


def reshape(model):
    model.net[4].weight.data, model.net[4].bias.data = torch.ones(6, 20), torch.ones(6)


@pytest.mark.filterwarnings("ignore:Training was interrupted", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (reshape, r"reshaped from \[5, 20\] to \[6, 20\]"),
        (lambda model: parametrizations.weight_norm(model.net[4]), "parametrized"),
        (lambda model: nn.utils.weight_norm(model.net[4]), "parametrized"),
    ],
)
def test_a_layer_that_cannot_go_on_is_named(change, message):
    with pytest.raises(ValueError, match=rf"net\.4\.weight was {message}"):
        fit(PDPCallback(0.8), in_epoch_two(change))


@pytest.mark.parametrize("hook", ["train_epoch_start", "after_backward"])
def test_two_manual_optimizers_that_are_rebuilt(hook):
    class Two(Net):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters(), 0.1) for part in (self.net[0], self.net[1:])]

    rebuild = on(**{hook: lambda trainer, model: trainer.strategy.setup_optimizers(trainer)})
    assert_same(fit(PDPCallback(0.8), rebuild, model=Two()), fit(PDPCallback(0.8), model=Two()))


class Distilling(Net):
    def __init__(self):
        super().__init__()
        self.teacher = mlp()

    def loss(self, batch):
        with torch.no_grad():
            target = self.teacher(batch[0])
        return nn.functional.mse_loss(self(batch[0]), target)


@pytest.mark.parametrize("phases", [{}, {"warmup": 0, "ramp": 0, "allocation": "uniform"}])
@by_state
def test_a_teacher_is_spared_and_named(method, phases):
    with pytest.warns(UserWarning, match=r"teacher\.0\.weight \(gets no gradient\)"):
        model = fit(method(0.8, record="record", **phases), model=Distilling(), max_epochs=2)
    assert zeros(model.net) == 720
    assert_same(model.teacher, Distilling().teacher)
    assert len(read("record").layers) == 3


def test_a_layer_joins_with_its_first_gradient_also_after_resuming():
    class Late(Net):
        def __init__(self):
            super().__init__()
            self.extra = nn.Linear(12, 5)

        def forward(self, inputs):
            return self.net(inputs) + (self.extra(inputs) if self.current_epoch > 1 else 0)

    model = fit(PDPCallback(0.8), ModelCheckpoint(".", "{step}", save_top_k=-1), model=Late())
    assert zeros(model) == 768
    assert zeros(load("step=8.ckpt")["state_dict"]) > 0
    assert load("step=8.ckpt")["state_dict"]["extra.weight"].all()
    assert_same(fit(PDPCallback(0.8), model=Late(), ckpt_path="step=8.ckpt"), model)


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(100, 4), nn.Linear(4, 5)

    def forward(self, inputs):
        return self.head(self.table(inputs.argmax(1)))


def test_a_model_that_stays_mostly_dense_is_warned_of(recwarn):
    fit(PDPCallback(0.8, exclude="*.table"), model=Net(Lookup), data=loader(2))
    assert not any("stay dense" in str(warning.message) for warning in recwarn)
    with pytest.warns(
        UserWarning, match=r"95% .* dense.*net\.table\.weight \(embedding\).*include"
    ):
        fit(PDPCallback(0.8), model=Net(Lookup), data=loader(2))


def test_a_lora_that_is_not_pefts_is_refused():
    class LoRA(nn.Module):
        def __init__(self):
            super().__init__()
            self.base_layer = nn.Linear(12, 5).requires_grad_(False)
            self.lora_A, self.lora_B = nn.Linear(12, 2), nn.Linear(2, 5)

        def forward(self, inputs):
            return self.base_layer(inputs) + self.lora_B(self.lora_A(inputs))

    with pytest.raises(ValueError, match=r"without zeros.*merge first"):
        fit(PDPCallback(0.5), model=Net(LoRA))
    assert zeros(fit(PDPCallback(0.5, include="*lora_*"), model=Net(LoRA))) == 17
