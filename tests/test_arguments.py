import math

import pytest
from torch import nn

from pdp_lightning import PDPCallback, RectifiedPDPCallback
from pdp_lightning.baselines import (
    FeatherCallback,
    MagnitudeCallback,
    OptGCallback,
    RandomCallback,
    STRCallback,
)
from tests.support.training import Net, Stream, assert_same, fit


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sparsity": 90}, "For 90%, write 0.9"),
        ({"sparsity": 1.0}, "below 1"),
        ({"sparsity": math.nan}, "not nan"),
        ({"sparsity": -0.1}, "at least 0"),
        ({"sparsity": "0.9"}, "write 0.9"),
        ({"sparsity": None}, "such as sparsity=0.9"),
        ({"allocation": "globl"}, "one of 'global'"),
        ({"allocation": {"net.0": 50}}, r"allocation\['net.0'\].*write 0.5"),
        ({"schedule": "cosine"}, "one of 'cubic'"),
        ({"warmup": -1}, "not a duration"),
        ({"ramp": 2.5}, "not a duration"),
        ({"ramp": "5 weeks"}, "5 epochs"),
        ({"exclude": [nn.Linear(1, 1)]}, "not a Linear instance"),
    ],
)
def test_refused_at_once(arguments, message):
    with pytest.raises(ValueError, match=message):
        PDPCallback(**{"sparsity": 0.5} | arguments)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PDPCallback(0.5, temperature=-1), "temperature must be a positive"),
        (lambda: PDPCallback(0.5, final_temperature=0), "final_temperature must be a positive"),
        (lambda: PDPCallback(0.5, tau=math.inf), "tau must be a positive"),
        (lambda: PDPCallback(0.5, tau=1e-4, temperature=0.1), "cannot be combined"),
        (lambda: MagnitudeCallback(0.5, update_every=0), "1 or more"),
        (lambda: OptGCallback(0.5, update_every=0.5), "1 or more"),
        (lambda: FeatherCallback(0.5, pruned_gradient=-1), "pruned_gradient must be a positive"),
        (lambda: RandomCallback(0.5, seed=0.5), "seed must be a whole number"),
        (lambda: RectifiedPDPCallback(0.5, temperature=0), "temperature must be a positive"),
        (lambda: PDPCallback(0.5, record=1), "True, False or a folder"),
        (lambda: STRCallback.published(0.9), r"use STRCallback\(sparsity"),
    ],
)
def test_methods_own_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ({"include": "net.O"}, {}, "matches no weight.*Closest in this model: net"),
        ({"exclude": ["*.head"]}, {}, r"exclude: '\*.head' matches no weight"),
        ({"exclude": nn.Conv2d}, {}, "Conv2d matches no weight.*Linear"),
        ({"allocation": {"nett.0": 0.5}}, {}, "allocation: 'nett.0'.*net.0"),
        ({"allocation": {"net.0": 0.9, "net.2": 0.9}}, {}, "cannot be met.*80.00% to"),
        ({"allocation": {"*": 0.2}}, {}, "cannot be met"),
        ({"exclude": nn.Linear}, {}, r"nothing to prune.*net.0.weight \(excluded\)"),
        ({"ramp": "6 epochs"}, {}, "40 steps, too few for .* 48 of ramp.*raise max_epochs"),
        ({"warmup": 40}, {}, "too few for 40 of warm-up"),
        ({}, {"max_epochs": 1, "data": Stream()}, r"length of this run is unknown.*max_steps"),
        ({"ramp": "2 hours"}, {"max_time": {"hours": 1}}, "7200 seconds, of the run's 3600"),
        ({"warmup": 0.1, "ramp": 5}, {"max_epochs": -1}, "length of this run is unknown"),
    ],
)
def test_refused_before_the_first_step(arguments, options, message):
    model = Net()
    with pytest.raises(ValueError, match=message):
        fit(PDPCallback(0.5, **arguments), model=model, **options)
    assert_same(model, Net())


def test_epochs_need_data_with_a_length():
    with pytest.raises(ValueError, match="in epochs, but the training data has no length"):
        fit(PDPCallback(0.5, warmup="1 epoch", ramp=5), data=Stream())


def test_two_pruning_callbacks():
    with pytest.raises(ValueError, match="one pruning callback"):
        fit(PDPCallback(0.5), MagnitudeCallback(0.5))


def test_results_before_a_fit():
    with pytest.raises(RuntimeError, match=r"Call trainer\.fit first"):
        PDPCallback(0.5).masks()
