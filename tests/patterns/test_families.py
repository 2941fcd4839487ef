"""Budgets and shrinking on the kinds of model that pruning tools get wrong."""

import pytest
import torch
from torch import nn
from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d

from pdp_lightning import PDPCallback, load_shrunk, shrink
from pdp_lightning.experiments.studies import families
from tests.patterns.networks import at_one_stroke, even, operations
from tests.support.training import Net, fit

INPUTS = torch.randn(8, 12, generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.filterwarnings("ignore:No config can describe")


@pytest.mark.parametrize(
    "name",
    [
        "CLIPModel",
        "SiglipModel",
        "ResNetForImageClassification",
        "T5ForConditionalGeneration",
        "Wav2Vec2ForCTC",
        "MixtralForCausalLM",
    ],
)
def test_nested_listed_and_renamed_widths_load(name):
    found = families.outcome(name)
    assert found["end"].startswith("loads")
    assert 0.4 <= found["macs"] <= 0.45


def test_layers_that_share_a_position_bias_can_be_shrunk():
    model, inputs = families.trained("T5ForConditionalGeneration", macs=0.45, allocation="global")
    small = shrink(model, inputs)
    assert {block.layer[1].EncDecAttention.n_heads for block in small.decoder.block} == {4}
    assert operations(small, inputs) <= 0.45 * operations(model, inputs)


def test_layers_that_are_dropped_in_the_first_step_stay_in_the_run(monkeypatch):
    model, inputs = families.build("Wav2Vec2ForCTC")
    model.config.layerdrop = 0
    monkeypatch.setattr(families, "build", lambda _: (model, inputs))
    for layer in model.wav2vec2.encoder.layers[1:]:
        layer.register_forward_hook(skipped_in_training)
    small = shrink(*families.trained("Wav2Vec2ForCTC", macs=0.5))
    assert 0.45 <= operations(small, inputs) / operations(model, inputs) <= 0.5


def skipped_in_training(layer, args, output):
    if layer.training:
        return (args[0], *output[1:]) if isinstance(output, tuple) else args[0]
    return None


def test_experts_count_and_are_pruned():
    model, inputs = families.build("MixtralForCausalLM")
    tokens, weights = inputs["input_ids"].numel(), dict(model.named_parameters())
    at_one_stroke(model, inputs, macs=0.5)
    # Each token goes to two of the four experts.
    uses = {n: tokens / (1 + (p.ndim == 3)) for n, p in weights.items() if p.ndim > 1}
    del uses["model.embed_tokens.weight"]
    attention = 3 * 2 * tokens * 8 * 32
    left = attention + sum(n * weights[name].count_nonzero() for name, n in uses.items())
    dense = attention + sum(n * weights[name].numel() for name, n in uses.items())
    assert 0.45 <= left / dense <= 0.5


@pytest.mark.parametrize("kernel", ["eager", "grouped_mm", "batched_mm"])
def test_experts_lose_the_same_channels(kernel):
    if kernel == "grouped_mm" and torch.__version__ < "2.9":
        pytest.skip("needs torch 2.9")
    model, inputs = families.build("MixtralForCausalLM")
    model.set_experts_implementation(kernel)
    small = shrink(at_one_stroke(model, inputs, macs=0.6, pattern="channel"), inputs)
    width = small.config.intermediate_size
    assert small.model.layers[0].mlp.experts.gate_up_proj.shape == (4, 2 * width, 32)
    assert width < 128
    torch.testing.assert_close(small(**inputs).logits, model(**inputs).logits)
    load_shrunk(families.build("MixtralForCausalLM")[0], small.state_dict())


def test_heads_go_from_one_layer_that_gives_queries_keys_and_values():
    model, inputs = families.build("Phi3ForCausalLM")
    small = shrink(at_one_stroke(model, inputs, sparsity=0.5, pattern="head"), inputs)
    assert small.model.layers[0].self_attn.qkv_proj.weight.shape == (32, 32)
    tokens = [own.generate(**inputs, max_new_tokens=4) for own in (model, small)]
    assert torch.equal(*tokens)


class Student(Net):
    def __init__(self, is_frozen):
        super().__init__(even)
        self.teacher = nn.Sequential(nn.Linear(12, 64), nn.Tanh(), nn.Linear(64, 5))
        self.teacher.requires_grad_(not is_frozen)
        self.is_frozen = is_frozen

    def training_step(self, batch, batch_idx):
        with torch.set_grad_enabled(self.is_frozen):
            wanted = self.teacher(batch[0])
        return (self.net(batch[0]) - wanted).square().mean()


@pytest.mark.filterwarnings("ignore:Left dense")
@pytest.mark.parametrize("is_frozen", [True, False])
def test_a_teacher_is_no_part_of_the_budget(is_frozen):
    model = fit(PDPCallback(macs=0.6, pattern="channel"), model=Student(is_frozen), max_steps=12)
    assert (
        0.54 <= operations(shrink(model.net, INPUTS), INPUTS) / operations(model.net, INPUTS) <= 0.6
    )
    assert all(weight.all() for weight in model.teacher.parameters())


def test_a_frozen_batch_norm_of_buffers():
    norm, images = DetrFrozenBatchNorm2d(8), torch.randn(2, 3, 4, 4)
    for buffer in norm.buffers():
        buffer.uniform_(0.5, 1.5)
    model = nn.Sequential(nn.Conv2d(3, 8, 1), norm, nn.ReLU(), nn.Conv2d(8, 2, 1))
    small = shrink(at_one_stroke(model, images, sparsity=0.5, pattern="channel"), images)
    assert small[0].out_channels == len(small[1].running_var) == 4
    torch.testing.assert_close(small(images), model(images))


def test_a_head_that_only_the_training_uses_is_named():
    class Auxiliary(Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) + self.helper(self.net[:-1](batch[0])).square().mean()

    model = Auxiliary(even)
    model.helper = nn.Linear(model.net[-1].in_features, 3)
    fit(PDPCallback(0.5, pattern="channel"), model=model, max_steps=8)
    with pytest.warns(UserWarning, match="forward did not call helper"):
        shrink(model.eval(), INPUTS)


def test_widths_suit_the_kernels_by_default():
    torch.manual_seed(0)
    layers = nn.Linear(12, 300), nn.ReLU(), nn.Linear(300, 70), nn.ReLU(), nn.Linear(70, 5)
    small = shrink(
        at_one_stroke(nn.Sequential(*layers), INPUTS, macs=0.3, pattern="channel"), INPUTS
    )
    assert (small[0].out_features % 16, small[2].out_features % 4) == (0, 0)
