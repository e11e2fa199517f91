"""A user's function as an operand's quantizer."""

import pickle
from dataclasses import replace
from functools import partial

import cloudpickle
import pytest
import torch
from torch import nn

import fewbits as fb
from support import assert_same_bits


def two_steps(recipe):
    torch.manual_seed(1)
    model = fb.convert(nn.Sequential(nn.Linear(64, 48), nn.Linear(48, 32)), recipe, seed=3)
    x = torch.randn(96, 64, requires_grad=True)
    for _ in range(2):
        y = model(x)
        y.square().sum().backward()
    return torch.cat([each.flatten() for each in (y.detach(), x.grad, model[0].weight.grad, model[0].weight.data)])


def nearest(x):
    return fb.fake_quantize(x, "nvfp4")


def stochastic(x, seed):
    return fb.fake_quantize(x, "nvfp4", rounding="stochastic", seed=seed)


class Stochastic(nn.Module):
    def forward(self, x, seed):
        return stochastic(x, seed)


@pytest.mark.parametrize(
    "dy", [stochastic, Stochastic(), partial(fb.fake_quantize, scheme="nvfp4", rounding="stochastic")]
)
@pytest.mark.parametrize("name", ["nvfp4-1d", "nvfp4-requant fprop.rotation=16 *.accumulator=exact"])
def test_functions_that_do_what_the_schemes_do_give_their_bits(name, dy):
    recipe = fb.get_recipe(name).changed({"*.scheme": nearest, "*_dy.scheme": dy})
    assert_same_bits(two_steps(recipe), two_steps(name))


def test_a_function_may_view_and_overwrite_what_it_is_given():
    in_place = fb.get_recipe("unquantized").changed({"*.scheme": lambda x: x.view(-1).mul_(8).round_().view_as(x) / 8})
    copying = fb.get_recipe("unquantized").changed({"*.scheme": lambda x: (x * 8).round() / 8})
    assert_same_bits(two_steps(in_place), two_steps(copying))


def test_it_gets_float32_without_autocast_and_never_an_empty_tensor():
    seen = []

    def noting(x):
        seen.append((x.dtype, torch.is_autocast_enabled("cpu"), tuple(x.shape)))
        return x

    layer = fb.convert(nn.Linear(8, 4).bfloat16(), fb.get_recipe("unquantized").changed({"*.scheme": noting}))
    with torch.autocast("cpu"):
        layer(torch.ones(3, 8).bfloat16().requires_grad_()).sum().backward()
    assert seen == [(torch.float32, False, shape) for shape in [(3, 8), (4, 8), (3, 4), (8, 4), (4, 3), (8, 3)]]
    layer(torch.ones(0, 8).bfloat16())
    assert seen[6:] == [(torch.float32, False, (4, 8))]


@pytest.mark.parametrize("operand", ["fprop_w", "wgrad_dy"])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.T, r"returned shape \[\d+, \d+\]"),
        (lambda x: x[:1], "returned shape"),
        (lambda x: x.bfloat16(), "returned torch.bfloat16"),
        (lambda x: x.numpy(), "returned ndarray"),
        (lambda x: fb.quantize(x, "nvfp4"), "returned Quantized"),
        (lambda x: None, "returned NoneType"),
        (lambda x: x.view(7, -1), "raised this"),
    ],
)
def test_an_error_names_the_layer_and_the_operand(function, message, operand):
    model = nn.ModuleDict({"up": nn.Linear(8, 4)})
    fb.convert(model, fb.get_recipe("nvfp4-1d").changed({f"{operand}.scheme": function}))
    with pytest.raises((TypeError, ValueError, RuntimeError), match=f"quantizing {operand} of up, {message}"):
        model["up"](torch.ones(3, 8)).sum().backward()


def test_what_cannot_go_with_a_function_is_refused_before_it_runs():
    recipe = fb.get_recipe("deepseek-fp8").changed({"fprop_w.scheme": nearest})
    for changes, message in {
        "fprop.accumulator=hopper-wgmma-fp32": "gives fprop_w as plain values",
        "fprop_w.block=16x16": "nearest has no block",
        "fprop_w.scale=2": "chooses its own scales",
    }.items():
        with pytest.raises(ValueError, match=message):
            recipe.changed(changes)
    with pytest.raises(ValueError, match="plain values"):
        fb.convert(nn.Linear(4, 4), replace(recipe, fprop=fb.Product("hopper-wgmma-fp32")))
    with pytest.raises(ValueError, match="Only a linear layer's recipe"):
        fb.get_attention_recipe("unquantized").changed({"k.scheme": nearest})
    with pytest.warns(UserWarning, match="does its own rounding"):
        recipe.changed("fprop_w.rounding=stochastic")
    assert recipe.changed("wgrad.accumulator=hopper-wgmma-fp32").wgrad.accumulator.datapaths


def test_such_a_recipe_prints_and_can_be_sent_to_a_worker():
    def Coarse(x):
        return (x * 4).round() / 4

    recipe = fb.get_recipe("nvfp4-1d").changed({"*_w.scheme": Coarse, "wgrad_x.scheme": torch.round})
    assert recipe.name == "nvfp4-1d *_w.scheme=Coarse wgrad_x.scheme=round"
    assert "the function Coarse" in recipe._repr_html_()
    assert "scheme=<function Coarse>" in repr(recipe)
    assert "Coarse" in repr(fb.coverage(fb.convert(nn.Linear(4, 4), recipe)))
    assert_same_bits(two_steps(pickle.loads(cloudpickle.dumps(recipe))), two_steps(recipe))
