"""Each method on a bare tensor, against its formula and autograd."""

from dataclasses import dataclass

import pytest
import torch

from pdp_lightning import PDP, Cut, Method, RectifiedPDP, Step, threshold
from pdp_lightning._methods.schedule import Plan
from pdp_lightning.baselines import SRSTE, STR, Feather, Magnitude
from tests.support.training import assert_same

W, GRAD = torch.randn(2, 200, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
T = threshold(W, 0.7)
KEEP = W.abs() > T


def gradient(method, cut):
    return method.gradient(W, GRAD, method.soft_mask(cut), cut)


@dataclass
class ByAutograd(Method):
    def soft_mask(self, cut):
        return torch.sigmoid((cut.score**2 - cut.threshold**2) / 0.2)


@pytest.mark.parametrize(
    ("method", "cooled", "tau"),
    [
        (PDP.published(0.7, tau=0.05), 1, 0.05),
        (PDP(0.7, temperature=0.4, final_temperature=0.004), 0, 0.4 * T**2),
        (PDP(0.7, temperature=0.4, final_temperature=0.004), 0.5, 0.04 * T**2),
        (PDP(0.7, score="magnitude", final_temperature=0.004), 1, 0.004 * T**2),
        (ByAutograd(0.7), 0, 0.2),
    ],
)
def test_the_mask_and_its_true_gradient(method, cooled, tau):
    weight, cut = W.clone().requires_grad_(), Cut(W, T, cooled)
    pair = torch.stack([weight**2, (T**2).expand_as(W)])
    (expected := weight * torch.softmax(pair / tau, 0)[0]).backward(GRAD)
    assert_same(method.effective(W, cut), expected.detach(), 1e-12)
    assert_same(gradient(method, cut), weight.grad, 1e-10)
    assert_same(method.delivered(W, cut), W * KEEP)


RECTIFIED = torch.sigmoid((W**2 - T**2) / (0.3 * T**2))


@pytest.mark.parametrize(
    ("method", "shown", "grad"),
    [
        (PDP(0.7), W * KEEP, GRAD * KEEP),
        (Magnitude(0.7), W * KEEP, GRAD * KEEP),
        (SRSTE(0.7, decay=0.1), W * KEEP, GRAD + 0.1 * W * ~KEEP),
        (STR(0.7), W.sign() * (W.abs() - T).relu(), GRAD * KEEP),
        (Feather(0.7), W.sign() * (W.abs() ** 3 - T**3).relu() ** (1 / 3), GRAD),
        (RectifiedPDP(0.7), W * (2 * RECTIFIED - 1).relu(), GRAD * (1 + RECTIFIED) / 2),
    ],
    ids=lambda value: getattr(value, "name", None) or "",
)
def test_what_trains_on_the_weights_it_delivers(method, shown, grad):
    cut, before = Cut(W, T, cooled=1), (W.clone(), GRAD.clone())
    assert_same(method.effective(W, cut), shown, 1e-12)
    assert_same(method.delivered(W, cut), shown, 1e-12)
    assert_same(gradient(method, cut), grad, 1e-12)
    assert_same((W, GRAD), before)


def observed(method, plan, positions, grad, mask):
    statistics = {k: torch.full_like(W, v) for k, v in method.statistics("", W.shape).items()}
    optimizer = torch.optim.SGD([W], lr=0.01)
    for position in positions:
        if method.observes(position, plan):
            rms = (now := grad(position)).square().mean().sqrt()
            setting = lambda name: W.new_tensor(optimizer.defaults.get(name, 0))  # noqa: E731
            step = Step(position, plan, optimizer, setting, rms, lambda: mask)
            method.observe(W, now, statistics, step)
    return method.importance(W, statistics)


def test_sensitivity_is_sampled_in_a_long_run_and_frozen_halfway_through_annealing():
    method, plan = Magnitude(0.7, score="sensitivity"), Plan(0, 2000, 4000)
    sampled = [n for n in range(4000) if method.observes(n, plan)]
    assert [n // 4 for n in sampled] == list(range(750))
    assert min(sum(n % 4 == place for n in sampled) for place in range(4)) > 150


def test_sensitivity_forgets_with_a_memory_of_a_hundred_steps():
    method, plan = Magnitude(0.7, score="sensitivity"), Plan(0, 2000, 4000)
    old, new = (g**2 / g.square().mean() + 1e-4 for g in (GRAD, GRAD.flip(0)))
    scores = observed(method, plan, range(2100), lambda n: GRAD if n < 2000 else GRAD.flip(0), KEEP)
    left = (1 - 4 / 100) ** 25
    assert_same(scores, W * (left * old + (1 - left) * new) ** 0.25, 1e-6)


def test_a_pruned_weight_that_the_loss_keeps_asking_for_rises_and_is_forgotten_in_the_end():
    plan, grad = Plan(0, 100, 200), lambda position: -W.sign()
    scores = observed(PDP(0.7), plan, range(100), grad, KEEP.double())
    rise = 0.01 * sum((1 - 1 / 50) ** age for age in range(1, 101))
    assert_same(scores, W + rise * W.sign() * ~KEEP, 1e-4)
    assert_same(observed(PDP(0.7), plan, range(200), grad, KEEP.double()), W, 1e-4)


@pytest.mark.parametrize(("sparsity", "hot"), [(0.5, 1), (0.9, 1), (0.95, 0.71), (0.999, 0.1)])
def test_the_default_temperature_falls_beyond_90_percent(sparsity, hot):
    method = PDP(sparsity).resolved()
    assert (method.temperature, method.final_temperature) == pytest.approx((hot, hot / 20))
