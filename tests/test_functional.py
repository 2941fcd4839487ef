import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pdp_lightning import hard_mask, soft_mask, threshold
from tests.support.reference import lowest

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("tau", [1e-6, 1e-3, 1.0])
def test_soft_mask_is_a_two_way_softmax(tau):
    weight = randn(2000) * 0.1
    pair = torch.stack([weight.double() ** 2, torch.full((2000,), 0.0625**2).double()])
    expected = torch.softmax(pair / tau, 0)[0]
    torch.testing.assert_close(soft_mask(weight.double(), 0.0625, tau), expected)
    torch.testing.assert_close(soft_mask(weight, 0.0625, tau), expected.float(), atol=1e-4, rtol=0)


def test_gradient_has_the_closed_form_and_treats_the_threshold_as_constant():
    weight = randn(500).double().requires_grad_()
    t, tau = weight.abs().mean(), 0.05
    mask = soft_mask(weight, t, tau)
    (mask * weight).sum().backward()
    torch.testing.assert_close(weight.grad, mask + 2 * weight**2 / tau * mask * (1 - mask))


@given(
    size=st.integers(1, 300),
    levels=st.sampled_from([0, 1, 3, 1000]),
    sparsity=st.floats(0, 0.999),
    dtype=st.sampled_from(DTYPES),
    seed=st.integers(0, 99),
)
def test_count_is_exact_under_ties(size, levels, sparsity, dtype, seed):
    weight = (randn(size, seed=seed) * levels).round().to(dtype)
    count = min(round(sparsity * size), size - 1)
    [keep], middle = lowest([weight.abs().double()], count)
    assert torch.equal(hard_mask(weight, sparsity), keep)
    assert threshold(weight, sparsity) == middle


@pytest.mark.parametrize("dtype", DTYPES)
def test_large_tensor_matches_a_sort(dtype, accelerator):
    weight = randn(700, 1000).to(accelerator, dtype).T
    wide = weight.abs().to(torch.promote_types(dtype, torch.float32))
    [keep], middle = lowest([wide], 630_000)
    assert threshold(weight, 0.9).item() == middle
    assert torch.equal(hard_mask(weight, 0.9), keep)


def test_more_weights_than_float32_can_count():
    weight = randn(2**24 + 11)
    keep = hard_mask(weight, 0.7)
    assert int((~keep).sum()) == round(0.7 * (2**24 + 11))
    assert weight[~keep].abs().max() <= weight[keep].abs().min()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: threshold(torch.ones(4), 90), "write 0.9"),
        (lambda: threshold(torch.ones(0), 0.5), "floating-point"),
        (lambda: threshold(torch.full((4,), torch.nan), 0.5), "NaN"),
        (lambda: hard_mask(torch.arange(4), 0.5), "floating-point"),
        (lambda: soft_mask(torch.ones(4), 0.5, tau=0), "tau must be a positive"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, FloatingPointError), match=message):
        call()
