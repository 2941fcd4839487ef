"""Which units go. Half of them are planted as useless, so a random choice would fail."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pdp_lightning import PDPCallback
from pdp_lightning.baselines import RandomCallback
from tests.support.training import Net, train

USEFUL = torch.arange(16) % 4 % 3 == 0


class Channels(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(32, 16, bias=False), nn.Linear(16, 32, bias=False)
        self.inner.weight.data[~USEFUL] *= 0.05
        self.outer.weight.data[:, ~USEFUL] *= 0.05

    def forward(self, inputs):
        return self.outer(self.inner(inputs).tanh())

    def kept(self):
        return self.inner.weight.any(1)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(32, 16, bias=False, batch_first=True)
        useless = (~USEFUL).repeat_interleave(2)
        self.attention.in_proj_weight.data[useless.repeat(3)] *= 0.05
        self.attention.out_proj.weight.data[:, useless] *= 0.05

    def forward(self, inputs):
        return self.attention(inputs, inputs, inputs, need_weights=False)[0]

    def kept(self):
        return self.attention.in_proj_weight.view(3, 16, -1).any(2).any(0)


class Imitating(Net):
    def loss(self, batch):
        return nn.functional.mse_loss(self(batch[0]), batch[1])


@pytest.mark.parametrize("goal", [{"sparsity": 0.5}, {"macs": 0.5}], ids=["ratio", "budget"])
@pytest.mark.parametrize(("build", "pattern"), [(Channels, "channel"), (Heads, "head")])
def test_the_useless_units_go(build, pattern, goal):
    def kept(method):
        model = Imitating(build)
        inputs = torch.randn(32, 4, 32)
        data = DataLoader(TensorDataset(inputs, model(inputs).detach()), 8)
        return train(method(pattern=pattern, **goal), model, data, steps=20).net.kept()

    assert torch.equal(kept(PDPCallback), USEFUL)
    assert not torch.equal(kept(RandomCallback), USEFUL)
