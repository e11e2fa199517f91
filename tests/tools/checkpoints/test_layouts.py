"""Every layout of safetensors: against recorded files, torchao's own files, and a plain definition."""

import json
import math
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.prototype.mx_formats.utils import to_blocked
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
from torchao.quantization import Float8Tensor, PerRow, PerTensor

import fewbits as fb
from fewbits.files.safetensors_file import DTYPES
from fewbits.studies.topics.audit.sample_checkpoint import modelopt_tensors
from fewbits.tools.checkpoints.audit.audit import audit
from fewbits.tools.checkpoints.layouts import FP8_FORMATS, LAYOUTS
from support import assert_same_bits, e4m3, values_of, write

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP8_DTYPES = [DTYPES[name] for name in FP8_FORMATS]


def test_the_producers_files_give_their_values_and_no_false_flag(shared):
    recorded = sorted((shared / "checkpoints" / "expected").iterdir())
    assert len(recorded) == 23
    for file in recorded:
        is_swizzled = file.stem == "modelopt-nvfp4-swizzled"
        with warnings.catch_warnings(record=True, action="always") as caught:
            checkpoint = fb.read_checkpoint(shared / "checkpoints" / file.stem)
        assert len(caught) == is_swizzled
        for name, expected in load_file(file).items():
            if file.stem == "ct-nvfp4":  # it divides, where we multiply by the reciprocal
                assert torch.allclose(values_of(checkpoint, name), expected, rtol=2**-22, atol=0)
            elif file.stem.startswith("modelopt") and "fp4" in file.stem:  # its decoder reads the code of -0 as +0
                assert_same_bits(values_of(checkpoint, name) + 0, expected.float() + 0)
            else:
                assert_same_bits(values_of(checkpoint, name), expected.float())
        unequal = ["attn1.to_k", "attn1.to_q", "attn1.to_v", "attn2.to_k", "attn2.to_v"] * is_swizzled
        flags = audit(checkpoint)[1][["tensor", "flag"]].values.tolist()
        assert flags == [[f"blocks.0.{layer}.weight", "unequal fused scales"] for layer in unequal], file.stem


def fp4(shape):
    """Packed bytes, and their values."""
    codes = torch.randint(16, shape)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), E2M1[codes]


def fp8(shape, dtype=torch.float8_e4m3fn):
    stored = (30 * torch.randn(shape)).to(dtype)
    return stored, stored.float()


def scales_for(shape, block, dtype):
    """Stored scales, and each element's."""
    counts = (*shape[:-2], math.ceil(shape[-2] / block[0]), math.ceil(shape[-1] / block[1]))
    if dtype in (torch.uint8, torch.float8_e8m0fnu):
        codes = torch.randint(120, 130, counts)
        stored, values = codes.byte().view(dtype), 2.0 ** (codes - 127)
    else:
        stored = (0.5 + torch.rand(counts)).to(dtype)
        values = stored.float()
    return stored, values[..., torch.arange(shape[-2]) // block[0], :][..., torch.arange(shape[-1]) // block[1]]


def only_weight(folder, tensors, name="l.weight", **settings):
    write(folder, tensors, **settings)
    checkpoint = fb.read_checkpoint(folder)
    assert list(checkpoint) == [name]
    return values_of(checkpoint, name)


@pytest.mark.parametrize("dtype", FP8_DTYPES, ids=str)
@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu], ids=str)
@pytest.mark.parametrize(
    ("block", "stored_as", "settings"),
    [
        ((70, 200), (), {}),
        ((70, 200), (1,), {}),
        ((1, 200), (70,), {}),
        ((1, 200), (70, 1), {"weights": {"group_size": -1}}),
        ((1, 64), (70, 4), {"weights": {"group_size": 64}, "input_activations": {"group_size": 50}}),
        ((32, 128), (3, 2), {"a": {"weights": {"group_size": 16}}, "b": {"weights": {"block_structure": [32, 128]}}}),
        ((32, 128), (3, 1, 2, 1), {"weights": {"block_structure": [32, 128]}}),
    ],
)
def test_fp8_with_a_scale_for_the_tensor_a_row_or_a_block(tmp_path, dtype, scale_dtype, block, stored_as, settings):
    (weight, elements), (scales, spread) = fp8((70, 200), dtype), scales_for((70, 200), block, scale_dtype)
    tensors = {"l.weight": weight, "l.weight_scale": scales.view(stored_as)}
    assert_same_bits(only_weight(tmp_path, tensors, **settings), elements * spread)


@pytest.mark.parametrize("dtype", FP8_DTYPES, ids=str)
def test_every_fp8_code_and_our_quantizer_agree_with_torch(tmp_path, dtype):
    codes = torch.arange(256).byte().view(dtype).view(2, 128)
    q = fb.read_checkpoint(write(tmp_path, {"l.weight": codes, "l.weight_scale": torch.ones(())}))["l.weight"]
    assert_same_bits(q.elements, codes.float())
    largest = torch.finfo(dtype).max
    x = (torch.randn(4, 999) ** 7).clamp(-largest, largest).index_fill(1, torch.tensor(0), largest)
    assert torch.equal(fb.fake_quantize(x, q.scheme), x.to(dtype).float())


@pytest.mark.parametrize(
    ("block", "stored_as", "settings"),
    [((32, 128), (3, 2, 2), {"weight_block_size": [32, 128]}), ((40, 200), (3,), {}), ((1, 200), (3, 40, 1), {})],
)
def test_stacked_fp8_experts(tmp_path, block, stored_as, settings):
    (weight, elements), (scales, spread) = fp8((3, 40, 200)), scales_for((3, 40, 200), block, torch.float32)
    tensors = {"e.up_proj": weight, "e.up_proj_scale_inv": scales.view(stored_as)}
    assert_same_bits(only_weight(tmp_path, tensors, "e.up_proj.weight", **settings), elements * spread)


@pytest.mark.parametrize("outer", [torch.tensor(0.3), torch.tensor([0.3, 0.5, 0.7]).bfloat16()])
def test_transposed_nvfp4_experts(tmp_path, outer):
    (weight, elements), (scales, spread) = fp4((3, 5, 40)), scales_for((3, 5, 40), (1, 16), torch.float8_e4m3fn)
    tensors = {"e.up": weight.mT, "e.up_weight_scale": scales.mT, "e.up_weight_scale_2": outer}
    assert_same_bits(only_weight(tmp_path, tensors, "e.up.weight"), elements * (spread * outer.float().view(-1, 1, 1)))


def test_fp8_experts_are_transposed_only_where_the_model_is_known_to(tmp_path):
    weight, elements = fp8((3, 8, 5))
    tensors = {"e.up": weight, "e.up_weight_scale": torch.tensor(0.5)}
    with pytest.raises(ValueError, match="unknown layout"):
        only_weight(tmp_path, tensors)
    (tmp_path / "config.json").write_text('{"text_config": {"model_type": "llama4_text"}}')
    assert_same_bits(only_weight(tmp_path, tensors, "e.up.weight"), elements.mT / 2)


@pytest.mark.parametrize(
    ("elements_as", "dtype", "scales_as", "scale_dtype", "bits", "settings"),
    [
        ("l.weight", torch.uint8, "l.weight_scale", torch.uint8, 4, {}),
        ("l.weight", torch.float4_e2m1fn_x2, "l.weight_scale", torch.float8_e8m0fnu, 4, {}),
        ("l.weight_packed", torch.uint8, "l.weight_scale", torch.uint8, 4, {}),
        ("l.weight", torch.int8, "l.scale", torch.float8_e8m0fnu, 4, {"weight_block_size": [128, 128]}),
        ("l.weight", torch.int8, "l.weight_scale_inv", torch.float8_e8m0fnu, 4, {}),
        ("l", torch.int8, "l_scale_inv", torch.float8_e8m0fnu, 4, {}),
        ("l.weight", torch.uint32, "l.scales", torch.uint8, 4, {"mode": "affine", "l": {"mode": "MXFP4"}}),
        ("l.weight", torch.uint32, "l.scales", torch.uint8, 8, {"mode": "mxfp8"}),
        ("l.weight", torch.float8_e4m3fn, "l.weight_scale", torch.uint8, 8, {}),
        ("l.weight", torch.float8_e4m3fn, "l.weight_scale_inv", torch.uint8, 8, {"weight_block_size": [1, 32]}),
        ("l.weight", torch.float8_e4m3fn, "l.scale", torch.float8_e8m0fnu, 8, {"weight_block_size": [1, 32]}),
    ],
)
@pytest.mark.parametrize("shape", [(5, 72), (2, 5, 64)])
def test_mx_under_each_name(tmp_path, shape, elements_as, dtype, scales_as, scale_dtype, bits, settings):
    (weight, elements), (scales, spread) = {4: fp4, 8: fp8}[bits](shape), scales_for(shape, (1, 32), scale_dtype)
    tensors = {elements_as: weight.view(dtype), scales_as: scales}
    assert_same_bits(only_weight(tmp_path, tensors, **settings), elements * spread)


def test_mlx_nvfp4_needs_its_mode(tmp_path):
    (weight, elements), (scales, spread) = fp4((5, 64)), scales_for((5, 64), (1, 16), torch.float8_e4m3fn)
    tensors = {"l.weight": weight.view(torch.uint32), "l.scales": scales.view(torch.uint8)}
    with pytest.raises(ValueError, match=r"unknown layout.*No config\.json"):
        only_weight(tmp_path, tensors)
    with pytest.raises(ValueError, match="wrong scale shape"):
        only_weight(tmp_path, tensors, mode="mxfp4")
    assert_same_bits(only_weight(tmp_path, tensors, mode="nvfp4"), elements * spread)


def by_nvfp4(w, has_outer, **options):
    outer = per_tensor_amax_to_scale(w.abs().max()) if has_outer else None
    return NVFP4Tensor.to_nvfp4(w, per_tensor_scale=outer, **options)


@pytest.mark.parametrize(
    "quantizer",
    [
        lambda w: Float8Tensor.from_hp(w, granularity=PerRow()),
        lambda w: Float8Tensor.from_hp(w, granularity=PerTensor()),
        lambda w: Float8Tensor.from_hp(w.view(2, -1, w.shape[1]), granularity=PerRow()),
        lambda w: by_nvfp4(w, True, is_swizzled_scales=True),
        lambda w: by_nvfp4(w, True),
        lambda w: by_nvfp4(w, False),
        lambda w: MXTensor.to_mx(w, torch.float4_e2m1fn_x2, 32),
        lambda w: MXTensor.to_mx(w, torch.float8_e5m2, 32, is_swizzled_scales=True),
    ],
)
@pytest.mark.parametrize("shape", [(128, 128), (130, 96)])
def test_files_written_by_torchao(tmp_path, quantizer, shape):
    theirs = quantizer(torch.randn(shape))
    tensors, metadata = flatten_tensor_state_dict({"m.l.weight": theirs})
    checkpoint = fb.read_checkpoint(write(tmp_path, tensors, metadata=metadata))
    assert torch.equal(values_of(checkpoint, "m.l.weight"), theirs.dequantize(torch.float32))
    assert audit(checkpoint)[1].empty


def swizzled_file(folder, w, scheme="nvfp4", swizzle=True):
    q = fb.quantize(w, scheme)
    scales = fb.encode(q.scales, q.scheme.scale)
    if swizzle:
        scales = torch.stack([to_blocked(matrix) for matrix in scales.view(-1, *scales.shape[-2:])])
        scales = scales.view(*w.shape[:-2], w.shape[-2] + -w.shape[-2] % 128, -1)
    tensors = {"l.weight": fb.pack_fp4(fb.encode(q.elements, "e2m1")), "l.weight_scale": scales}
    return write(folder, tensors | ({"l.weight_scale_2": q.tensor_scale} if scheme == "nvfp4" else {})), q.dequantize()


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize(
    "sample",
    [
        lambda: torch.randn(128, 128),
        lambda: torch.randn(256, 256) ** 3,
        lambda: torch.randn(2, 128, 512) * torch.randn(128, 1).exp() * torch.randn(512).exp(),
        lambda: torch.randn(256, 512) * (torch.rand(256, 512) < 0.1),
    ],
)
def test_the_values_tell_swizzled_scales_from_plain(tmp_path, scheme, sample):
    w = sample()
    path, expected = swizzled_file(tmp_path, w, scheme)
    with pytest.warns(UserWarning, match="only if unswizzled"):
        assert_same_bits(values_of(fb.read_checkpoint(path), "l.weight"), expected)
    assert "misplaced scales" in set(audit(fb.read_checkpoint(path, swizzled=False))[1].flag)
    path, _ = swizzled_file(tmp_path, w, scheme, swizzle=False)
    with warnings.catch_warnings(action="error"):
        assert_same_bits(values_of(fb.read_checkpoint(path), "l.weight"), expected)
    assert "misplaced scales" in set(audit(fb.read_checkpoint(path, swizzled=True))[1].flag)


def test_values_that_do_not_tell_give_a_warning(tmp_path):
    (weight, elements), (scales, spread) = fp4((128, 64)), scales_for((128, 64), (1, 16), torch.float8_e4m3fn)
    tensors = {"l.weight": weight, "l.weight_scale": scales, "l.weight_scale_2": torch.ones(())}
    with pytest.warns(UserWarning, match="Neither the header nor the values"):
        assert_same_bits(only_weight(tmp_path, tensors), elements * spread)
    with warnings.catch_warnings(action="error"):
        fb.read_checkpoint(tmp_path, swizzled=False)


@pytest.mark.parametrize("most_are_swizzled", [False, True])
def test_a_weight_whose_values_do_not_tell_goes_with_most_others(tmp_path, most_are_swizzled):
    (weight, _), (scales, _) = fp4((128, 64)), scales_for((128, 64), (1, 16), torch.float8_e4m3fn)
    tensors = {"mute.weight": weight, "mute.weight_scale": scales, "mute.weight_scale_2": torch.ones(())}
    for layer, swizzle in {"a": True, "b": False, "c": most_are_swizzled}.items():
        path, _ = swizzled_file(tmp_path, torch.randn(256, 512), swizzle=swizzle)
        tensors |= {layer + key.removeprefix("l"): value.clone() for key, value in load_file(path).items()}
    with pytest.warns(UserWarning, match="only if unswizzled"):
        entries = fb.read_checkpoint(write(tmp_path, tensors)).entries
    assert [entry.is_swizzled for entry in entries.values()] == [True, False, most_are_swizzled, most_are_swizzled]


@pytest.mark.parametrize("shape", [(40, 96), (2, 130, 48)])
def test_padded_swizzled_scales_take_the_callers_word(tmp_path, shape):
    path, expected = swizzled_file(tmp_path, torch.randn(shape))
    with pytest.raises(ValueError, match="set `swizzled`"):
        fb.read_checkpoint(path)
    assert_same_bits(values_of(fb.read_checkpoint(path, swizzled=True), "l.weight"), expected)
    path, _ = swizzled_file(tmp_path, torch.randn(shape), swizzle=False)
    with pytest.raises(ValueError, match="swizzled scales are padded"):
        fb.read_checkpoint(path, swizzled=True)


W, ONE = e4m3(torch.ones(64, 64)), torch.ones(())
MX = {"l.weight": torch.ones(4, 16).byte(), "l.weight_scale": torch.ones(4, 1).byte()}


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({"l.weight": W}, {"quant_method": "own"}, r"found l\.weight F8_E4M3 \[64, 64\].*says quant_method own"),
        ({"e.up_proj": W[None]}, {}, r"found e\.up_proj F8_E4M3 \[1, 64, 64\]"),
        ({"e.up_proj": W[None].view(torch.uint8)}, {}, "found e.up_proj U8"),
        ({"l.bias": W[0]}, {}, "found l.bias F8_E4M3"),
        ({"l.weight": W, "l.scale_weight": ONE}, {}, "l.scale_weight F32"),
        ({"l.weight": W.bfloat16(), "l.weight_scale_inv": ONE}, {}, "l.weight BF16.*l.weight_scale_inv F32"),
        ({"e.up_proj": W[None].float(), "e.up_proj_scale": ONE}, {}, "e.up_proj_scale F32"),
        ({"l.weight": W, "l.weight_scale": ONE, "l.weight_zero_point": ONE + 1}, {}, "l.weight_zero_point"),
        ({"l.weight": W, "l.weight_scale": ONE, "l.weight_scale_2": ONE + 1}, {}, "l.weight_scale_2"),
        ({"l.weight": W.view(torch.int8), "l.weight_scale": torch.ones(64, 1)}, {}, "l.weight I8"),
        (MX, {"weights": {"type": "int"}}, "says type int"),
        ({"l._weight_qdata": W, "l._weight_scale": ONE}, {}, "l._weight_qdata F8_E4M3"),
        ({"l.weight": W, "l.weight_scale": torch.ones(1, 64)}, {}, "nor one for each row"),
        ({"l.weight": W, "l.weight_scale_inv": ONE}, {"weight_block_size": [32, 32]}, r"need \[2, 2\]"),
        ({"l.weight": W, "l.weight_scale_inv": ONE}, {"weight_block_size": [0, 32]}, "block must be"),
        (
            {"l.weight": W, "l.weight_scale": torch.ones(2, 2)},
            {"a": {"block_structure": [32, 32]}, "b": {"block_structure": [48, 48]}},
            "fits each of them",
        ),
    ],
)
def test_nothing_comes_back_undecoded(tmp_path, tensors, settings, message):
    path = write(tmp_path, tensors, **settings)
    with pytest.raises(ValueError, match=message):
        fb.read_checkpoint(path)
    lenient = fb.read_checkpoint(path, strict=False)
    (name,) = lenient
    for read in (lambda: lenient[name], lambda: lenient.rows(name, [0])):
        with pytest.raises(ValueError, match=message):
            read()
    assert audit(lenient)[1].tensor.tolist() == [name]


def test_plain_tensors_with_names_like_scales_stay_plain(tmp_path):
    tensors = {name: torch.randn(4) for name in ("norm.scale", "norm.weight", "attn_scale", "l.input_scale")}
    tensors |= {name: torch.randn(2, 2) for name in ("l.weight", "l_weight", "l", "scale_shift_table")}
    tensors |= {"attn.bias": torch.ones(1, 1, 2, 2).byte(), "position_ids": torch.arange(4)[None]}
    checkpoint = fb.read_checkpoint(write(tmp_path, tensors))
    assert checkpoint.keys() == tensors.keys()
    assert all(torch.equal(checkpoint[name], tensor) for name, tensor in tensors.items())


def test_diffusers_shards_follow_their_index(tmp_path):
    q = fb.quantize(torch.randn(4, 32), "nvfp4")
    tensors = modelopt_tensors("l", q)
    for key, tensor in tensors.items():
        save_file({key: tensor}, tmp_path / f"{key}.safetensors")
    save_file(tensors, tmp_path / "stale.safetensors")
    index = {"weight_map": {key: f"{key}.safetensors" for key in tensors}}
    (tmp_path / "diffusion_pytorch_model.safetensors.index.json").write_text(json.dumps(index))
    assert_same_bits(values_of(fb.read_checkpoint(tmp_path), "l.weight"), q.dequantize())


def test_the_manual_lists_every_layout(request):
    manual = (request.config.rootpath / "docs" / "files.md").read_text()
    listed = {name for line in manual.splitlines() if line.startswith("|") for name in line.split("|")[1].split(",")}
    assert {layout.name for layout in LAYOUTS} <= set(map(str.strip, listed))
