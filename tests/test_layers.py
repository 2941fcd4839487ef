import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from pdp_lightning._weights.layers import take_inventory


class Zoo(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 4)
        self.position = nn.Parameter(torch.ones(3, 4))
        self.encoder = nn.ModuleDict(
            {
                "table": nn.Embedding(9, 4),
                "attention": nn.MultiheadAttention(4, 2, add_bias_kv=True),
                "norm": nn.LayerNorm((3, 4)),
                "gru": nn.GRU(4, 4),
            }
        )
        self.up = torch.compile(nn.ConvTranspose2d(2, 2, 3), backend="eager")
        self.normed = parametrizations.weight_norm(nn.Linear(4, 4))
        self.spectral = nn.utils.spectral_norm(nn.Linear(4, 4))
        self.head = nn.Linear(4, 9)
        self.head.weight = self.embedding.weight


ATTENTION = ["encoder.attention.in_proj_weight", "encoder.attention.out_proj.weight"]
GRU = ["encoder.gru.weight_ih_l0", "encoder.gru.weight_hh_l0"]


@pytest.mark.parametrize(
    ("include", "exclude", "expected"),
    [
        (None, [], [*ATTENTION, *GRU, "up.weight"]),
        (["*"], [], [*ATTENTION, *GRU, "up.weight"]),
        (["encoder"], [], [*ATTENTION, *GRU]),
        (["encoder.*"], [nn.MultiheadAttention], GRU),
        ([nn.GRU], ["*_hh_*"], GRU[:1]),
        (["head", "position"], [], ["position", "embedding.weight"]),
        ([nn.Embedding], [], ["embedding.weight", "encoder.table.weight"]),
        (["up._orig_mod.weight"], [], ["up.weight"]),
        (["module.up"], [], ["up.weight"]),
        (["normed", "spectral", "up"], ["*.bias"], ["up.weight"]),
    ],
)
def test_choice_of_weights(include, exclude, expected):
    assert [layer.name for layer in take_inventory(Zoo(), include, exclude).candidates] == expected


def test_every_parameter_is_accounted_for():
    inventory = take_inventory(model := Zoo())
    reasons = {layer.name: reason for layer, reason in inventory.skipped.items()}
    assert inventory.size == sum(p.numel() for p in model.parameters())
    assert reasons["embedding.weight"] == "embedding, tied to a head"
    assert "weight_norm" in reasons["normed.parametrizations.weight.original1"]
    assert "spectral_norm" in reasons["spectral.weight_orig"]
