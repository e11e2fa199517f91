"""One source of error, alone or multiplied by a dose."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch

import fewbits as fb
from fewbits.studies.jobs import job_key
from fewbits.studies.language.scoring import Scorer
from fewbits.studies.language.studied_model import open_model
from fewbits.studies.statistics import estimate
from pinned import linear_layer, training_step, values
from support import InProcess, assert_same_bits

TEXT = b"pack my box with five dozen liquor jugs. " * 900
FP8 = fb.get_recipe("unquantized *.scheme=fp8-row *.target=14 *.accumulator=exact")
FP16 = FP8.changed("*.accumulator=hopper-wgmma-fp16")


def two_steps(recipe):
    layer = fb.convert(linear_layer(), recipe, seed=3)
    return [*training_step(layer), *training_step(layer)]


@pytest.mark.parametrize(
    ("recipe", "against"),
    [
        *((f"{kind}-{arm}", f"{kind}-same-axis") for kind in ("nvfp4", "mxfp4") for arm in ("1d", "requant-sr")),
        ("tetrajet-v2", "quartet-2"),
    ],
)
def test_doses_0_and_1_are_the_existing_arms(recipe, against):
    for dose, existing in ((0, against), (1, recipe)):
        for ours, theirs in zip(two_steps(fb.dosed(recipe, against, dose)), two_steps(existing), strict=True):
            assert_same_bits(ours, theirs)


def test_a_dose_moves_only_the_backward_weight():
    one_d = fb.get_recipe("unquantized *_w.scheme=nvfp4 dgrad_w.source=requantized")
    matched = one_d.changed("dgrad_w.source=original dgrad_w.block=16x1")
    forward = fb.fake_quantize(linear_layer().weight, "nvfp4")
    backward = forward + 4 * (fb.fake_quantize(forward.T, "nvfp4").T - forward)
    (y, dx, dw, *_), plain = two_steps(fb.dosed(one_d, matched, 4)), two_steps(one_d)
    torch.testing.assert_close(dx, values(40, 24, seed=5) @ backward)
    assert torch.equal(y, plain[0])
    assert torch.equal(dw, plain[2])


def test_an_error_alone_joins_the_unquantized_product_in_each_gemm():
    x, w, dy = values(40, 48, seed=4), linear_layer().weight.detach(), values(40, 24, seed=5)
    results = two_steps(fb.dosed(FP16, FP8, 3, alone=True))
    for result, (a, b) in zip(results[:3], ((x, w), (dy, w.T), (dy.T, x.T)), strict=True):
        left, right = (fb.quantize(each, "fp8-row", target=14) for each in (a, b))
        error = fb.gemm(left, right, "hopper-wgmma-fp16") - fb.gemm(left, right, "exact")
        assert error.any()
        assert_same_bits(result, a @ b.T + 3 * error)


def test_a_dosed_recipe_is_data_with_a_key_of_its_own():
    recipes = [FP16, fb.dosed(FP16, FP8), fb.dosed(FP16, FP8, 2), fb.dosed(FP16, FP8, alone=True)]
    recipes.append(fb.dosed(FP16, "mxfp8"))
    assert len(set(map(job_key, recipes))) == len(recipes)
    assert pickle.loads(pickle.dumps(recipes)) == recipes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((FP16, FP8, math.nan), "finite number"),
        ((FP16, FP8, "4"), "finite number"),
        ((fb.dosed(FP16, FP8), FP8), "has a dose already"),
        ((FP16, fb.dosed(FP16, FP8)), "against a plain recipe"),
        ((FP16, "microscaling *.accumulator=ada-mma-fp32"), "cannot multiply"),
    ],
)
def test_bad_doses_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        fb.convert(linear_layer(), fb.dosed(*arguments))


def fitted_loss(recipe, w, target):
    """Least squares for a layer's input, by gradient descent through the recipe's backward pass."""
    layer = torch.nn.Linear(*w.T.shape, bias=False).requires_grad_(False)
    layer.weight.data, x = w, torch.zeros(len(target), w.shape[1], requires_grad=True)
    fb.convert(layer, recipe)
    for _ in range(12):
        loss = (layer(x) - target).double().square().sum() / 2
        x.data -= torch.autograd.grad(loss, x)[0] / len(w)
    return loss.item()


@pytest.mark.parametrize(("blocks", "planted"), [("1x16", True), ("16x16", False)])
def test_the_method_recovers_a_planted_cost_and_finds_none_where_there_is_none(blocks, planted):
    """A mismatch Δ shifts the solution until Δᵀr balances the gradient, at a cost that algebra gives."""
    recipe = fb.get_recipe(f"unquantized *_w.scheme=nvfp4 *_w.block={blocks}")
    matched = fb.get_recipe(f"unquantized fprop_w.scheme=nvfp4 fprop_w.block={blocks} dgrad_w.source=requantized")
    rows, truths = [], []
    for _ in range(8):
        w, target = torch.randn(2048, 16), torch.randn(16, 2048)
        forward = fb.fake_quantize(w, recipe.fprop_w.scheme).double()
        mismatch = fb.fake_quantize(w.T, recipe.dgrad_w.scheme).T - forward
        push = (target.double() - target.double() @ forward @ forward.pinverse()) @ mismatch
        truths.append((push @ (forward.T @ forward).inverse() * push).sum().item() / 2)
        # Seed noise as large as the planted cost, which hides it from a direct comparison of one pair.
        losses = {dose: fitted_loss(fb.dosed(recipe, matched, dose), w, target) for dose in (0, 4)}
        rows.append({dose: loss + 2 * torch.randn(()).item() for dose, loss in losses.items()})
    losses = pd.DataFrame(rows)
    found = estimate((losses[4] - losses[0]) / 16)
    # Δ also shrinks the weight by 0.9%, which the λ² law leaves out: at dose 4 that overstates the cost by 8%.
    assert found.low < np.mean(truths) / (1 - 4 * 0.009) ** 2 < found.high
    assert found.high - found.low < 0.8
    assert (found.low > 0, np.mean(truths) > 1.5) == (planted, planted)


def test_an_error_alone_costs_a_model_its_square_and_no_error_costs_nothing():
    scorer = Scorer(open_model("synthetic"), 16, InProcess())
    sequences = scorer.sequences("text", TEXT.decode(), 64, seed=0)
    recipes = {dose: fb.dosed(FP16, FP8, dose, alone=True) for dose in (1, 8)} | {0: fb.dosed(FP8, FP8, alone=True)}
    kl = scorer.score({dose: scorer.arm(each, sequences) for dose, each in recipes.items()})[0].groupby("arm").kl.mean()
    assert kl[0] == 0 < kl[1]
    assert kl[8] / kl[1] == pytest.approx(64, rel=0.15)
