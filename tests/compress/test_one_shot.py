"""Wanda, SparseGPT and ADMM, against their papers' equations in double precision."""

from itertools import combinations

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from pdp_lightning import Pruner, compress, has_pattern
from pdp_lightning._compress.admm import ADMM
from pdp_lightning.baselines import SparseGPT, Wanda


def inputs_of(width, rows=400):
    torch.manual_seed(0)
    return torch.randn(rows, width).double() @ torch.randn(width, width).double() / width**0.5


def pruned(layer, inputs, method):
    return compress(layer, inputs.split(100), method, progress=False).weight.detach()


def surgeon(weight, inputs, group, zeros_in_group, by_row):
    """Optimal brain surgeon from left to right, with a fresh inverse for each column."""
    weight, hessian, width = weight.clone(), inputs.T @ inputs, weight.shape[1]
    hessian += 0.01 * hessian.diag().mean() * torch.eye(width)
    inverses = [torch.linalg.inv(hessian[n:, n:])[0] for n in range(width)]
    for n in range(width):
        if n % group == 0:
            costs = weight[:, n : n + group] ** 2 / torch.stack(
                [x[0] for x in inverses[n:][:group]]
            )
            ranks = costs.argsort().argsort() if by_row else costs.flatten().argsort().argsort()
            gone = (ranks < zeros_in_group).view_as(costs)
        weight[:, n:] -= (weight[:, n] * gone[:, n % group])[:, None] * inverses[n] / inverses[n][0]
    return weight


@pytest.mark.parametrize(
    ("method", "groups"),
    [(SparseGPT(0.75), (128, 6 * 96, False)), (SparseGPT(pattern="2:4"), (4, 2, True))],
)
def test_sparsegpt_is_the_brain_surgeon(method, groups):
    inputs, layer = inputs_of(256), nn.Linear(256, 6).double()
    found = pruned(layer, inputs, method)
    torch.testing.assert_close(found, surgeon(layer.weight.detach(), inputs, *groups))
    assert (found == 0).double().mean() == method.resolved().sparsity


@pytest.mark.parametrize(("method", "group"), [(Wanda(0.5), 16), (Wanda(pattern="2:4"), 4)])
def test_wanda_compares_within_each_output(method, group):
    inputs, layer = inputs_of(16) * torch.arange(1, 17), nn.Linear(16, 6).double()
    scores = (layer.weight.abs() * inputs.norm(dim=0)).view(-1, group)
    keep = (scores > scores.median(1, keepdim=True).values).view(6, 16)
    assert torch.equal(pruned(layer, inputs, method), layer.weight * keep)


def test_admm_comes_nearer_to_the_best_of_all_masks_than_sparsegpt():
    inputs = inputs_of(12)
    subsets = [inputs[:, list(kept)] for kept in combinations(range(12), 6)]
    totals = torch.zeros(3).double()
    for layer in [nn.Linear(12, 1).double() for _ in range(20)]:
        wanted = inputs @ layer.weight.detach().T
        fits = [kept @ torch.linalg.lstsq(kept, wanted).solution for kept in subsets]
        found = [inputs @ pruned(layer, inputs, kind(0.5)).T for kind in (ADMM, SparseGPT)]
        errors = (torch.stack(fits + found) - wanted).square().sum((1, 2))
        totals += torch.cat([errors[:-2].amin(0, True), errors[-2:]])
    best, ours, theirs = totals
    assert best <= ours < (best + theirs) / 2


@pytest.mark.parametrize("kind", [Wanda, SparseGPT, ADMM])
class TestEach:
    def test_the_count_is_exact(self, kind):
        found = pruned(nn.Linear(150, 7).double(), inputs_of(150), kind(0.61))
        assert (found == 0).sum() == round(0.61 * 1050)

    def test_an_input_that_is_always_zero_goes_first(self, kind):
        inputs = inputs_of(16) * (torch.arange(16) != 3)
        assert (pruned(nn.Linear(16, 6).double(), inputs, kind(0.5))[:, 3] == 0).all()

    def test_it_is_no_method_for_a_training(self, kind):
        model = nn.Linear(4, 4)
        with pytest.raises(TypeError, match=r"Give it to pdp_lightning\.compress"):
            Pruner(model, torch.optim.SGD(model.parameters()), kind(0.5), 10)


@pytest.mark.parametrize("kind", [Wanda, SparseGPT])
class TestNOfM:
    def test_a_transposed_layer_gets_the_same_weights(self, kind):
        inputs, layer, turned = inputs_of(16), nn.Linear(16, 6).double(), Conv1D(6, 16).double()
        turned.weight.data, method = layer.weight.detach().T.contiguous(), kind(pattern="2:4")
        torch.testing.assert_close(pruned(turned, inputs, method).T, pruned(layer, inputs, method))

    def test_a_convolution_is_a_matrix_over_its_patches(self, kind):
        """One that covers the whole image has a single patch."""
        inputs, conv = inputs_of(32), nn.Conv2d(8, 6, 2).double()
        layer, method = nn.Linear(32, 6).double(), kind(pattern="2:4")
        layer.weight.data = conv.weight.detach().movedim(1, -1).flatten(1)
        found = pruned(conv, inputs.view(-1, 2, 2, 8).movedim(-1, 1), method)
        torch.testing.assert_close(found.movedim(1, -1).flatten(1), pruned(layer, inputs, method))
        assert has_pattern(found, "2:4")
