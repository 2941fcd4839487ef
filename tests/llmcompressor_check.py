"""Wanda and SparseGPT against llmcompressor's own functions: `make rivals-check`."""

import copy
from importlib.util import find_spec
from pathlib import Path
from runpy import run_path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from pdp_lightning import compress
from pdp_lightning.baselines import SparseGPT, Wanda

GOALS = [({"sparsity": 0.5}, (0.5, 0, 0)), ({"pattern": "2:4"}, (0.5, 2, 4))]


def theirs(name):
    """The file alone, as the package needs other versions of torch and transformers."""
    [file] = Path(find_spec("llmcompressor").origin).parent.rglob(f"{name}_sparsify.py")
    return SimpleNamespace(**run_path(str(file)))


def case():
    torch.manual_seed(0)
    return nn.Linear(256, 64), torch.randn(1024, 256) @ (torch.eye(256) + torch.randn(256, 256) / 8)


def ours(layer, inputs, method):
    return compress(nn.Sequential(layer), [inputs], method, progress=False)[0].weight


@pytest.mark.parametrize(("goal", "arguments"), GOALS)
def test_wanda(goal, arguments):
    (layer, inputs), wanda = case(), theirs("wanda")
    norms, _ = wanda.accumulate_row_scalars(inputs, layer, wanda.make_empty_row_scalars(layer), 0)
    expected = wanda.sparsify_weight(twin := copy.deepcopy(layer), {twin: norms}, *arguments)
    assert torch.equal(ours(layer, inputs, Wanda(**goal)), expected)


@pytest.mark.parametrize(("goal", "arguments"), GOALS)
def test_sparsegpt(goal, arguments):
    (layer, inputs), sgpt = case(), theirs("sgpt")
    hessian, _ = sgpt.accumulate_hessian(inputs, layer, sgpt.make_empty_hessian(layer), 0)
    twin = copy.deepcopy(layer).requires_grad_(False)
    _, expected = sgpt.sparsify_weight(twin, {twin: hessian}, *arguments, 128, 0.01, False)
    # Without a pattern, it prunes one weight too many in each panel.
    zeros = int((expected == 0).sum())
    exact = goal if "pattern" in goal else {"sparsity": zeros / expected.numel()}
    torch.testing.assert_close(ours(layer, inputs, SparseGPT(**exact)), expected, atol=1e-4, rtol=0)
