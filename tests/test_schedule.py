import pytest

from pdp_lightning import PDPCallback
from tests.support.training import (
    Recorder,
    fit,
    loader,
    matrices,
    soft_and_hard,
    timed,
    zeros,
)


def record(callback, **options):
    recorder = Recorder()
    model = fit(callback, logger=recorder, log_every_n_steps=1, **options)
    return model, recorder


@pytest.mark.parametrize(
    "phases",
    [
        {"warmup": 8, "ramp": 16},
        {"warmup": "8 steps", "ramp": " 16Steps "},
        {"warmup": "1 epoch", "ramp": "2 epochs"},
        {"warmup": 0.2, "ramp": 0.4},
    ],
)
def test_units_of_phases(phases):
    _, log = record(PDPCallback(0.8, schedule="linear", **phases))
    expected = [0.0] * 8 + [0.05 * step for step in range(1, 17)] + [0.8] * 17
    assert log.series("target") == pytest.approx(expected)
    assert log.series("sparsity") == log.series("target")


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"max_epochs": 1, "data": loader(100)}, 100),
        ({"max_epochs": 300, "data": loader(1)}, 300),
        ({"max_epochs": None, "max_steps": 60}, 60),
        ({"max_epochs": 100, "max_steps": 20}, 20),
        ({"max_epochs": 5, "max_steps": 1000}, 40),
    ],
)
def test_default_phases_scale_with_the_run(options, steps):
    _, log = record(PDPCallback(0.8, schedule="linear"), **options)
    targets = log.series("target")
    assert len(targets) == steps + 1
    assert targets.count(0) == 0.1 * steps
    assert targets.index(0.8) + 1 == 0.4 * steps


@pytest.mark.parametrize("steps", [1, 2, 3, 7])
def test_the_shortest_runs_reach_the_target(method, steps):
    assert zeros(fit(method(0.8), max_steps=steps)) == 720


def test_one_shot_before_the_first_step(method):
    _, log = record(method(0.8, warmup=0, ramp=0))
    assert set(log.series("sparsity")) == {0.8}
    assert sum(log.series("dropped")) - sum(log.series("regrown")) == 720


@pytest.mark.parametrize(("score", "last"), [("magnitude", 0.004), ("lookahead", 0)])
def test_temperature_is_relative_and_falls_after_the_ramp(score, last):
    heat = {"temperature": 0.4, "final_temperature": 0.004, "anneal": 10}
    _, log = record(timed(PDPCallback, 0.8, score=score, **heat))
    pairs = zip(log.series("temperature"), log.series("threshold"), strict=True)
    relative = [tau / t**2 for tau, t in pairs if t]
    falling = [0.4 / 100 ** (step / 10) for step in range(1, 10)]
    assert relative == pytest.approx([0.4] * 18 + falling + [last] * 8)


@pytest.mark.parametrize(
    ("sparsity", "allocation", "expected"),
    [
        (0.8, "uniform", [240, 400, 80]),
        (0.8, "erk", [238, 424, 58]),
        (None, {"net.0": 0.5, "*.4.weight": 0.9}, [150, 0, 90]),
        (0.6, {"net.0": 0.5, "*.4.weight": 0.9}, [150, 300, 90]),
        (0.5, {"*": 0.5}, [150, 250, 50]),
    ],
)
@soft_and_hard
def test_allocations(method, sparsity, allocation, expected):
    model = fit(method(sparsity, allocation=allocation), max_steps=10)
    assert [int((weight == 0).sum()) for weight in matrices(model).values()] == expected


@soft_and_hard
def test_global_once_freezes_the_ratios(method):
    model, log = record(timed(method, 0.8, allocation="global_once"))
    assert zeros(model) == 720
    assert len(set(log.series("layer_sparsity/net.2.weight")[24:])) == 1
