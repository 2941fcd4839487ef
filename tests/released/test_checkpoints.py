"""Each file was saved in the middle of a run of 40 steps, by the call beside its name."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch

from pdp_lightning import PDP, Method, PDPCallback, Pruner, RectifiedPDPCallback, baselines
from pdp_lightning.custom import PruningCallback
from tests.patterns.networks import even
from tests.support.loops import one_epoch
from tests.support.training import (
    Net,
    adamw,
    assert_same,
    fit,
    load,
    loader,
    matrices,
    mlp,
    movement,
    on,
    pruning_state,
    zeros,
)
from tests.test_reference import Garrote

pytestmark = pytest.mark.usefixtures("plain_running_statistics")
TESTS = Path(__file__).parents[1]
STEPS = {"allocation": "global", "warmup": 6, "ramp": 18, "schedule": "cubic"}
HEAT = {"temperature": 0.3, "final_temperature": 0.001}
patterned = partial(PDPCallback, 0.5, warmup=0.15, ramp=0.45, anneal=0.2, **HEAT)
CALLS = {
    "contract/format-1/pdp": partial(PDPCallback, 0.8, anneal=8, **STEPS, **HEAT),
    "contract/format-1/magnitude": partial(
        baselines.MagnitudeCallback, 0.8, update_every=2, **STEPS
    ),
    "contract/format-1/optg": partial(baselines.OptGCallback, 0.8, update_every=2, **STEPS),
    "contract/format-1/str": partial(baselines.STRCallback, 0.8, **STEPS),
    "patterns/format-1/2of4": partial(patterned, pattern="2:4"),
    "patterns/format-1/4x4": partial(patterned, pattern="4x4"),
    "patterns/format-1/channel": partial(patterned, pattern="channel"),
    "released/pdp-defaults": partial(PDPCallback, 0.8),
    "released/2of4-defaults": partial(PDPCallback, pattern="2:4"),
    "released/channel-defaults": partial(PDPCallback, 0.5, pattern="channel"),
    "released/pdp-published": partial(PDPCallback.published, 0.8, tau=1e-3),
    "released/rectified": partial(RectifiedPDPCallback, 0.8),
    "released/feather": partial(baselines.FeatherCallback, 0.8),
    "released/random": partial(baselines.RandomCallback, 0.8),
    "released/str-published": partial(baselines.STRCallback.published, -2.5),
    "released/custom": partial(lambda: PruningCallback(Garrote(0.8))),
}


def taking_over(checkpoint):
    """Processors round differently, and a cold mask multiplies that some thousand times.

    So once step 16 is seen to agree with the file, the unbroken run goes on with the file's bits.
    """
    layers = pruning_state(checkpoint)["layers"]
    stored = {name: layer["tensors"]["weight"] for name, layer in layers.items()}

    def arm(trainer, model):
        def after_step(optimizer, args, kwargs):
            if trainer.global_step == 15:
                assert_same(model, weights := checkpoint["state_dict"] | stored, 1e-5)
                with torch.no_grad():
                    model.load_state_dict(weights)
                optimizer.load_state_dict(checkpoint["optimizer_states"][0])

        trainer.optimizers[0].register_step_post_hook(after_step)

    return on(train_start=arm)


@pytest.mark.parametrize("name", CALLS)
def test_the_same_call_resumes_and_ends_as_an_unbroken_run(name):
    call, path = CALLS[name], TESTS / f"{name}.ckpt"
    build = even if "pattern" in call.keywords else mlp
    released = {"score": "magnitude"} if call.func is PDPCallback else {}
    unbroken = fit(call(**released), taking_over(load(path)), model=Net(build))
    resumed = fit(call(), model=Net(build, seed=1), ckpt_path=path)
    assert zeros(resumed) == zeros(unbroken) > 300
    assert_same(resumed, unbroken, 1e-5)


@dataclass(kw_only=True)
class Leaky(Method):
    """In e09f558 it was a CustomCallback, with `leak` as an argument of its own."""

    leak: float

    def effective(self, weight, cut):
        return weight * (cut.keep + self.leak * (~cut.keep).to(weight))


# These ran in float64, so that any processor ends where that release did.
SECOND = TESTS / "released/e09f558"
SECOND_CALLS = {
    "pdp": (mlp, lambda: PDPCallback(0.8)),
    "2of4": (even, lambda: PDPCallback(pattern="2:4")),
    "budget": (even, lambda: PDPCallback(macs=0.5, pattern="channel")),
    "optg": (mlp, lambda: baselines.OptGCallback(0.8, score_optimizer="adam")),
    "srste": (even, lambda: baselines.SRSTECallback(pattern="2:4")),
    "str": (mlp, lambda: baselines.STRCallback(0.8)),
    "movement": (mlp, lambda: movement(0.8)),
    "custom": (mlp, lambda: PruningCallback(Leaky(0.8, leak=0.125))),
}


def final_weights(name):
    return load(SECOND / "final-weights.pt")[name]


def resumed(name, build, callback):
    options = {"max_epochs": 10, "precision": "64-true", "ckpt_path": SECOND / f"{name}.ckpt"}
    return fit(
        callback, model=Net(build, seed=1).double(), data=loader(4, 8, torch.float64), **options
    )


@pytest.mark.parametrize("name", SECOND_CALLS)
def test_a_run_of_e09f558_ends_where_it_did_there(name):
    build, call = SECOND_CALLS[name]
    assert_same(resumed(name, build, call()), final_weights(name), 1e-8)


def test_one_from_its_ramp_goes_on_with_todays_score():
    model, expected = resumed("pdp-ramp", mlp, PDPCallback(0.8)), final_weights("pdp-ramp")
    agree = [
        ((model.state_dict()[k] == 0) == (x == 0)).sum() for k, x in matrices(expected).items()
    ]
    assert zeros(model) == 720
    assert sum(agree) > 0.95 * 900


def test_a_pruners_state_of_e09f558():
    optimizer = (model := Net(even, adamw, seed=1).double()).configure_optimizers()
    pruner = Pruner(model, optimizer, PDP(0.8), steps=48)
    for part, state in zip((model, optimizer, pruner), load(SECOND / "pruner.pt"), strict=True):
        part.load_state_dict(state)
    one_epoch(model, optimizer, pruner, [(x.double(), y) for x, y in 2 * list(loader())])
    assert_same(model, final_weights("pruner"), 1e-8)
    assert pruner.total_flips == 852
