"""Deployment schemes against compressed-tensors, and the other names that `get_recipe` takes."""

import pytest
import torch
from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

import fewbits as fb
from fewbits.specs.deployments import DEPLOYMENTS
from fewbits.specs.recipes import deployment_of, named_recipes
from support import assert_same_bits

PRESETS = {name: row for name, row in DEPLOYMENTS.items() if not row.stored}
OPERANDS = [(name, "weights") for name in PRESETS]
OPERANDS += [(name, "inputs") for name, row in PRESETS.items() if row.inputs]


def their_arguments(name, operand):
    preset = preset_name_to_scheme(DEPLOYMENTS[name].llm_compressor, ["Linear"])
    return preset.weights if operand == "weights" else preset.input_activations


def theirs(x, arguments):
    """Their fake quantization, with the blocks that their own preset gives."""
    rows, columns = arguments.block_structure or (1, arguments.group_size or x.shape[1])
    blocks = x.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    global_scale = generate_gparam(x.min(), x.max()) if arguments.strategy == "tensor_group" else None
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, global_scale)
    return fake_quantize(x, scales, zeros, arguments, global_scale)


def both(name, operand, dtype=torch.float32):
    x = (torch.randn(256, 512) * torch.logspace(-1, 1, 256)[:, None]).to(dtype)
    ours = fb.fake_quantize(x, getattr(DEPLOYMENTS[name], operand))
    return x.float(), ours, theirs(x, their_arguments(name, operand)).float()


@pytest.mark.parametrize(("name", "operand"), OPERANDS)
def test_in_float32_only_ties_differ_from_compressed_tensors(name, operand):
    x, ours, expected = both(name, operand)
    if "mx" in name:
        assert torch.equal(ours, expected)
    differ = ~torch.isclose(ours, expected, rtol=1e-6, atol=0)
    # Where they differ, x lies halfway between the two.
    torch.testing.assert_close((ours + expected)[differ] / 2, x[differ], rtol=1e-6, atol=0)
    assert differ.float().mean() < (0.005 if name in ("w4a16", "w8a8") else 1e-4)


@pytest.mark.parametrize(("name", "operand"), OPERANDS)
def test_their_bf16_arithmetic_adds_what_the_manual_says(name, operand):
    x, ours, expected = both(name, operand, torch.bfloat16)
    ratio = (expected - x).norm() / (ours - x).norm()
    added = {"w8a8": 0.09, "fp8-dynamic": 0.01, "ct-fp8-block": 0.01}.get(name, 0)
    assert ratio == pytest.approx(1 + added, abs=0.005)


@pytest.mark.parametrize("name", PRESETS)
def test_a_deployment_is_a_recipe_under_its_name_in_either_case(name):
    row = DEPLOYMENTS[name]
    assert (row.inputs is None) == (their_arguments(name, "inputs") is None)
    assert name.removeprefix("ct-") == row.llm_compressor.lower().replace("_", "-")
    assert deployment_of(name.upper().replace("-", "_")) is row
    x = torch.randn(5, 256)
    layer = fb.convert(torch.nn.Linear(256, 130, bias=False), name)
    seen = fb.fake_quantize(x, row.inputs) if row.inputs else x
    assert_same_bits(layer(x).detach(), seen @ fb.fake_quantize(layer.weight, row.weights).T)


def test_deepgemm_rounds_a_block_fp8_checkpoint_a_second_time():
    def with_powers_of_two(values, rows):
        blocks = values.unflatten(1, (-1, 128)).unflatten(0, (-1, rows))
        scales = (blocks.abs().amax((1, 3), keepdim=True) / 448).log2().ceil().exp2()
        return ((blocks / scales).to(torch.float8_e4m3fn).float() * scales).view_as(values)

    name = "ct-fp8-block-deepgemm"
    layer = fb.convert(torch.nn.Linear(256, 256, bias=False), name)
    torch.nn.init.normal_(layer.weight)
    weight = layer.weight.detach()
    stored = fb.fake_quantize(weight, DEPLOYMENTS["ct-fp8-block"].weights)
    served = with_powers_of_two(stored, 128)
    x = torch.randn(5, 256)
    assert_same_bits(layer(x).detach(), with_powers_of_two(x, 1) @ served.T)
    assert (served - weight).norm() > 1.3 * (stored - weight).norm()
    assert deployment_of(name) is DEPLOYMENTS[name]


def test_the_edges_at_which_compressed_tensors_differs():
    x = torch.tensor([448.0, 2.0**-9]).repeat(1, 16)
    assert fb.fake_quantize(x, DEPLOYMENTS["ct-mxfp8"].weights)[0, :2].tolist() == [448, 2.0**-9]
    assert theirs(x, their_arguments("ct-mxfp8", "weights"))[0, :2].tolist() == [448, 0]
    x = torch.full((1, 128), -7.5)
    assert fb.fake_quantize(x, DEPLOYMENTS["w4a16"].weights)[0, 0] == -7
    assert theirs(x, their_arguments("w4a16", "weights"))[0, 0] == -8
    with pytest.raises(ValueError, match="divis"):
        fake_quantize(torch.ones(1, 576), torch.ones(1, 5), torch.zeros(1, 5), their_arguments("w4a16", "weights"))


def test_bits_per_weight():
    bits = {name: DEPLOYMENTS[name].bits_per_weight for name in ("nvfp4", "mxfp4a16", "w4a16", "w8a8", "ct-fp8-block")}
    assert bits == {"nvfp4": 4.5, "mxfp4a16": 4.25, "w4a16": 4.125, "w8a8": 8, "ct-fp8-block": 8 + 1 / 1024}


def test_released_names_keep_their_meaning():
    for name in fb.SCHEMES.keys() - fb.RECIPES.keys():
        spelled = fb.get_recipe(f"unquantized fprop_*.scheme={name}")
        assert all(fb.get_recipe(name).settings(gemm) == spelled.settings(gemm) for gemm in ("fprop", "dgrad", "wgrad"))
    assert fb.get_recipe("MXFP8") == fb.RECIPES["mxfp8"]
    assert fb.get_recipe("mxfp4-ceil").fprop_w == fb.RECIPES["tetrajet"].fprop_w
    assert fb.get_recipe("nvfp4-2d").dgrad_w == fb.RECIPES["nvidia-nvfp4"].dgrad_w
    assert deployment_of("fp8-block") is deployment_of("mxfp4") is deployment_of("nvfp4 fprop.rotation=16") is None
    assert deployment_of("deepseek-fp8").name == "ct-fp8-block"


def test_every_recipes_name_reads_back():
    for name in named_recipes():
        recipe = fb.get_recipe(f"{name} fprop.rotation=16")
        assert fb.get_recipe(recipe.name) == recipe


def test_a_scheme_that_a_user_adds_is_a_recipe(monkeypatch):
    monkeypatch.setitem(fb.SCHEMES, "mine", fb.Scheme("mine", "e3m2", "fp32", (1, 8)))
    assert fb.get_recipe("mine").fprop_x.scheme.block == (1, 8)


@pytest.mark.parametrize(
    ("name", "choices"),
    [
        ("FP8", "fp8-row.*fp8-dynamic, ct-fp8-block"),
        ("int4 fprop_x.scheme=none", "nvint4.*mxint4, w4a16"),
        ("fp4", "nvfp4a16"),
    ],
)
def test_an_ambiguous_name_lists_the_choices(name, choices):
    with pytest.raises(ValueError, match=f"could mean several schemes.*{choices}"):
        fb.get_recipe(name)
