"""`macs=`, checked against torch's own count of the operations."""

import re
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from pdp_lightning import PDP, PDPCallback, shrink
from tests.patterns.networks import Tangle, at_one_stroke, dead, even, operations, tiles
from tests.support.commands import pdp
from tests.support.records import read
from tests.support.training import METHODS, Net, Recorder, assert_same, fit, timed, zeros

INPUTS = torch.randn(8, 12, generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.filterwarnings("error:Training ended", "error:The model")


def left(model):
    return operations(shrink(model, INPUTS), INPUTS) / operations(model, INPUTS)


def uneven():
    """The first layer's weights are used at nine places, and the others' at one."""
    return nn.Sequential(
        nn.Unflatten(1, (4, 3)),
        nn.Upsample(scale_factor=3),
        nn.Conv1d(4, 16, 3, padding=1),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(144, 8),
        nn.Tanh(),
        nn.Linear(8, 5),
    )


def nonzero_share(net):
    uses = {net[2]: 9, net[5]: 1, net[7]: 1}
    return sum(n * int(x.weight.count_nonzero()) for x, n in uses.items()) / (9 * 192 + 1152 + 40)


@pytest.mark.parametrize("macs", [0.1, 0.25, 0.7])
@pytest.mark.parametrize("allocation", ["global", "global_once", "uniform"])
def test_the_shrunk_model_meets_the_budget(macs, allocation):
    callback = PDPCallback(macs=macs, pattern="channel", allocation=allocation)
    model = fit(callback, model=Net(Tangle), max_steps=12, logger=(log := Recorder())).eval()
    assert 0.9 * macs <= left(model) <= macs
    assert log.rows[-1]["pruning/macs"] == pytest.approx(left(model))


def test_every_method_meets_it_with_single_weights(method):
    net = fit(method(macs=0.2), model=Net(uneven), max_steps=16).net
    assert 0.18 <= nonzero_share(net) <= 0.2


@pytest.mark.parametrize("name", sorted(METHODS.keys() - {"str"}))
def test_every_method_meets_it_with_channels(name):
    model = fit(METHODS[name](macs=0.3, pattern="channel"), model=Net(even), max_steps=16).eval()
    assert 0.27 <= left(model) <= 0.3


def test_blocks():
    net = fit(PDPCallback(macs=0.4, pattern="2x2"), model=Net(uneven), max_steps=16).net
    assert 0.36 <= nonzero_share(net) <= 0.4
    assert set(tiles(net[5].weight != 0, 2, 2).sum(1).tolist()) == {0, 4}


def test_the_dearer_of_two_equal_layers_gives_up_more():
    class Twins(nn.Module):
        def __init__(self):
            super().__init__()
            self.often, self.once = (
                nn.Sequential(nn.Linear(12, 64), nn.Linear(64, 1)) for _ in "ab"
            )
            self.once.load_state_dict(self.often.state_dict())

        def forward(self, inputs):
            return self.often(inputs).sum() + self.once(inputs[:1])

    torch.manual_seed(0)
    model = Twins()
    norms = model.often[0].weight.norm(dim=1)
    gone = dead(at_one_stroke(model, INPUTS, macs=0.3, pattern="channel").often[0].weight)
    # Each is a bottleneck, whose width goes with the fourth root of its price, in steps of 4.
    assert 64 - len(dead(model.once[0].weight)) == pytest.approx(8**0.25 * (64 - len(gone)), abs=6)
    assert gone == sorted(norms.argsort()[: len(gone)].tolist())


@pytest.mark.parametrize("macs", [0.2, 0.35, 0.5, 0.65, 0.8])
def test_round_to(macs):
    torch.manual_seed(0)
    widths = [12, 64, 48, 64, 5]
    model = nn.Sequential(*map(nn.Linear, widths, widths[1:]))
    small = shrink(at_one_stroke(model, INPUTS, macs=macs, pattern="channel", round_to=8), INPUTS)
    assert [layer.out_features % 8 for layer in small] == [0, 0, 0, 5]
    assert 0.9 * macs <= left(model) <= macs


def test_units_that_are_too_coarse_are_named():
    model = nn.Sequential(nn.Linear(12, 16), nn.Linear(16, 5))
    with pytest.warns(UserWarning, match="50.00% of its operations left, well below macs=0.8"):
        at_one_stroke(model, INPUTS, macs=0.8, pattern="channel", round_to=8)


def test_an_impossible_budget_names_the_least_and_that_works():
    options, model = {"pattern": "channel", "exclude": "net.0"}, Net(even)
    with pytest.raises(ValueError, match=r"macs=0\.1 cannot be met") as refusal:
        fit(PDPCallback(macs=0.1, **options), model=model)
    assert_same(model, Net(even))
    least = float(re.search(r"that can is macs=([\d.]+\d)", str(refusal.value))[1])
    assert least == pytest.approx((12 * 24 + 24 + 5) / (12 * 24 + 24 * 16 + 80), abs=1e-3)
    assert left(fit(PDPCallback(macs=least, **options), model=model, max_steps=8).eval()) <= least


def test_only_what_forward_computes_counts():
    class Taught(Net):
        def loss(self, batch):
            return super().loss(batch) + 0 * self.teacher(batch[0]).sum()

    model = Taught(even)
    model.teacher = nn.Linear(12, 500).requires_grad_(False)
    assert 0.27 <= left(fit(PDPCallback(macs=0.3, pattern="channel"), model=model).eval()) <= 0.3


@pytest.mark.parametrize("pattern", [None, "channel"])
def test_it_resumes_bit_for_bit(pattern):
    def run(**options):
        saver = ModelCheckpoint(".", "{step}", save_top_k=-1, enable_version_counter=False)
        callback = timed(PDPCallback, macs=0.3, pattern=pattern)
        return fit(callback, saver, model=Net(even), **options)

    whole = run()
    for step in (16, 32):
        assert_same(run(ckpt_path=f"step={step}.ckpt"), whole)


@pytest.mark.parametrize("pattern", [None, "channel"])
def test_a_second_run_keeps_its_zeros(pattern):
    model = fit(PDPCallback(macs=0.6, pattern=pattern), model=Net(even), max_steps=8)
    held, before = model.net[3].weight == 0, zeros(model)
    fit(PDPCallback(macs=0.3, pattern=pattern, keep_zeros=True), model=model, max_steps=8)
    assert not model.net[3].weight[held].any()
    assert zeros(model) > before
    assert 0.27 <= (left(model.eval()) if pattern else 1 - zeros(model) / 752) <= 0.3


def test_its_record_opens_in_the_report():
    fit(PDPCallback(macs=0.5, pattern="channel", record="flips"), model=Net(even), max_steps=8)
    pdp("report flips")
    assert Path("flips/report.html").exists()
    assert read("flips").flips().sum() > 0


def test_all_of_the_operations_is_no_pruning():
    assert not zeros(fit(PDPCallback(macs=1, pattern="channel"), model=Net(even), max_steps=8))


def test_the_plan_and_the_result_state_the_budget(capsys):
    callback = PDPCallback(macs=0.5, pattern="channel")
    model = fit(callback, model=Net(even), enable_progress_bar=True, max_steps=8).eval()
    printed = " ".join(capsys.readouterr().out.split())
    assert f"Target: 50.00% of {8 * 752:,} multiply-accumulates" in printed
    assert f"{left(model):.2%} of the multiply-accumulates are left" in printed


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"macs": 25}, "such as 0.25"),
        ({"macs": 0}, "such as 0.25"),
        ({"macs": "half"}, "such as 0.25"),
        ({"macs": 0.5, "sparsity": 0.5}, "Leave out one"),
        ({"macs": 0.5, "pattern": "2:4"}, "Leave out one"),
        ({"macs": 0.5, "allocation": {"*": 0.5}}, "follow from the budget"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises(ValueError, match=words):
        PDP(**options)
