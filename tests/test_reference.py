"""Whole training runs against plain autograd."""

import pytest
import torch
from torch import nn

from pdp_lightning import PDPCallback, RectifiedPDPCallback
from pdp_lightning._engine.kernels import Kernels
from pdp_lightning.baselines import (
    FeatherCallback,
    MagnitudeCallback,
    OptGCallback,
    RandomCallback,
    STRCallback,
)
from pdp_lightning.custom import CustomCallback
from tests.support import reference
from tests.support.training import Net, adamw, assert_same, fit, loader, sgd, timed, zeros


class Garrote(CustomCallback):
    def effective(self, weight, keep, threshold):
        return (weight - threshold.square_() / weight) * keep


PAIRS = {
    "pdp": lambda: (timed(PDPCallback, 0.7), reference.PDP(0.7)),
    "pdp published": lambda: (
        PDPCallback.published(0.7, tau=1e-3, warmup=6, ramp=18),
        reference.PublishedPDP(0.7),
    ),
    "magnitude": lambda: (MagnitudeCallback(0.7, update_every=5), reference.Magnitude(0.7, 5)),
    "str": lambda: (timed(STRCallback, 0.7), reference.STR(0.7)),
    "str published": lambda: (STRCallback.published(-2.5), reference.PublishedSTR(-2.5)),
    "optg": lambda: (OptGCallback(0.7, update_every=5), reference.OptG(0.7, 5)),
    "feather": lambda: (FeatherCallback(0.7, pruned_gradient=0.4), reference.Feather(0.7, 0.4)),
    "rectified": lambda: (
        RectifiedPDPCallback(0.7, temperature=0.4),
        reference.Rectified(0.7, 0.4),
    ),
    "custom": lambda: (Garrote(0.7), reference.Garrote(0.7)),
}


def nesterov(params):
    return torch.optim.SGD(params, lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.01)


def adam(params):
    return torch.optim.Adam(params, lr=0.005, weight_decay=0.01)


def compare(name, make_model, accumulate=1, clip_norm=None, penalty=0.0, **options):
    callback, plain = PAIRS[name]()
    data = loader(8 * accumulate, dtype=torch.float64)
    expected = reference.train(make_model().double(), plain, data, accumulate, clip_norm, penalty)
    model = fit(
        callback,
        model=make_model().double(),
        data=data,
        precision="64-true",
        accumulate_grad_batches=accumulate,
        gradient_clip_val=clip_norm,
        **options,
    )
    assert zeros(model) == zeros(expected) > 100
    assert_same(model, expected, 1e-8)


@pytest.mark.parametrize("optimizer", [sgd, nesterov, adam, adamw])
@pytest.mark.parametrize("name", PAIRS)
def test_optimizers(name, optimizer, accelerator):
    compare(name, lambda: Net(optimizer=optimizer), accelerator=accelerator)


@pytest.mark.usefixtures("any_kernels")
@pytest.mark.parametrize("name", PAIRS)
def test_every_set_of_kernels(name):
    compare(name, Net)


@pytest.mark.parametrize("name", ["pdp", "str", "optg", "feather", "rectified"])
def test_fused_cuda_formulas(name, use_kernels, accelerator):
    use_kernels(Kernels, Kernels.block_size, fuse=True)
    compare(name, Net, accelerator=accelerator)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 6, 2).to(memory_format=torch.channels_last)
        self.lstm = nn.LSTM(6, 8, batch_first=True)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.head = nn.Linear(8, 5)

    def forward(self, inputs):
        steps = self.lstm(self.conv(inputs.view(-1, 2, 2, 3)).flatten(2).mT)[0]
        return self.head(self.attention(steps, steps, steps)[0].mean(1))


@pytest.mark.parametrize("name", ["pdp", "magnitude"])
def test_accumulation_and_clipping_on_convolution_lstm_and_attention(name):
    compare(name, lambda: Net(Mixed), accumulate=2, clip_norm=0.2)


class Penalized(Net):
    def training_step(self, batch, batch_idx):
        penalty = sum(p.square().sum() for p in self.parameters() if p.ndim >= 2)
        return self.loss(batch) + 0.01 * penalty


@pytest.mark.parametrize("name", PAIRS)
def test_a_weight_penalty_sees_the_effective_weights(name):
    compare(name, Penalized, accumulate=2, penalty=0.01)


class Manual(Net):
    def __init__(self, style):
        super().__init__()
        self.automatic_optimization, self.style = False, style

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers(use_pl_optimizer="raw" not in self.style)

        def closure():
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))

        if "closure" in self.style:
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()


@pytest.mark.parametrize("style", ["plain", "closure", "raw", "raw closure"])
@pytest.mark.parametrize("name", ["pdp", "str", "optg"])
def test_manual_optimization(name, style):
    compare(name, lambda: Manual(style))


@pytest.mark.parametrize("optimizer", [sgd, adamw])
def test_sparsity_zero_is_dense_training(method, optimizer):
    pruned = fit(method(0.0), model=Net(optimizer=optimizer), max_epochs=10)
    assert_same(pruned, fit(model=Net(optimizer=optimizer), max_epochs=10))


@pytest.mark.parametrize(("sparsity", "theta"), [(0.95, 1.0), (0.96, 0.5)])
def test_feather_halves_pruned_gradients_above_95_percent(sparsity, theta):
    assert_same(
        fit(FeatherCallback(sparsity)), fit(FeatherCallback(sparsity, pruned_gradient=theta))
    )


def test_the_random_mask_follows_its_seed_and_not_the_weights():
    def mask(seed, model_seed):
        fit(callback := RandomCallback(0.5, seed=seed), model=Net(seed=model_seed), max_steps=5)
        return torch.cat([own.flatten() for own in callback.masks().values()])

    assert mask(0, 0).equal(mask(0, 1))
    assert (mask(0, 0) == mask(1, 0)).float().mean() == pytest.approx(0.5, abs=0.05)
    assert mask(0, 0).view(9, 100).float().mean(1).tolist() == pytest.approx([0.5] * 9, abs=0.15)


def test_pdp_adds_no_parameter_and_no_optimizer_state():
    dense, pruned = fit(), fit(callback := PDPCallback(0.9))
    states = [model.trainer.optimizers[0].state_dict() for model in (dense, pruned)]
    shapes = [[{k: v.shape for k, v in s.items()} for s in x["state"].values()] for x in states]
    assert shapes[0] == shapes[1]
    assert states[0]["param_groups"] == states[1]["param_groups"]
    assert list(dense.state_dict()) == list(pruned.state_dict())
    assert callback.extra_parameters == 0
