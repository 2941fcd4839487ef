"""Each file was saved after 16 of 40 steps, by the call beside its name."""

from functools import partial
from pathlib import Path

import pytest
import torch

from pdp_lightning import PDPCallback, RectifiedPDPCallback, baselines
from tests.patterns.networks import even
from tests.support.training import Net, assert_same, fit, load, mlp, on, pruning_state, zeros
from tests.test_reference import Garrote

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
    "released/custom": partial(Garrote, 0.8),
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
