"""A model that arrives trained gets defaults that do not ruin it."""

import copy
from functools import cache

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from pdp_lightning import PDPCallback, RectifiedPDPCallback
from pdp_lightning.baselines import (
    FeatherCallback,
    MagnitudeCallback,
    OptGCallback,
    SRSTECallback,
    STRCallback,
)
from tests.support.training import Net, assert_same, fit, loader, pruning_state, train

DATA = loader(16, 64)


def wide():
    layers = [nn.Linear(12, 64), nn.Linear(64, 64), nn.Linear(64, 64)]
    return nn.Sequential(*(x for layer in layers for x in (layer, nn.ReLU())), nn.Linear(64, 5))


@cache
def _pretrained():
    optimizer = torch.optim.Adam((model := Net(wide)).parameters(), 0.01)
    for batch in 20 * list(DATA):
        model.loss(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.net[2].weight.data /= 10  # The same function, from layers of unlike scales.
    model.net[2].bias.data /= 10
    model.net[4].weight.data *= 10
    return model.net


def pretrained():
    return Net(lambda: copy.deepcopy(_pretrained()), lambda own: torch.optim.Adam(own, 1e-3))


def accuracy(model):
    inputs, labels = DATA.dataset.tensors
    return (model(inputs).argmax(1) == labels).double().mean()


def settings(callback, model):
    return train(callback, model, steps=4).pruner.state_dict()["settings"]


@pytest.mark.parametrize(
    ("method", "published"),
    [
        (MagnitudeCallback, {}),
        (FeatherCallback, {}),
        (RectifiedPDPCallback, {}),
        (SRSTECallback, {}),
        (STRCallback, {"gain": 1}),
    ],
)
def test_the_defaults_keep_what_the_published_form_loses(method, published, accelerator):
    calls = method(0.8), method(0.8, allocation="global", **published)
    ours, theirs = (accuracy(train(own, pretrained().to(accelerator), DATA).cpu()) for own in calls)
    assert ours > 0.9 > 0.5 > theirs


def test_optg_does_not_have_to_learn_which_weights_are_large():
    def large_ones_kept(**options):
        large = (before := pretrained().net[4].weight.abs()) > before.quantile(0.9)
        model = train(OptGCallback(0.6, allocation="uniform", **options), pretrained(), DATA)
        return (model.net[4].weight[large] != 0).double().mean()

    assert large_ones_kept() == 1
    assert large_ones_kept(from_magnitude=False) < 0.9


@pytest.mark.parametrize(
    "initialize",
    [nn.init.xavier_uniform_, nn.init.kaiming_normal_, nn.init.orthogonal_, nn.init.eye_],
)
def test_a_new_model_keeps_the_published_defaults(initialize):
    for param in (model := Net(wide)).parameters():
        initialize(param) if param.ndim == 2 else None
    found = settings(STRCallback(0.6), model)
    assert (found["allocation"], found["gain"]) == ("global", 1)


@pytest.mark.parametrize(
    ("callback", "allocation"),
    [
        (PDPCallback(0.6), "global"),
        (PDPCallback(0.6, score="magnitude"), "erk"),
        (MagnitudeCallback(0.6, score="sensitivity"), "global"),
        (MagnitudeCallback(0.6, allocation="global"), "global"),
        (MagnitudeCallback(macs=0.5), "global"),
        (MagnitudeCallback(pattern="2:4"), "uniform"),
        (STRCallback.published(-3), "global"),
    ],
)
def test_only_a_default_ranking_by_magnitude_gives_way(callback, allocation):
    assert settings(callback, pretrained())["allocation"] == allocation


@pytest.mark.parametrize("build", [pretrained, lambda: Net(wide)], ids=["trained", "new"])
def test_it_is_announced_and_a_resumed_run_keeps_what_was_decided(build, capsys):
    saver = ModelCheckpoint(".", "{step}", save_top_k=-1)
    unbroken = fit(STRCallback(0.6), saver, model=build(), enable_progress_bar=True)
    is_said = "uses allocation='erk' and gain=4" in capsys.readouterr().out
    gain = pruning_state(torch.load("step=16.ckpt"))["settings"]["gain"]
    assert (is_said, gain) == ((True, 4) if build is pretrained else (False, 1))
    assert_same(fit(STRCallback(0.6), model=build(), ckpt_path="step=16.ckpt"), unbroken)
