"""What makes a step cheap, checked by counting work and by the plain formulas. Nothing is timed."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pdp_lightning import PDPCallback
from pdp_lightning._engine import denormals
from pdp_lightning._engine.kernels import HostKernels, Kernels
from pdp_lightning._engine.layers import take_inventory
from pdp_lightning._engine.pruner import Pruner
from pdp_lightning._engine.schedule import Clock, Plan
from pdp_lightning._flips.recorder import Recorder
from pdp_lightning._patterns.scope import Scope
from pdp_lightning.baselines import MagnitudeCallback
from tests.support.reference import lowest
from tests.support.training import Net, assert_same, fit, loader


def start(callback, shapes, device="cpu", dtype=torch.float32, anneal_end=100):
    """The engine at its target, without a Trainer around it."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(*shape, bias=False) for shape in shapes)).to(device, dtype)
    for param in model.parameters():
        nn.init.normal_(param, std=0.05)
        param.grad = torch.ones_like(param)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    layers = take_inventory(model, None, []).candidates
    pattern = callback._settings.pattern
    scope = Scope.of_shapes(pattern, layers) if pattern else Scope(layers)
    clock, plan = Clock(None, None, 100), Plan(0, 0, anneal_end)
    pruner = Pruner(callback._settings, callback._make_method, scope, [optimizer], clock, plan)
    pruner.begin(0)
    return pruner, list(model.parameters())


def step(pruner):
    pruner.show_effective()
    pruner.backward(pruner.optimizers[0], pruner.blocks, 1.0)
    pruner.advance(pruner.position + 1)
    pruner.zeros()


@pytest.mark.usefixtures("any_kernels")
@pytest.mark.parametrize(("anneal_end", "temperature"), [(100, 0.3), (0, 0.001)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-3), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("with_zero", [False, True])
def test_pdp_in_low_precision_against_float64_autograd(
    anneal_end, temperature, dtype, tolerance, with_zero, accelerator
):
    shapes, temperature = [(100, 60), (7, 9), (30, 40)], max(temperature, torch.finfo(dtype).eps)
    pruner, params = start(PDPCallback(0.9), shapes, accelerator, dtype, anneal_end)
    if with_zero:
        pruner.blocks[0].weight[pruner.blocks[0].weight.abs().argmin()] = 0
    stored = [own["weight"].double().requires_grad_() for own in pruner.storage.tensors]
    _, t = lowest([w.abs() for w in stored], round(0.9 * 7263))
    pruner.show_effective()
    shown = [param.detach().double() for param in params]
    pruner.backward(pruner.optimizers[0], pruner.blocks, 1.0)
    for w, effective, param in zip(stored, shown, params, strict=True):
        pair = torch.stack([w**2, torch.full_like(w, t**2)]) / (temperature * t**2)
        (expected := w * pair.softmax(0)[0]).sum().backward()
        torch.testing.assert_close(effective, expected, rtol=tolerance, atol=1e-12)
        torch.testing.assert_close(param.grad.double(), w.grad, rtol=tolerance, atol=1e-4)


def test_thresholds_stay_exact_when_the_weights_jump(accelerator):
    pruner, params = start(PDPCallback(0.9), [(700, 900), (300, 200), (64, 64)], accelerator)
    for scale in (1, 1e4, 1e-6, 1):
        pruner.show_effective()
        pruner.backward(pruner.optimizers[0], pruner.blocks, 1.0)
        jumped = [nn.init.normal_(param, std=scale).detach().clone() for param in params]
        pruner.advance(pruner.position + 1)
        keep, t = lowest([w.abs().double() for w in jumped], round(0.9 * 694_096))
        assert pruner.thresholds.tolist() == [t] * 3
        assert_same([param != 0 for param in params], keep)


class Launches(TorchDispatchMode):
    """Counts operations that compute, and notes the largest tensor that one allocates."""

    def __init__(self):
        super().__init__()
        self.counts, self.largest = Counter(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not function.is_view:
            self.counts[function] += 1
        if not any(value.alias_info for value in function._schema.returns):
            sizes = [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
            self.largest = max([self.largest, *sizes])
        return result


class Transfers(TorchFunctionMode):
    """The sizes of the tensors that the host would have to wait for."""

    WAITS = frozenset(
        ["numpy", "tolist", "item", "nonzero", "__bool__", "__int__", "__float__", "__index__"]
    )

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in self.WAITS:
            self.sizes.append(args[0].numel())
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("allocation", ["global", "erk"])
def test_cuda_code_neither_launches_nor_waits_per_layer(
    method, allocation, use_kernels, accelerator
):
    use_kernels(Kernels, Kernels.block_size)
    measured = []
    for layers in (10, 100):
        pruner, _ = start(method(0.9, allocation=allocation), [(40, 50)] * layers, accelerator)
        step(pruner)
        with Launches() as launches, Transfers() as transfers:
            step(pruner)
        assert max(transfers.sizes) <= 2 * layers + 1
        assert torch.ops.aten._local_scalar_dense.default not in launches.counts
        measured.append((launches.counts.total(), len(transfers.sizes)))
    # Layers may differ in a value that blocks must then spread, which takes a few launches.
    assert measured[1][0] <= measured[0][0] + 30
    assert measured[0][1] == measured[1][1] <= 7


def test_recording_flips_on_cuda_waits_once_per_block(use_kernels, accelerator):
    use_kernels(Kernels, Kernels.block_size)
    pruner, _ = start(PDPCallback(0.9), [(40, 50)] * 100, accelerator)
    with Transfers() as unrecorded:
        step(pruner)
    Recorder(pruner.layers, None).attach(pruner)
    with Transfers() as recorded:
        step(pruner)
    assert len(recorded.sizes) == len(unrecorded.sizes) + len(pruner.blocks)


@pytest.mark.parametrize("kind", [HostKernels, Kernels])
def test_scratch_is_bounded_by_the_block_size(method, kind, use_kernels):
    use_kernels(kind, 1 << 16)
    pruner, _ = start(method(0.9), [(500, 700), (300, 300), (200, 100)])
    with Launches() as launches:
        step(pruner)
    assert 0 < launches.largest <= 1 << 16


def test_pdp_stores_one_copy_and_a_byte_per_weight(use_kernels):
    use_kernels(HostKernels, 1 << 12)
    pruner, _ = start(PDPCallback(0.9), [(500, 700), (300, 300)])
    owned = [x for own in pruner.storage.tensors for x in own.values()]
    owned += [x for block in pruner.blocks for x in (block.weight, block.keep)]
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in owned}
    assert sum(storages.values()) == (4 + 1) * 440_000


@pytest.mark.parametrize("callback", [PDPCallback, MagnitudeCallback])
def test_a_long_run_breeds_no_denormal_numbers(callback, monkeypatch):
    def adam(params):
        return torch.optim.AdamW(params, lr=0.01, weight_decay=10)

    def run():
        pruning = callback(0.8, warmup=5, ramp=10, **{"anneal": 10} if soft else {})
        model = fit(pruning, model=Net(optimizer=adam), data=loader(100), max_epochs=9)
        moments = [x for own in model.trainer.optimizers[0].state.values() for x in own.values()]
        tensors = [*moments, *pruning.stored_weights().values()]
        return sum(int(((x != 0) & (x.abs() < 1.1e-38)).sum()) for x in tensors if x.ndim == 2)

    soft = callback is PDPCallback
    assert run() == 0
    monkeypatch.setattr(denormals, "flush", lambda *args: None)
    assert run() > 100, "and with no process-wide flag, or these could not exist"
