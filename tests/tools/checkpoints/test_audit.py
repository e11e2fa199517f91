"""The audit's checks across layers, and on each kind of scale."""

import pytest
import torch

import fewbits as fb
from fewbits.studies.topics.audit.sample_checkpoint import modelopt_tensors
from fewbits.tools.checkpoints.audit import values
from fewbits.tools.checkpoints.audit.audit import audit, worst_first
from support import e4m3, write


def nvfp4_layers(sizes, width=64):
    w = torch.randn(8, width)
    return {
        key: tensor
        for layer, size in sizes.items()
        for key, tensor in modelopt_tensors(layer, fb.quantize(w * size, "nvfp4")).items()
    }


def flags_of(folder, tensors, **settings):
    return audit(fb.read_checkpoint(write(folder, tensors, **settings)))[1][["tensor", "flag"]].values.tolist()


@pytest.mark.parametrize("name", ["input_scale", "input_global_scale", "activation_scale"])
@pytest.mark.parametrize(
    ("scales", "flag"),
    [
        ([1, 1, 1, 1], None),
        ([None] * 4, None),
        ([1, 1, None, 1], "missing"),
        ([1, 1, 0, 1], "zero"),
        ([1, 1, -1, 1], "negative"),
        ([1, 1, torch.inf, 1], "infinite or NaN"),
        ([1, 1, torch.nan, 1], "infinite or NaN"),
    ],
)
def test_activation_scales(tmp_path, name, scales, flag):
    tensors = nvfp4_layers(dict.fromkeys(["embed_tokens", *(f"experts.{index}.w2" for index in range(4))], 1))
    tensors |= {f"experts.{i}.w2.{name}": torch.tensor(float(x)) for i, x in enumerate(scales) if x is not None}
    dynamic = fb.quantize(torch.randn(8, 64), "fp8-row")
    tensors |= {"o.weight": e4m3(dynamic.elements), "o.weight_scale": dynamic.scales}
    assert flags_of(tmp_path, tensors) == [["experts.2.w2.weight", f"{flag} activation scale"]] * bool(flag)


def test_a_stacks_activation_scales_and_the_kv_caches(tmp_path):
    q = fb.quantize(torch.randn(3, 8, 64), "fp8-row")
    tensors = {"e.up": e4m3(q.elements), "e.up_scale_inv": q.scales, "attn.k_scale": torch.zeros(())}
    tensors["attn.v_scale"] = torch.ones(())
    tensors["e.up_activation_scale"] = torch.tensor([1.0, 0, 1])
    assert flags_of(tmp_path, tensors) == [[name, "zero activation scale"] for name in ("attn.k_scale", "e.up.weight")]


@pytest.mark.parametrize("names", ["to_{}", "add_{}_proj", "{}_proj"])
def test_unequal_scales_in_self_attention(tmp_path, names):
    layers = {f"attn1.{names.format(part)}": size for part, size in zip("qkv", (2, 1, 1), strict=True)}
    assert flags_of(tmp_path, nvfp4_layers(layers)) == [[f"{x}.weight", "unequal fused scales"] for x in sorted(layers)]


def test_a_cross_attentions_query_may_differ(tmp_path):
    assert not flags_of(tmp_path, nvfp4_layers({"attn2.to_q": 2, "attn2.to_k": 1, "attn2.to_v": 1}))
    assert not flags_of(tmp_path, nvfp4_layers({"a.to_q": 2}, 128) | nvfp4_layers({"a.to_k": 1, "a.to_v": 1}))
    flags = flags_of(tmp_path, nvfp4_layers({"attn2.to_q": 2, "attn2.to_k": 1, "attn2.to_v": 3}))
    assert [name for name, _ in flags] == ["attn2.to_k.weight", "attn2.to_v.weight"]


FAULTS = {
    None: lambda elements, scales: (elements, scales),
    "saturated blocks": lambda elements, scales: (elements * 8, scales / 8),
    "unused range": lambda elements, scales: (elements / 64, scales * 64),
    "zero scale": lambda elements, scales: (elements, scales.flatten().index_fill(0, torch.tensor(-1), 0)),
    "inverted scales": lambda elements, scales: (elements, 1 / scales),
    "large error": lambda elements, scales: (elements, scales * 1.1),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("block", [(None, None), (40, None), (1, None), (32, 64), (64, 64)])
def test_fp8_faults_are_found_whatever_the_bands(tmp_path, monkeypatch, block, fault):
    w = torch.randn(3, 40, 128) * torch.tensor([1, 0.5, 0.25]).view(3, 1, 1)
    q = fb.quantize(w, "fp8-block", block)
    elements, scales = FAULTS[fault](q.elements, q.scales.flatten()[-1:] if block == (None, None) else q.scales)
    tensors = {"e.up": e4m3(elements), "e.up_scale_inv": scales if len(scales) == 1 else scales.view_as(q.scales)}
    checkpoint = fb.read_checkpoint(write(tmp_path, tensors, weight_block_size=block if block[1] else None))
    reference = fb.read_checkpoint(write(tmp_path, {"e.up": w}, "reference"))
    table, flags = audit(checkpoint, reference)
    assert fault in set(flags.flag) if fault else flags.empty

    taken, take = [], type(checkpoint.entries["e.up.weight"]).take
    monkeypatch.setattr(values, "BAND_VALUES", 7 * 128)
    monkeypatch.setattr(type(checkpoint.entries["e.up.weight"]), "take", lambda *a: taken.append(a[1]) or take(*a))
    banded, banded_flags = audit(checkpoint, reference)
    assert max(band.stop - band.start for band in taken) == 7
    assert sum(band.stop - band.start for band in taken) == 120
    assert banded.error[0] == pytest.approx(table.error[0])
    assert banded_flags.flag.tolist() == flags.flag.tolist()
    assert banded_flags.evidence[:1].tolist() == flags.evidence[:1].tolist() or fault in list(FAULTS)[-2:]


@pytest.mark.parametrize("shape", [(2, 32, 64), (2, 64, 64)])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_stack_meets_its_original_either_way_round(tmp_path, shape, transposed):
    w = torch.randn(shape).bfloat16()
    q = fb.quantize(w, "mxfp4")
    blocks = fb.pack_fp4(fb.encode(q.elements, "e2m1")).unflatten(-1, (-1, 16))
    checkpoint = fb.read_checkpoint(
        write(tmp_path, {"e.up_blocks": blocks, "e.up_scales": fb.encode(q.scales, "e8m0")})
    )
    table, flags = audit(checkpoint, fb.read_checkpoint(write(tmp_path, {"e.up": w.mT if transposed else w}, "w")))
    assert flags.empty
    assert table.error[0] == pytest.approx(((q.dequantize() - w).norm() / w.float().norm()).item())


def test_layers_are_ranked_worst_first(tmp_path):
    w = torch.randn(8, 64)
    tensors = {"norm.weight": torch.ones(4)}
    for layer, factor in {"sound": 1, "lost": torch.nan, "off": 1.2, "alone": 1}.items():
        tensors |= modelopt_tensors(layer, fb.quantize(w, "nvfp4"))
        tensors[f"{layer}.weight_scale_2"] *= factor
    originals = {f"{layer}.weight": w.clone() for layer in ("sound", "lost", "off")} | {"norm.weight": torch.ones(4)}
    table, _ = audit(*(fb.read_checkpoint(write(tmp_path, *each)) for each in ((tensors, "q"), (originals, "w"))))
    ranked = worst_first(table)
    assert ranked.tensor.tolist() == ["lost.weight", "off.weight", "sound.weight"]
    assert ranked.ratio[2] == pytest.approx(1)


def flags_against(folder, tensors, originals, **settings):
    checkpoint = fb.read_checkpoint(write(folder, tensors, **settings))
    return audit(checkpoint, fb.read_checkpoint(write(folder, originals, "reference")))[1].flag.tolist()


@pytest.mark.parametrize(
    ("change", "flag"),
    [
        (lambda w, factors: w * factors, "smoothed"),
        (lambda w, factors: w * factors / factors[:64, None], "smoothed"),
        (lambda w, factors: w * factors[:8].repeat_interleave(16), "large error"),  # as wrong block scales would
        (lambda w, factors: w * factors[:64, None], "large error"),
        (lambda w, factors: w.roll(1, 0) * factors, "large error"),
        (lambda w, factors: -w * factors, "large error"),
    ],
)
def test_smoothing_is_told_from_a_fault(tmp_path, change, flag):
    source = torch.Generator().manual_seed(0)
    w = torch.randn(64, 128, generator=source)
    factors = (0.4 * torch.randn(128, generator=source)).exp()
    tensors = modelopt_tensors("up", fb.quantize(change(w, factors), "nvfp4")) | {"norm.weight": 1 / factors}
    assert flags_against(tmp_path, tensors, {"up.weight": w, "norm.weight": torch.ones(128)}) == [flag, flag]


def test_binary_weights_may_saturate_if_the_reference_has_them(tmp_path):
    w = torch.randn(8, 64).sign()
    tensors = modelopt_tensors("up", fb.quantize(w, "nvfp4"))
    assert flags_of(tmp_path, tensors) == [["up.weight", "saturated blocks"]]
    assert flags_against(tmp_path, tensors, {"up.weight": w}) == []
    assert "saturated blocks" in flags_against(tmp_path, tensors, {"up.weight": w * (1 + torch.rand(8, 64))})
