"""What tracing finds, what it leaves alone, and that it leaves no trace."""

import threading

import lightning as L
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torchmetrics import SumMetric

from pdp_lightning import PDPCallback, shrink
from tests.contract.test_real_models import Wrapped, bert, gpt2, resnet
from tests.contract.test_trainers import GAN
from tests.patterns.networks import Between, Tangle, dead, even, in_vit
from tests.support.training import Net, assert_same, fit, loader, timed, zeros


def halve(**options):
    return PDPCallback(**{"sparsity": 0.5, "pattern": "channel"} | options)


def root_mean_square(hidden):
    return hidden * hidden.square().mean(1, keepdim=True).add(1e-6).rsqrt()


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (nn.LayerNorm(8), "mixed by native_layer_norm in the LayerNorm net.middle"),
        (nn.GroupNorm(1, 8), "mixed by native_group_norm"),
        (nn.BatchNorm1d(8, affine=False), "no scale to mask"),
        (nn.Softmax(1), "mixed by"),
        (nn.Sigmoid(), "changes what net.head computes"),
        (root_mean_square, "mixed by mean in the Between net"),
        (lambda hidden: hidden * hidden[:, :1], "mixed by slice"),
        (lambda hidden: hidden * torch.arange(8), "meet a tensor of fixed width at mul"),
        (lambda hidden: torch.fft.irfft(torch.fft.rfft(hidden)), "mixed by _fft_r2c"),
        (lambda hidden: hidden.view(-1, 2, 4).flip(1).view(-1, 8), "fails at or after net.head"),
        (lambda hidden: hidden + torch.ones(8), "fails at or after net.second"),
        (weight_norm(nn.Linear(8, 8)), "a weight that is computed or shared"),
    ],
)
def test_channels_that_cannot_be_removed_are_named_and_stay(middle, reason):
    with pytest.warns(UserWarning, match=f"leaves dense: net.second.weight .*{reason}"):
        net = fit(halve(), model=Net(lambda: Between(middle)), max_steps=8).net
    assert (len(dead(net.first.weight)), zeros(net)) == (8, 8 * 12)
    assert shrink(net, torch.ones(2, 12)).first.out_features == 8


def test_a_head_of_zeros_does_not_hide_a_sigmoid():
    model = Net(lambda: Between(nn.Sigmoid()))
    nn.init.zeros_(model.net.head.weight)
    assert not dead(fit(halve(), model=model, max_steps=8).net.second.weight)


def test_what_forward_returns_is_never_pruned():
    class Projected(Net):
        def loss(self, batch):
            return self.projection(self.forward(batch[0])).square().mean()

    model = Projected(even)
    model.projection = nn.Linear(5, 3)
    fit(halve(), model=model, max_steps=8)
    assert (zeros(model.net[3]), zeros(model.net[5]), zeros(model.projection)) == (192, 0, 0)


def test_tracing_changes_nothing_and_needs_no_forward():
    class Busy(Net):
        forward = L.LightningModule.forward

        def training_step(self, batch):
            self.seen.append(len(batch[0]))
            self.log("examples", self.count(len(batch[0])))
            return nn.functional.dropout(self.net(batch.pop(0))).square().mean()

    def run(*callbacks):
        model = Busy(even)
        model.seen, model.count = [], SumMetric()
        return fit(*callbacks, model=model, max_epochs=1)

    traced, plain = run(halve(sparsity=0.0)), run()
    assert_same(traced, plain)
    assert (traced.seen, traced.count.compute()) == ([8] * 8, 64)
    assert all(module.training for module in traced.modules())


def test_both_halves_of_a_gan():
    model = GAN(generator_every=1)
    model.generator = nn.Sequential(nn.Linear(25, 10), nn.ReLU(), nn.Linear(10, 12))
    fit(halve(sparsity=0.4), model=model)
    layers = (*model.generator[::2], *model.critic[::2])
    assert [len(dead(layer.weight)) for layer in layers] == [4, 0, 10, 8, 0]
    assert model.global_step == 80


def test_excluding_one_layer_spares_all_that_it_is_tied_to():
    with pytest.warns(UserWarning, match=r"net.stem.0.weight \(tied to net.back.0.weight"):
        net = fit(halve(exclude="net.back"), model=Net(Tangle), max_steps=8).net
    assert zeros(net.stem) == zeros(net.back) == 0
    assert dead(net.depthwise[0].weight) == [8 + n for n in dead(net.side[0].weight)] != []


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"sparsity": 0.4, "round_to": 8}, [16, 8]),
        ({"sparsity": 0.9, "round_to": 5}, [5, 5]),
        ({"sparsity": None, "allocation": {"net.3": 0.25}}, [24, 12]),
        ({"sparsity": None, "allocation": {"net.3": 0.3, "*": 0.7}, "round_to": 4}, [8, 12]),
    ],
)
def test_kept_counts(options, kept):
    net = fit(halve(**options), model=Net(even), max_steps=8).net
    assert [len(net[n].weight) - len(dead(net[n].weight)) for n in (0, 3)] == kept


@pytest.mark.parametrize("allocation", ["global", "global_once"])
def test_one_ranking_of_all_channels(allocation):
    model = Net(even, lambda params: torch.optim.SGD(params, lr=0))
    norms = torch.cat([model.net[n].weight.norm(dim=1) for n in (0, 3)])
    fit(timed(PDPCallback, 0.3, pattern="channel", allocation=allocation), model=model)
    gone = dead(model.net[0].weight) + [24 + n for n in dead(model.net[3].weight)]
    assert gone == sorted(norms.argsort()[:12].tolist())


def test_refusals_come_before_the_first_step():
    with pytest.raises(ValueError, match=r"nothing to prune.*net.weight \(.*the model's outputs"):
        fit(halve(), model=Net(lambda: nn.Linear(12, 5)))
    with pytest.raises(ValueError, match="round_to=32 leaves nothing to prune"):
        fit(halve(round_to=32), model=Net(even))
    with pytest.raises(ValueError, match="round_to needs a fixed ratio for every layer"):
        fit(halve(round_to=2, allocation={"net.0": 0.5}), model=Net(even))
    model = Net(even)
    model.lock = threading.Lock()
    with pytest.raises(ValueError, match=r"on a copy of the model.*cannot pickle"):
        fit(halve(), model=model)
    assert_same(model, Net(even))


def test_the_plan_says_what_is_left_out(capsys):
    fit(halve(), model=Net(even), enable_progress_bar=True, max_steps=4)
    printed = " ".join(capsys.readouterr().out.replace("│", "").split())
    assert "50.00% of 40 prunable channels" in printed
    assert "net.5.weight 80 skipped: its channels are the model's outputs" in printed


def vit(hf):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "image_size": 32, "patch_size": 8}
    config = hf.ViTConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    return hf.ViTForImageClassification(config), resnet(hf)[1], None


def mobilenet(hf):
    config = hf.MobileNetV2Config(depth_multiplier=0.25, image_size=32, initializer_range=0.3)
    return hf.MobileNetV2ForImageClassification(config), resnet(hf)[1], None


@pytest.mark.parametrize(
    ("build", "halved"),
    [
        (gpt2, "mlp.c_fc"),
        (bert, "intermediate.dense"),
        (resnet, "normalization"),
        (vit, in_vit("mlp.fc1", "intermediate.dense")),
        (mobilenet, "conv"),
    ],
)
def test_hugging_face_models_are_pruned_and_shrunk(build, halved, accelerator):
    torch.manual_seed(0)
    net, batch, _ = build(hf)
    model = Wrapped(net.train(), lambda net, batch: net(**batch).loss)
    data = torch.utils.data.DataLoader([batch] * 4, batch_size=None)
    fit(halve(), model=model, data=data, max_epochs=1, accelerator=accelerator)
    inputs = {name: value for name, value in batch.items() if name != "labels"}
    small = shrink(net.eval(), inputs)
    biases = [n for n, p in net.named_parameters() if halved in n and p.ndim == 1]
    assert biases
    assert all(2 * len(small.get_parameter(n)) == len(net.get_parameter(n)) for n in biases)
    others = {name: value.roll(1, 0)[:3].flip(-1) for name, value in inputs.items()}
    # In float32, the order of the sums shows after MobileNet's 52 layers.
    others = {name: x.double() if x.is_floating_point() else x for name, x in others.items()}
    torch.testing.assert_close(small.double()(**others).logits, net.double()(**others).logits)


def test_the_feed_forward_width_of_torchs_transformer():
    def build():
        layer = nn.TransformerEncoderLayer(4, 2, 16, batch_first=True)
        return nn.Sequential(nn.Unflatten(1, (3, 4)), layer, nn.Flatten(), nn.Linear(12, 5))

    model, [(inputs, _)] = fit(halve(), model=Net(build), max_steps=8).eval(), loader(1)
    small = shrink(model, inputs)
    assert (small.net[1].linear1.out_features, small.net[1].linear2.in_features) == (8, 8)
    with torch.inference_mode():
        torch.testing.assert_close(small(inputs), model(inputs))
