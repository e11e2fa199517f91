"""`fb.matmul`, against torch and against converted linear layers."""

from functools import partial

import pytest
import torch
from torch import nn

import fewbits as fb
from support import assert_same_bits

ZERO = {"step": 0}


def products(multiply, x, w):
    x, w = x.clone().requires_grad_(), w.clone().requires_grad_()
    y = multiply(x, w)
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(1)))
    return y.detach(), x.grad, w.grad


@pytest.mark.parametrize("rows", [(), (5,), (0,), (3, 5), (1, 5), (2, 3, 5), (2, 1, 0)])
@pytest.mark.parametrize("batch", [(), (1,), (3,), (2, 1), (2, 3), (4, 1, 3), (0, 1, 1)])
def test_shapes_and_gradients_are_torchs(rows, batch):
    x, w = torch.randn(*rows, 8), torch.randn(*batch, 6, 8)
    ours = products(lambda x, w: fb.matmul(x, w, "unquantized"), x, w)
    torch.testing.assert_close(ours, products(lambda x, w: x @ w.mT, x, w))


def test_one_matrix_gives_a_converted_layers_bits():
    x, w = torch.randn(2, 9, 32), torch.randn(16, 32)
    layer = fb.convert(nn.Linear(32, 16, bias=False), "tetrajet-v2", seed=3)
    expected = products(lambda x, w: torch.func.functional_call(layer, {"weight": w}, x), x, w)
    for pair in zip(products(lambda x, w: fb.matmul(x, w, "tetrajet-v2", seed=3, step=0), x, w), expected, strict=True):
        assert_same_bits(*pair)


def test_a_step_gives_a_converted_layers_later_bits():
    x, w = torch.randn(32, 32), torch.randn(16, 32)
    layer = fb.convert(nn.Linear(32, 16, bias=False), "nvidia-nvfp4", seed=3)
    for step in range(3):
        expected = products(lambda x, w: torch.func.functional_call(layer, {"weight": w}, x), x, w)
        ours = products(partial(fb.matmul, recipe="nvidia-nvfp4", seed=3, step=step), x, w)
        for pair in zip(ours, expected, strict=True):
            assert_same_bits(*pair)


def test_a_step_renews_the_draws_and_keeps_fixed_signs():
    x, w = torch.randn(32, 32), torch.randn(16, 32)

    def same_wgrad(recipe, **other):
        first, second = (products(partial(fb.matmul, recipe=recipe, **each), x, w)[2] for each in (ZERO, ZERO | other))
        return torch.equal(first, second)

    signs_alone = "nvidia-nvfp4 wgrad_dy.rounding=nearest"
    assert same_wgrad(signs_alone, step=7)
    assert not same_wgrad(signs_alone, seed=7)
    assert not same_wgrad(f"{signs_alone} wgrad.signs=fresh", step=7)
    assert not same_wgrad("nvidia-nvfp4", step=7)


def test_torchs_tf32_switch_coarsens_nothing():
    x, w = torch.randn(64, 256), torch.randn(128, 256)
    expected = products(partial(fb.matmul, recipe="fp8-row *.accumulator=exact"), x, w)
    torch.set_float32_matmul_precision("medium")
    try:
        ours = products(partial(fb.matmul, recipe="fp8-row"), x, w)
    finally:
        torch.set_float32_matmul_precision("highest")
    for pair in zip(ours, expected, strict=True):
        assert_same_bits(*pair)


def test_each_matrix_has_its_own_scales_and_takes_all_its_rows():
    x, w = torch.randn(2, 3, 9, 32), torch.randn(3, 16, 32) * torch.tensor([1, 1e-3, 70]).view(3, 1, 1)
    recipe = "unquantized *.scheme=nvfp4 *.accumulator=exact"
    looped = products(lambda x, w: torch.stack([fb.matmul(x[:, n], w[n], recipe) for n in range(3)], 1), x, w)
    for pair in zip(products(lambda x, w: fb.matmul(x, w, recipe), x, w), looped, strict=True):
        assert_same_bits(*pair)


def test_matrices_and_seeds_draw_separately():
    x, w = torch.randn(9, 32), torch.randn(16, 32).expand(2, 16, 32)
    results = [y for seed in (0, 1, 0) for y in fb.matmul(x, w, "mxfp8 fprop_*.rounding=stochastic", seed, 0)]
    assert len({y.numpy().tobytes() for y in results}) == 4


def test_dtypes_and_bad_arguments():
    x = torch.randn(4, 32)
    assert fb.matmul(x.bfloat16(), x, "mxfp8").dtype == torch.bfloat16
    with pytest.raises(ValueError, match=r"\[4, 32\].*\[32, 4\].*pass b.mT"):
        fb.matmul(x, x.T, "mxfp8")
    with pytest.raises(TypeError, match="w must be a floating-point tensor"):
        fb.matmul(x, x.long(), "mxfp8")
    with pytest.raises(TypeError, match="seed"):
        fb.matmul(x, x, "mxfp8", seed=0.5)
    with pytest.raises(TypeError, match="step"):
        fb.matmul(x, x, "mxfp8", step=0.5)
