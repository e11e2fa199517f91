import copy
import pickle

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

import fewbits as fb
from fewbits.ops.linear import Stream
from fewbits.specs.schemes import get_scheme
from support import assert_same_bits

Q = fb.fake_quantize
NVIDIAS = {"nvidia-nvfp4": "nvfp4-2d", "nvidia-nvfp4-1d": "nvfp4-1d", "nvidia-nvfp4-1d-requant": "nvfp4-requant"}


def three_products(layer, x, dy):
    x = x.clone().requires_grad_()
    y = layer(x)
    return y.detach(), *torch.autograd.grad(y, [x, layer.weight], dy)


def linear(w, recipe, seed=0):
    layer = nn.Linear(*w.T.shape, bias=False)
    layer.weight.data = w
    return fb.convert(layer, recipe, seed=seed)


def written_out(name, x, w, dy, stream):
    """The operand pairs of fprop, dgrad and wgrad, straight from each recipe's description."""

    def sr(tensor, operand, scheme, rounding="stochastic", **options):
        return Q(tensor.contiguous(), scheme, rounding=rounding, seed=stream.seed_for(operand), **options)

    def rotated(tensor, gemm, size, signs):
        return fb.hadamard(tensor, size, stream.sign_seed(gemm, fb.Product(signs=signs)), backend="torch")

    family, _, variant = NVIDIAS.get(name, name).partition("-")
    if family in ("nvfp4", "mxfp4"):
        scheme, side = ("nvfp4", 16) if family == "nvfp4" else (get_scheme("mxfp4", scale_rule="ceil"), 32)
        wq = Q(w, scheme, (side, side) if variant == "2d" else (1, side))
        backward = {"1d": Q(w.T, scheme), "requant": Q(wq.T, scheme), "requant-sr": sr(wq.T, "dgrad_w", scheme)}
        backward |= {"2d": wq.T, "same-axis": wq.T}
        wgrad = (
            sr(rotated(dy.T, "wgrad", side, "fixed"), "wgrad_dy", scheme),
            Q(rotated(x.T, "wgrad", side, "fixed"), scheme),
        )
        return (Q(x, scheme), wq), (sr(dy, "dgrad_dy", scheme), backward[variant]), wgrad
    if name == "deepseek-fp8":
        xq, wq = Q(x, "fp8-block"), Q(w, "fp8-block", (128, 128))
        return (xq, wq), (Q(dy, "fp8-block"), wq.T), (Q(dy.T, "fp8-block"), Q(xq.T, "fp8-block"))
    if name == "bf16":
        return [[each.bfloat16() for each in pair] for pair in ((x, w), (dy, w.T), (dy.T, x.T))]
    if name in ("microscaling", "mxfp8", "unquantized"):
        scheme, rule = ("mxfp8", "ceil") if name == "mxfp8" else ("mxfp4", "floor")
        pairs = (x, w), (dy, w.T), (dy.T, x.T)
        return pairs if name == "unquantized" else [[Q(each, scheme, None, rule) for each in pair] for pair in pairs]

    if name == "mosaic":
        xq, wq = (Q(each, "nvfp4", None, "four-over-six") for each in (x, w))
        return (xq, wq), *(
            (
                sr(rotated(gradient, gemm, 128, "fresh"), f"{gemm}_dy", "nvfp4", "ms-eden"),
                Q(rotated(other, gemm, 128, "fresh"), "nvfp4", None, "four-over-six"),
            )
            for gemm, gradient, other in (("dgrad", dy, wq.T), ("wgrad", dy.T, xq.T))
        )

    forward, backward, size = {
        "tetrajet": ({"scheme": "mxfp4", "scale_rule": "ceil"},) * 2 + (None,),
        "tetrajet-v2": ({"scheme": "nvfp4", "outer_block": (1, 128)},) * 2 + (16,),
        "quartet-2": (
            {"scheme": "nvfp4", "scale_rule": "four-over-six"},
            {"scheme": "nvfp4", "rounding": "ms-eden"},
            128,
        ),
    }[name]
    xq, wq = Q(x, **forward), Q(w, **forward)
    pairs = {"dgrad": {"dy": dy, "w": wq.T}, "wgrad": {"dy": dy.T, "x": xq.T}}
    return (xq, wq), *(
        [sr(rotated(t, gemm, size, "fresh") if size else t, f"{gemm}_{side}", **backward) for side, t in pair.items()]
        for gemm, pair in pairs.items()
    )


@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(128, 256, 128), (37, 150, 141), (1, 16, 3)])
@pytest.mark.parametrize("name", fb.RECIPES)
def test_the_three_products_equal_a_direct_computation(name, tokens, inputs, outputs):
    x, w, dy = torch.randn(tokens, inputs), torch.randn(outputs, inputs), torch.randn(tokens, outputs)
    layer = linear(w, name, seed=5)
    for step in range(2):
        pairs = written_out(name, x, w, dy, Stream(5, "", step))
        for result, (a, b) in zip(three_products(layer, x, dy), pairs, strict=True):
            # One wrong element would move a result by far more than FP32's summing does.
            assert torch.allclose(result.double(), a.double() @ b.double().T, rtol=0, atol=1e-4)


def test_each_gemm_takes_its_own_accumulator():
    x, w, dy = torch.randn(160, 200), torch.randn(96, 200), torch.randn(160, 96)
    names = "hopper-wgmma-fp32", "ada-mma-fp32", "blackwell-tcgen05-fp32"
    changes = {f"{gemm}.accumulator": name for gemm, name in zip(("fprop", "dgrad", "wgrad"), names, strict=True)}
    results = three_products(linear(w, fb.RECIPES["deepseek-fp8"].changed(changes)), x, dy)
    wq, rows = fb.quantize(w, "fp8-block", (128, 128)), lambda tensor: fb.quantize(tensor, "fp8-block")
    pairs = (rows(x), wq), (rows(dy), wq.mT), (rows(dy.T), rows(rows(x).dequantize().T))
    for result, pair, name in zip(results, pairs, names, strict=True):
        assert_same_bits(result, fb.gemm(*pair, name))


def test_bf16_operands_reach_a_tensor_core_as_bf16():
    x, w, dy = torch.randn(3, 48, 48)
    y = three_products(linear(w, "bf16 *.accumulator=hopper-wgmma-fp32"), x, dy)[0]
    assert_same_bits(y, fb.gemm(x.bfloat16(), w.bfloat16(), "hopper-wgmma-fp32"))


def test_transformer_engines_signs_and_bf16_rounding_follow_the_rotation():
    x, w, dy = torch.randn(3, 48, 48)
    recipe = "nvidia-nvfp4 wgrad.signs=transformer-engine wgrad_*.format=bf16 wgrad_dy.rounding=nearest"
    a, b = (Q(fb.hadamard(each.T, 16, "+++-+------+-+--").bfloat16(), "nvfp4") for each in (dy, x))
    assert torch.allclose(three_products(linear(w, recipe), x, dy)[2], a @ b.T, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [
        ("tetrajet", -0.004, 0.004),
        ("nvidia-nvfp4", 0.005, 0.015),
        ("tetrajet-v2", -0.004, 0.015),
        ("quartet-2", -0.004, 0.015),
        ("nvidia-nvfp4-1d", 0.12, 0.14),
        ("nvidia-nvfp4-1d-requant", 0.085, 0.10),
    ],
)
def test_the_mean_input_gradient_converges_or_stalls(name, low, high):
    x, w, dy = torch.randn(3, 128, 128)
    layer, forward_w = linear(w, name), Q(w, fb.RECIPES[name].fprop_w.scheme)
    truth = dy @ forward_w
    errors = (torch.stack([three_products(layer, x, dy)[1] for _ in range(256)]) - truth) / truth.norm()
    squared_bias = errors.mean(0).square().sum() - errors.var(0).sum() / len(errors)  # less the noise that is left
    assert low < squared_bias.sign() * squared_bias.abs().sqrt() < high


@pytest.mark.parametrize("accumulator", ["fp32", "ieee-fp32"])
@pytest.mark.parametrize(
    ("scheme", "scale", "keyword"),
    [("fp8-tensor", 0.002, "scales"), ("mxfp4", 0.25, "scales"), ("nvfp4", 5e-4, "tensor_scale")],
)
def test_a_static_scale_is_used_and_saturates(scheme, scale, keyword, accumulator):
    x = torch.randn(9, 64)
    recipe = f"{scheme} fprop_x.scale={scale} fprop_w.scheme=none fprop.accumulator={accumulator}"
    y = linear(torch.eye(64), recipe)(x).detach()
    assert torch.equal(y, Q(x, scheme, **{keyword: scale}))
    assert y.max() == pytest.approx(scale * {"fp8-tensor": 448, "mxfp4": 6, "nvfp4": 2688}[scheme])


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("nvfp4 dgrad_dy.rounding=stochastic", "unquantized"),
        ("tetrajet wgrad.signs=fixed", "no rotation"),
        ("fp8-row fprop_x.target=14 fprop_x.scale=1", "static"),
    ],
)
def test_a_change_without_effect_warns(recipe, message):
    with pytest.warns(UserWarning, match=f"changes nothing.*{message}"):
        fb.get_recipe(recipe)


@pytest.mark.filterwarnings("error")
def test_a_change_that_some_part_reads_in_the_end_does_not_warn():
    assert fb.get_recipe("tetrajet wgrad.signs=fixed wgrad.rotation=32").wgrad.signs == "fixed"
    assert fb.get_recipe("nvfp4 *.rounding=stochastic").fprop_x.rounding == "stochastic"
    assert fb.get_recipe("w8a8 fprop_x.scale=0.1").fprop_x.scale == 0.1


def test_one_field_can_be_changed_as_text_or_as_data():
    as_text = fb.get_recipe("NVIDIA-NVFP4-1D  Dgrad_W.source = Requantized")
    as_data = fb.RECIPES["nvidia-nvfp4-1d"].changed({"dgrad_w.source": "requantized"})
    assert as_text.dgrad_w == as_data.dgrad_w == fb.RECIPES["nvidia-nvfp4-1d-requant"].dgrad_w
    assert as_data.wgrad_x == fb.RECIPES["nvidia-nvfp4-1d"].wgrad_x
    changed = fb.get_recipe("tetrajet-v2 *_w.outer_block=none *_w.block=16x16 wgrad.rotation=none")
    assert fb.get_recipe(changed.name) == changed


def test_an_operand_can_stay_unquantized_and_a_rotated_forward_can_be_requantized():
    x, w, dy = torch.randn(20, 40), torch.randn(24, 40), torch.randn(20, 24)
    y, _, _ = three_products(linear(w, "nvidia-nvfp4 fprop_x.scheme=none"), x, dy)
    assert torch.allclose(y, x @ Q(w, "nvfp4", (16, 16)).T, atol=1e-5)
    layer = linear(w, "unquantized fprop.rotation=16 fprop.signs=fixed fprop_w.scheme=nvfp4 dgrad_w.source=requantized")
    assert torch.allclose(three_products(layer, x, dy)[1], dy @ layer(torch.eye(40)).T, atol=1e-4)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("tetrajet2", "Did you mean 'tetrajet"),
        ("tetrajet dgrad_w.sorce=original", "Did you mean 'source'"),
        ("tetrajet dgradw.source=original", "Did you mean 'dgrad_w'"),
        ("tetrajet dgrad_w.rotation=16", "part with a rotation"),
        ("unquantized fprop_x.scale=1", "Set its scheme first"),
        ("fp8-row fprop_x.scale=0", "positive number"),
        ("fp8-row fprop_x.scale=nan", "positive number"),
        ("fp8-row fprop_x.scale=e8m0", "positive number"),
        ("mxfp4 fprop_x.scale=0.02", "power of two"),
        ("quartet-2 dgrad_dy.scale=1", "no static one"),
        ("tetrajet dgrad_w", "looks like"),
        ("tetrajet dgrad_dy.source=requantized", "no forward copy"),
        ("tetrajet wgrad.rotation=24", "power of two"),
        ("quartet-2 wgrad.signs=+-+-", "has 4 signs"),
        ("tetrajet dgrad_dy.rounding=ms-eden", "needs nvfp4"),
        ("unquantized fprop_w.block=16x16", "Set its scheme first"),
        ("deepseek-fp8 wgrad.accumulator=ampere-mma-fp32", "In wgrad.*cannot multiply"),
        ("deepseek-fp8 *.accumulator=hopper-wgmma-fp32 dgrad.promote_every=96", "must divide"),
    ],
)
def test_a_bad_recipe_is_refused_before_the_model_changes(recipe, message):
    layer = nn.Linear(4, 4)
    with pytest.raises(ValueError, match=message):
        fb.convert(layer, recipe)
    assert "forward" not in vars(layer)


def tiny_gpt2():
    config = transformers.GPT2Config(
        n_layer=2, n_embd=32, n_head=2, vocab_size=50, attn_pdrop=0, resid_pdrop=0, embd_pdrop=0
    )
    return transformers.GPT2LMHeadModel(config)


def gradients_of(model, steps=2):
    tokens = torch.arange(21).view(3, 7)
    for _ in range(steps):
        model(tokens, labels=tokens).loss.backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def converted(model):
    return [name for name, module in model.named_modules() if "forward" in vars(module)]


def test_conv1d_biases_and_ties_survive_conversion():
    model = tiny_gpt2()
    for name, parameter in model.named_parameters():
        parameter.data += 0.1 * name.endswith("bias")
    plain, keys = copy.deepcopy(model), list(model.state_dict())
    assert fb.convert(model, {"*": "unquantized", "lm_head": "unquantized"}) is model
    assert len(converted(model)) == 9
    assert list(model.state_dict()) == keys
    assert model.lm_head.weight is model.transformer.wte.weight
    assert torch.allclose(gradients_of(model), gradients_of(plain), atol=1e-5)


def test_conv1d_is_blocked_along_its_inputs():
    layer, x, dy = Conv1D(24, 40), torch.randn(5, 40), torch.randn(5, 24)
    expected = three_products(linear(layer.weight.data.T.contiguous(), "tetrajet-v2"), x, dy)
    y, dx, dw = three_products(fb.convert(layer, "tetrajet-v2"), x, dy)
    assert all(torch.allclose(a, b, atol=1e-5) for a, b in zip((y, dx, dw.T), expected, strict=True))


def test_a_seed_repeats_exactly_and_touches_no_global_generator():
    model = tiny_gpt2()
    state = torch.get_rng_state()
    first, again, other = (gradients_of(fb.convert(copy.deepcopy(model), "quartet-2", seed=s)) for s in (1, 1, 2))
    assert_same_bits(again, first)
    assert not torch.equal(other, first)
    assert torch.equal(torch.get_rng_state(), state)


def test_layers_and_steps_draw_separately():
    x, w, dy = torch.randn(3, 32, 32)
    model = fb.convert(nn.ModuleList([linear(w, "mxfp8"), linear(w, "mxfp8")]), "tetrajet")
    gradients = [three_products(layer, x, dy)[1] for layer in (*model, *model)]
    assert len({gradient.numpy().tobytes() for gradient in gradients}) == 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit_even_with_a_stochastic_forward(reentrant):
    base, x = nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 8)), torch.randn(9, 32, requires_grad=True)
    results = []
    for run in (lambda model: model(x), lambda model: checkpoint(model, x, use_reentrant=reentrant)):
        model = fb.convert(copy.deepcopy(base), "tetrajet-v2 fprop_*.rounding=stochastic")
        for _ in range(2):
            run(model).square().sum().backward()
        results.append(model[0].weight.grad)
    assert_same_bits(*results)


@pytest.mark.parametrize("shape", [(32,), (0, 32), (2, 3, 5, 32)])
def test_bf16_parameters_and_any_number_of_tokens(shape):
    layer = fb.convert(nn.Linear(32, 8).bfloat16(), "quartet-2")
    x = torch.randn(shape).bfloat16().requires_grad_()
    y = layer(x)
    y.relu_().sum().backward()
    assert (y.shape, x.grad.shape) == ((*shape[:-1], 8), shape)
    assert {y.dtype, x.grad.dtype, layer.weight.grad.dtype, layer.bias.grad.dtype} == {torch.bfloat16}
    assert layer.weight.grad.isfinite().all()


def test_autocast_rounds_only_the_output():
    layer, x = fb.convert(nn.Linear(32, 8), "nvidia-nvfp4"), torch.randn(4, 32)
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x)
    assert torch.equal(y, layer(x).bfloat16())


def test_skip_patterns():
    model = fb.convert(tiny_gpt2(), "mxfp8")
    assert len(converted(model)) == 8
    assert converted(fb.convert(model, "mxfp8", skip=["h.0", "*.c_attn", "c_proj", "lm_head"])) == [
        "transformer.h.1.mlp.c_fc"
    ]
    with pytest.raises(ValueError, match=r"'lm-head' matches no linear layer.*Did you mean 'lm_head'"):
        fb.convert(model, "mxfp8", skip="lm-head")


def test_copies_use_their_own_weights():
    layer, x = fb.convert(nn.Linear(32, 8, bias=False), "nvidia-nvfp4"), torch.randn(4, 32)
    copies, expected = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))], layer(x)
    layer.weight.data.zero_()
    assert all(torch.equal(each(x), expected) for each in copies)


def test_torchs_own_transformer_is_quantized_where_it_can_be_and_warns_of_the_rest():
    model, x = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True).eval(), torch.randn(2, 5, 32)
    with torch.no_grad():
        plain = model(x)
        with pytest.warns(UserWarning, match=r"self_attn\.out_proj"):
            fb.convert(model, "microscaling")
        assert (model(x) - plain).abs().max() > 0.01


def test_a_change_reaches_both_sides_of_a_dose():
    x, w, dy = torch.randn(3, 32, 32)
    changes = "*.scheme=mxfp4 *_w.block=1x16"
    changed = fb.dosed("nvfp4-1d", "nvfp4-requant", 4).changed(changes)
    expected = fb.dosed(f"nvfp4-1d {changes}", f"nvfp4-requant {changes}", 4)
    for pair in zip(*(three_products(linear(w, each), x, dy) for each in (changed, expected)), strict=True):
        assert_same_bits(*pair)
    with pytest.raises(ValueError, match=r"Both sides .* are now the same"):
        changed.changed("dgrad_w.source=original")


def test_a_stored_operand_is_rounded_twice():
    x, w = torch.randn(2, 32, 32)
    y = linear(w, "unquantized fprop_w.stored=fp8-row fprop_w.scheme=mxfp8")(x).detach()
    assert_same_bits(y, x @ Q(Q(w, "fp8-row"), "mxfp8").T)


def test_a_rotations_padding_does_not_hide_an_input_of_the_wrong_width():
    with pytest.raises(ValueError, match="takes 32 features, but was given 30"):
        linear(torch.ones(4, 32), "nvfp4 fprop.rotation=16")(torch.ones(2, 30))
