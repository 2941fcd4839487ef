"""`shrink`, `load_shrunk`, `has_pattern` and `to_semi_structured`."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from pdp_lightning import (
    PDPCallback,
    has_pattern,
    load_shrunk,
    save_sparse,
    shrink,
    to_semi_structured,
)
from tests.patterns.networks import Between, Tangle, even
from tests.support.training import Net, assert_same, fit, snapshot

INPUTS = torch.randn(6, 12, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def pruned():
    return fit(PDPCallback(0.5, pattern="channel"), model=Net(Tangle), max_steps=8)


def kill(layer, rows):
    with torch.no_grad():
        layer.weight[rows] = layer.bias[rows] = 0


def test_the_copy_is_smaller_equal_and_apart(pruned):
    pruned.train().net.side.eval().requires_grad_(False)
    before = snapshot(pruned)
    small = shrink(pruned, INPUTS[:1])
    assert_same(pruned, before)
    assert [m.training for m in small.modules()] == [m.training for m in pruned.modules()]
    frozen = [[p.requires_grad for p in model.parameters()] for model in (small, pruned)]
    assert frozen[0] == frozen[1]
    net = small.net
    assert (net.stem[0].out_channels, net.depthwise[0].groups) == (4, 6)
    assert (net.hidden.weight.shape, net.head.weight.shape) == ((8, 36), (5, 8))
    torch.testing.assert_close(small.eval()(INPUTS), pruned.eval()(INPUTS))
    fit(model=small.train(), max_steps=2)
    assert_same(pruned, before)


def test_it_loads_in_a_new_process(pruned):
    small = shrink(pruned.eval().net, INPUTS)
    save_sparse(small, "small.safetensors")
    torch.save(INPUTS, "inputs.pt")
    script = (
        f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n"
        "import torch, networks\n"
        "from pdp_lightning import load_shrunk, load_sparse\n"
        "model = load_shrunk(networks.Tangle(), load_sparse('small.safetensors')).eval()\n"
        "torch.save((model(torch.load('inputs.pt')), repr(model)), 'outputs.pt')"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    outputs, description = torch.load("outputs.pt")
    torch.testing.assert_close(outputs, pruned(INPUTS))
    assert description == repr(small)


def test_a_state_dict_of_another_model_changes_nothing(pruned):
    model = Net(even)
    with pytest.raises(ValueError, match="is in only one of them"):
        load_shrunk(model, pruned.state_dict())
    with pytest.raises(ValueError, match=r"net.0.bias has shape \(30,\), which no shrinking"):
        load_shrunk(model, model.state_dict() | {"net.0.bias": torch.ones(30)})
    assert_same(model, Net(even))


@pytest.mark.parametrize(
    "build", [lambda n: nn.Embedding(n, 4), lambda n: nn.Conv1d(4, 4, n), nn.LayerNorm]
)
def test_sizes_that_are_no_channels_have_to_agree(build):
    with pytest.raises(ValueError, match="which no shrinking makes"):
        load_shrunk(build(5), build(3).state_dict())


def test_the_layer_is_named_where_outputs_would_change():
    kill((model := Between(nn.Sigmoid())).second, [1, 2])
    with pytest.raises(ValueError, match="changes what head computes"):
        shrink(model, INPUTS)


def test_zeros_that_have_to_stay_are_named():
    model = Between(nn.LayerNorm(8))
    kill(model.second, [1, 2])
    with pytest.raises(ValueError, match=r"no channel to remove.*second.weight \(.*LayerNorm"):
        shrink(model, INPUTS)
    kill(model.first, [0, 5, 6])
    with pytest.warns(UserWarning, match="have to stay in second.weight"):
        assert shrink(model, INPUTS).second.weight.shape == (8, 13)


def test_a_wrong_example(pruned):
    with pytest.raises(ValueError, match="cannot run on example_input"):
        shrink(pruned, torch.ones(5))


@pytest.mark.parametrize(
    ("rows", "satisfied"),
    [
        (["1100", "0101"], ["2:4", "3:4"]),
        (["1100", "0011"], ["2:4", "3:4", "1x2"]),
        (["1100", "1100"], ["2:4", "3:4", "1x2", "2x2"]),
        (["1110", "0001"], ["3:4"]),
        (["1111", "0000"], ["1x2", "channel"]),
        (["1111", "1111"], []),
        (["110", "000"], []),
    ],
)
def test_has_pattern(rows, satisfied):
    weight = torch.tensor([[float(bit) for bit in row] for row in rows])
    convolution = weight[..., None].expand(-1, -1, 3)
    for own, axis in ((weight, 1), (weight.T, 0), (convolution, 1)):
        patterns = ("2:4", "3:4", "1x2", "2x2", "channel")
        assert [p for p in patterns if has_pattern(own, p, axis)] == satisfied


def two_of_four():
    def build():
        return nn.Sequential(nn.Linear(12, 128), nn.Linear(128, 128), Conv1D(64, 128))

    return fit(PDPCallback(pattern="2:4", exclude="net.0"), model=Net(build), max_steps=4).net


def test_only_two_of_four_layers_reach_torchs_conversion(monkeypatch):
    def convert(weight):
        assert weight.is_contiguous()
        assert ((weight != 0).view(-1, 4).sum(1) == 2).all()
        shapes.append(weight.shape)
        return weight

    shapes, net = [], two_of_four()
    monkeypatch.setattr(torch.sparse, "to_sparse_semi_structured", convert)
    converted = to_semi_structured(net)
    assert shapes == [(128, 128), (64, 128)]
    assert (type(net[2]), type(converted[2])) == (Conv1D, nn.Linear)
    torch.testing.assert_close(converted(INPUTS), net(INPUTS))


def test_nothing_to_convert():
    with pytest.raises(ValueError, match="No linear layer has the 2:4 pattern"):
        to_semi_structured(even())
    with pytest.raises(ValueError, match="Move the model to a GPU"):
        to_semi_structured(two_of_four())


@pytest.mark.gpu
def test_sparse_cores_give_the_dense_outputs():
    net, inputs = two_of_four().half().cuda(), torch.randn(64, 12).half().cuda()
    converted = to_semi_structured(net)
    assert isinstance(converted[1].weight, torch.sparse.SparseSemiStructuredTensor)
    with torch.no_grad():
        torch.testing.assert_close(converted(inputs), net(inputs), atol=1e-2, rtol=1e-2)
