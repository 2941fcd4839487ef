"""How a pattern is spelled, who takes it, and which layers."""

import pytest
import yaml
from torch import nn

from pdp_lightning import PDPCallback
from tests.patterns.networks import assert_at_target, even
from tests.support.commands import OWN, pdp, rows
from tests.support.training import METHODS, Net, fit, zeros


@pytest.mark.parametrize(
    ("typed", "pattern"),
    [
        (yaml.safe_load("2:4"), "2:4"),
        (" 2 : 4 ", "2:4"),
        ("4\N{MULTIPLICATION SIGN}4", "4x4"),
        ("4X4", "4x4"),
        ("Channels", "channel"),
    ],
)
def test_spellings(typed, pattern):
    assert_at_target(fit(PDPCallback(0.5, pattern=typed), model=Net(even), max_steps=4), pattern)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"pattern": "4:2"}, "is no pattern"),
        ({"pattern": "0x4"}, "is no pattern"),
        ({"pattern": (2, 4)}, "is no pattern"),
        ({"pattern": "1:4", "sparsity": 0.25}, "0.75"),
        ({"pattern": "2:4", "allocation": "global"}, "allocation"),
        ({"pattern": "4x4"}, "sparsity"),
        ({"pattern": "4x4", "sparsity": 0.5, "round_to": 8}, "round_to"),
        ({"pattern": "channel", "sparsity": 0.5, "round_to": 0}, "round_to"),
        ({"pattern": "channel", "sparsity": 0.5, "allocation": "erk"}, "erk"),
    ],
)
def test_refusals(options, words):
    with pytest.raises(ValueError, match=words):
        PDPCallback(**options)


@pytest.mark.parametrize("pattern", ["2:4", "4x4", "channel"])
def test_every_method_but_str_takes_every_pattern(method, pattern):
    if method is METHODS["str"]:
        with pytest.raises(ValueError, match=f"STR.*{pattern}"):
            method(0.5, pattern=pattern)
    else:
        assert_at_target(fit(method(0.5, pattern=pattern), model=Net(even), max_steps=16), pattern)


def test_a_layer_that_does_not_fit_is_named():
    with pytest.warns(
        UserWarning, match=r"net.2.weight \(2:4 needs a multiple of 4 inputs, not 25"
    ):
        net = fit(PDPCallback(pattern="2:4"), max_steps=4).net
    assert [zeros(layer) for layer in net[::2]] == [150, 0, 50]
    with pytest.raises(ValueError, match="multiple of 8 inputs, not 12"):
        fit(PDPCallback(pattern="2:8"), model=Net(lambda: nn.Linear(12, 5)))


def test_a_comparison_takes_the_sparsity_from_the_pattern(tmp_path):
    (tmp_path / "own.yaml").write_text(
        f"task: {OWN}:task\nseeds: [0]\nsparsity: [0.2, 0.4]\nmethods: [pdp@a, magnitude@b]\n"
        "method_args: {pdp@a: {pattern: 1:4}, magnitude@b: {pattern: channel}}"
    )
    pdp("compare --recipe own.yaml")
    found = sorted((row["method"], float(row["sparsity"])) for row in rows())
    assert found == [("magnitude@b", 0.2), ("magnitude@b", 0.4), ("pdp@a", 0.75)]
