"""A module's own matrices are pruned if they are linear maps, along their real inputs."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn import functional as F

from pdp_lightning import PDPCallback, has_pattern
from tests.support.training import Net, assert_same, fit, load, pruning_state, zeros

PICK = torch.tensor([0, 1] * 4)
# Each takes 8 rows of 12 and a weight of 12 by 12, or two such. The axis is its inputs'.
MAPS = {
    "linear": (F.linear, 1),
    "matmul": (lambda x, w: x @ w, 0),
    "transposed": (lambda x, w: x.mm(w.T), 1),
    "from the left": (lambda x, w: (w @ x.T).T, 1),
    "scaled and cast": (lambda x, w: F.linear(x.double(), (0.5 * w).double()).float(), 1),
    "copied": (lambda x, w: torch.addmm(x, x, w.t().contiguous()), 1),
    "einsum": (lambda x, w: torch.einsum("bi,io->bo", x, w), 0),
    "experts in a loop": (lambda x, w: F.linear(x, w[0]) + F.linear(x, w[PICK[1]]), 2),
    "experts in a batch": (lambda x, w: torch.bmm(x.expand(2, -1, -1), w).sum(0), 1),
    "experts gathered": (lambda x, w: (w[PICK] @ x[..., None])[..., 0], 2),
}
OTHERS = {
    "added": lambda x, w: (x[:, None] + w).mean(1),
    "looked up": lambda x, w: w[x.argmax(1)],
    "tied to a head": lambda x, w: F.linear(F.embedding(x.argmax(1), w), w),
    "as inputs": lambda x, w: x + F.linear(w, x).sum(1),
}


class Custom(nn.Module):
    def __init__(self, use, name, shape):
        super().__init__()
        self.use, self.name, self.head = use, name, nn.Linear(12, 8)
        setattr(self, name, nn.Parameter(torch.randn(shape) / 4))

    def forward(self, inputs):
        return self.head(self.use(inputs, getattr(self, self.name)).tanh())


def build(use, name="weight", stacked=False):
    return Net(lambda: Custom(use, name, (2, 12, 12) if stacked else (12, 12)))


@pytest.mark.parametrize("name", ["weight", "anything"])
@pytest.mark.parametrize("kind", MAPS)
def test_two_of_four_runs_along_the_inputs(kind, name):
    use, axis = MAPS[kind]
    model = fit(PDPCallback(pattern="2:4"), model=build(use, name, "experts" in kind), max_steps=8)
    groups = getattr(model.net, name).movedim(axis, -1).reshape(-1, 4)
    assert ((groups == 0).sum(1) == 2).all()
    assert not model.net._forward_hooks


@pytest.mark.parametrize("kind", ["matmul", "experts in a loop", "experts in a batch"])
def test_blocks_at_one_stroke(kind):
    use, axis = MAPS[kind]
    callback = PDPCallback(0.5, pattern="2x4", allocation="uniform", warmup=0, ramp=0)
    weight = fit(callback, model=build(use, stacked=axis > 0), max_steps=4).net.weight
    assert (weight == 0).sum() == weight.numel() / 2
    assert has_pattern(weight.movedim(axis, -1).reshape(-1, 12), "2x4")


@pytest.mark.filterwarnings("ignore:.*stay dense")
@pytest.mark.parametrize("kind", OTHERS)
def test_other_uses_stay_dense(kind):
    model = fit(PDPCallback(0.75), model=build(OTHERS[kind]), max_steps=8)
    assert zeros(model) == zeros(model.net.head) == 72


def test_a_compiled_module_is_judged_by_its_weights_name():
    model = build(F.linear)
    model.net = torch.compile(model.net, backend="eager", fullgraph=True)
    assert zeros(fit(PDPCallback(0.75), model=model, max_steps=8)) == 180


def test_what_was_seen_is_kept_in_checkpoints():
    def run(*others, **options):
        model = build(MAPS["matmul"][0], "anything")
        return fit(PDPCallback(pattern="2:4"), *others, model=model, max_epochs=2, **options)

    whole = run(ModelCheckpoint(".", "{step}", save_top_k=-1))
    assert_same(run(ckpt_path="step=8.ckpt"), whole)


def test_a_checkpoint_of_format_1_goes_on_with_the_layers_that_it_had():
    saver = ModelCheckpoint(".", "{step}", save_top_k=-1)
    fit(PDPCallback(0.75, exclude="net.weight"), saver, model=build(F.linear), max_epochs=2)
    state = pruning_state(checkpoint := load("step=8.ckpt"))
    state["version"], state["settings"]["exclude"] = 1, []
    del state["layer_set"], state["left_out"]
    torch.save(checkpoint, "old.ckpt")
    model = fit(PDPCallback(0.75), model=build(F.linear), max_epochs=2, ckpt_path="old.ckpt")
    assert zeros(model) == zeros(model.net.head) == 72


def test_a_lazy_layer_of_another_library():
    class Lazy(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.head = nn.UninitializedParameter(), nn.Linear(12, 8)
            self.register_forward_pre_hook(self.materialize)

        def materialize(self, module, inputs):
            if nn.parameter.is_lazy(self.weight):
                self.weight.materialize((12, inputs[0].shape[1]))
                nn.init.normal_(self.weight)

        def forward(self, inputs):
            return self.head(F.linear(inputs, self.weight))

    assert zeros(fit(PDPCallback(0.75), model=Net(Lazy), max_steps=8)) == 180
