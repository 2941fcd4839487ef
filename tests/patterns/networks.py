"""Small networks that take the 12 inputs of `loader`, and checks that share no code with ours."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from pdp_lightning import Method, Pruner


def even():
    """Every matrix takes 2:4, and all but the head take 4x4."""
    return nn.Sequential(
        nn.Linear(12, 24),
        nn.BatchNorm1d(24),
        nn.Tanh(),
        nn.Linear(24, 16),
        nn.Tanh(),
        nn.Linear(16, 5),
    )


def conv_bn(inputs, outputs, groups=1):
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, groups=groups)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Tangle(nn.Module):
    """A residual sum, a concatenation, a depthwise and a transposed convolution, and a flatten."""

    def __init__(self):
        super().__init__()
        self.stem, self.inner, self.back = conv_bn(3, 8), conv_bn(8, 12), conv_bn(12, 8)
        self.side, self.depthwise = conv_bn(8, 4), conv_bn(12, 12, groups=12)
        self.up, self.slope = nn.ConvTranspose2d(12, 8, 2), nn.PReLU(8)
        self.hidden, self.head = nn.Linear(72, 16), nn.Linear(16, 5)

    def forward(self, inputs):
        stem = self.stem(inputs.view(-1, 3, 2, 2))
        joined = torch.cat([stem + self.back(self.inner(stem)), self.side(stem)], 1)
        wide = self.slope(self.up(self.depthwise(joined)))
        return self.head(F.gelu(self.hidden(wide.flatten(1))))


class Between(nn.Module):
    """The channels of `first` are plain. Those of `second` go through `middle`."""

    def __init__(self, middle):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(12, 16), nn.Linear(16, 8), nn.Linear(8, 5)
        self.middle = middle

    def forward(self, inputs):
        return self.head(self.middle(self.second(self.first(inputs).relu())))


def dead(weight, axis=0):
    return [n for n, channel in enumerate(weight.unbind(axis)) if not channel.any()]


def groups(weight, length, axis=1):
    """A row for each run of `length` inputs."""
    return weight.movedim(axis, -1).reshape(-1, length)


def tiles(weight, height, width):
    """A row for each tile, in the order of their first entries."""
    return weight.unfold(0, height, height).unfold(1, width, width).reshape(-1, height * width)


def assert_at_target(state, pattern):
    """For `even`, with half of everything pruned."""
    state = state.state_dict() if isinstance(state, nn.Module) else state
    first, second, head = (state[f"net.{n}.weight"].cpu() for n in (0, 3, 5))
    if pattern == "2:4":
        assert all((groups(w != 0, 4).sum(1) == 2).all() for w in (first, second, head))
        return
    assert head.all()
    if pattern == "4x4":
        kept = torch.cat([tiles(w != 0, 4, 4).sum(1) for w in (first, second)])
        assert sorted(kept.tolist()) == [0] * 21 + [16] * 21
        return
    assert [int((w == 0).sum()) for w in (first, second)] == [12 * 12, 8 * 24]
    assert (len(dead(first)), len(dead(second))) == (12, 8)
    for name in ("0.bias", "1.weight", "1.bias"):
        assert set(dead(first)) <= set(dead(state[f"net.{name}"]))
    assert dead(state["net.1.weight"]) == dead(first)
    assert dead(state["net.3.bias"]) == dead(second)


@torch.no_grad()
def operations(model, inputs):
    # torch's counter does not see a CPU's fused attention.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(**inputs) if isinstance(inputs, dict) else model(inputs)
    return counter.get_total_flops()


def at_one_stroke(model, inputs, **options):
    """Magnitude pruning of the weights as they are."""
    method = Method(warmup=0, ramp=0, **options)
    Pruner(model, torch.optim.SGD(model.parameters()), method, 1, example_input=inputs).finish()
    return model.eval()


def randomized(model):
    """With biases and norms that are not the zeros and ones which hide mistakes."""
    for param in model.parameters():
        if param.ndim == 1:
            nn.init.normal_(param, 0.5, 0.2)
    return model


def in_vit(name, earlier_name):
    """transformers has renamed its layers."""
    from transformers.models.vit import modeling_vit

    return name if hasattr(modeling_vit, "ViTMLP") else earlier_name
