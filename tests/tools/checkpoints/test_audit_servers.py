"""The audit against what a server does with a file: its config, and every scale as it will be used."""

import json
import random
import re
import shutil
import warnings

import nbformat
import pytest
import torch
from safetensors.torch import load_file

import fewbits as fb
from fewbits.studies.topics.audit.sample_checkpoint import modelopt_tensors
from fewbits.tools.checkpoints.audit.audit import audit, not_checked
from fewbits.tools.checkpoints.entries import ScaledWeight
from support import ROOT, e4m3, offline, write

PLAIN = "unquantized, but not ignored"
IGNORED = "quantized, but ignored"
ATTENTION = [f"model.layers.0.self_attn.{part}_proj" for part in "qkvo"]
EXPERTS = [f"model.layers.0.mlp.experts.{index}.{part}_proj" for index in range(3) for part in ("gate", "up", "down")]
Q, K, V, OUT = ATTENTION


def in_modelopt(layer, w):
    return modelopt_tensors(layer, fb.quantize(w, "nvfp4")) | {f"{layer}.input_scale": torch.tensor(5 / 2688)}


def in_compressed_tensors(layer, w):
    packed, scales, outer = modelopt_tensors(layer, fb.quantize(w, "nvfp4")).values()
    parts = {"weight_packed": packed, "weight_scale": scales, "weight_global_scale": 1 / outer}
    return {f"{layer}.{key}": value for key, value in (parts | {"input_global_scale": torch.tensor(2688 / 5)}).items()}


def in_fp8(layer, w):
    q = fb.quantize(w, "fp8-tensor")
    parts = {"weight": e4m3(q.elements), "weight_scale": q.scales.view(()), "input_scale": torch.tensor(2 / 448)}
    return {f"{layer}.{key}": value for key, value in parts.items()}


def in_blocks(layer, w):
    q = fb.quantize(w, "fp8-block", (16, 32))
    return {f"{layer}.weight": e4m3(q.elements), f"{layer}.weight_scale_inv": q.scales}


def in_mxfp4(layer, w):
    q = fb.quantize(w, "mxfp4")
    packed = fb.pack_fp4(fb.encode(q.elements, "e2m1"))
    return {f"{layer}.weight": packed, f"{layer}.weight_scale": fb.encode(q.scales, "e8m0")}


NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
GROUP = {"targets": ["Linear"], "weights": NVFP4, "input_activations": NVFP4 | {"dynamic": "local"}}
QUARK = {"weight": {"dtype": "fp4", "qscheme": "per_group", "group_size": 32}}
# How each producer stores a layer, the key of its ignore list, and its other settings.
PRODUCERS = {
    "modelopt": (in_modelopt, "exclude_modules", {"quant_algo": "NVFP4"}),
    "ct": (in_compressed_tensors, "ignore", {"quant_method": "compressed-tensors", "config_groups": {"0": GROUP}}),
    "fp8": (in_fp8, "ignored_layers", {"quant_method": "fp8", "activation_scheme": "static"}),
    "blocks": (in_blocks, "modules_to_not_convert", {"quant_method": "fp8", "weight_block_size": [16, 32]}),
    "quark": (in_mxfp4, "exclude", {"quant_method": "quark", "global_quant_config": QUARK}),
}


def weight(seed=0):
    """Its largest value is the same for every seed, so fused layers share their global scale."""
    w = 0.02 * torch.randn(32, 64, generator=torch.Generator().manual_seed(seed))
    w[0, 0] = 0.125
    return w.bfloat16()


class Export:
    """A sound checkpoint, to be spoiled."""

    def __init__(self, producer, layers=ATTENTION + EXPERTS, seed=0):
        self.store, key, own = PRODUCERS[producer]
        self.ignored = ["lm_head"]
        self.settings = own | {key: self.ignored}
        self.tensors = {f"{name}.weight": weight() for name in ("lm_head", "model.embed_tokens")}
        self.tensors["model.layers.0.mlp.gate.weight"] = weight()[:3]
        self.tensors |= {f"model.layers.0.self_attn.{side}_scale": torch.tensor(0.02) for side in "kv"}
        for index, layer in enumerate(layers):
            self.tensors |= self.store(layer, weight(seed + index))

    def keys(self, layer, word=""):
        return [key for key in self.tensors if key.startswith(f"{layer}.") and word in key.removeprefix(layer)]

    def replace(self, layer, tensors):
        self.tensors = {key: value for key, value in self.tensors.items() if key not in self.keys(layer)} | tensors

    def leave_plain(self, layer):
        self.replace(layer, {f"{layer}.weight": weight()})

    def open(self, folder):
        write(folder, self.tensors)
        (folder / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": self.settings}))
        return fb.read_checkpoint(folder, strict=False)

    def flags(self, folder):
        return flags_of(self.open(folder))


def flags_of(checkpoint, reference=None):
    return [(row.tensor.removesuffix(".weight"), row.flag) for row in audit(checkpoint, reference)[1].itertuples()]


@pytest.mark.parametrize("listed", [[], [OUT], ["*o_proj"], ["self_attn.o"]])
def test_a_bf16_layer_that_exclude_modules_omits(tmp_path, listed):
    tensors = {f"{OUT}.weight": weight()}
    for layer in Q, K, V:
        tensors |= modelopt_tensors(layer, fb.quantize(weight(), "nvfp4"))
    write(tmp_path, tensors)
    config = {"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["lm_head", *listed]}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(config))
    assert flags_of(fb.read_checkpoint(tmp_path)) == ([] if listed else [(OUT, PLAIN)])


@pytest.mark.parametrize(
    ("producer", "pattern", "matches"),
    [
        *((producer, OUT, True) for producer in PRODUCERS),
        ("ct", "re:.*o_proj", True),
        ("ct", "re:o_proj", False),
        ("ct", "*o_proj", False),
        ("quark", "re:.*o_proj", True),
        ("modelopt", "re:.*o_proj", False),
        ("blocks", "o_proj", False),
    ],
)
def test_each_method_matches_names_in_its_own_way(tmp_path, producer, pattern, matches):
    export = Export(producer, ATTENTION)
    export.ignored += [pattern, "model.layers.0.mlp.gate"]
    assert export.flags(tmp_path) == ([(OUT, IGNORED)] if matches else [])
    export.leave_plain(OUT)
    assert export.flags(tmp_path) == ([] if matches else [(OUT, PLAIN)])


@pytest.mark.parametrize("producer", PRODUCERS)
def test_fused_layers_are_ignored_together_or_not_at_all(tmp_path, producer):
    export = Export(producer)
    for layer in V, EXPERTS[2]:
        export.leave_plain(layer)
        export.ignored.append(layer)
    assert set(export.flags(tmp_path)) == {(layer, "unlike its fused layers") for layer in (V, EXPERTS[2])}
    for layer in Q, K, *EXPERTS:
        export.leave_plain(layer)
    export.ignored += ["model.layers.0.self_attn.qkv_proj", *EXPERTS]
    assert not export.flags(tmp_path)


def test_layers_that_a_models_own_code_spares_or_renames(tmp_path):
    export = Export("blocks")
    export.ignored.clear()  # as in DeepSeek V3
    export.tensors |= {"model.layers.61.eh_proj.weight": weight(), "vision_tower.0.q_proj.weight": weight()}
    assert not export.flags(tmp_path)
    export.leave_plain(OUT)
    assert export.flags(tmp_path) == [(OUT, PLAIN)]
    export = Export("ct")
    export.tensors |= {"vision_tower.fc.weight": weight(), "language_model.model.layers.1.fc.weight": weight()}
    export.ignored += ["model.vision_tower.fc", "model.language_model.layers.1.fc"]
    assert not export.flags(tmp_path)


def test_a_mixture_of_formats_is_compared_layer_by_layer(tmp_path):
    export = Export("modelopt")
    export.replace(OUT, in_fp8(OUT, weight()))
    assert export.flags(tmp_path) == [(OUT, "config differs")]
    layers = {layer: {"quant_algo": "NVFP4"} for layer in (Q, K, V, "model.layers.0.mlp.experts")}
    export.settings |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    assert export.flags(tmp_path) == [(OUT, IGNORED)]
    layers[OUT] = {"quant_algo": "FP8"}
    assert not export.flags(tmp_path)


def test_two_configs_are_each_compared(tmp_path):
    export = Export("modelopt")
    export.leave_plain(OUT)
    export.ignored.append(OUT)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert set(export.flags(tmp_path)) == {(OUT, PLAIN), ("lm_head", PLAIN)}


@pytest.mark.parametrize(
    ("producer", "changes", "expected"),
    [
        ("ct", {"ignore": "lm_head"}, ("config.json", "broken config")),
        ("ct", {"ignore": ["re:*head"]}, ("config.json", "broken config")),
        ("ct", {"config_groups": [GROUP]}, ("config.json", "broken config")),
        ("ct", {"config_groups": {"0": GROUP | {"input_activations": None}}}, (OUT, "stray activation scale")),
        ("ct", {"config_groups": {"0": GROUP | {"targets": ["re:.*mlp"]}}}, (OUT, IGNORED)),
        ("ct", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, (OUT, "config differs")),
        ("blocks", {"scale_fmt": "ue8m0"}, (OUT, "config differs")),
        ("blocks", {"activation_scheme": "static"}, (OUT, "missing activation scale")),
    ],
)
def test_a_config_that_is_not_the_files(tmp_path, producer, changes, expected):
    export = Export(producer, [OUT])
    export.tensors.pop("model.layers.0.mlp.gate.weight")
    export.settings |= changes
    assert export.flags(tmp_path) == [expected]


def scale_changed(change, word="weight_"):
    """Changes the layer's last scale whose name has `word`: its global one, if it has any."""

    def spoil(export, layer):
        key = export.keys(layer, word)[-1]
        scale = export.tensors[key]
        if scale.dtype == torch.uint8:
            changed = change(fb.decode(scale, "e8m0")).float().abs().clamp(2.0**-127, 2.0**127)
            export.tensors[key] = fb.encode(torch.exp2(changed.log2().round()), "e8m0")
        else:
            export.tensors[key] = change(scale)

    return spoil


def scales_as_bytes(export, layer):
    export.tensors[f"{layer}.weight_scale"] = export.tensors[f"{layer}.weight_scale"].view(torch.uint8)


def in_another_format(export, layer):
    export.replace(layer, (in_fp8 if export.store is in_mxfp4 else in_mxfp4)(layer, weight()))


def unwritten(export, layer):
    key = export.keys(layer)[0]
    export.tensors[key] = torch.zeros_like(export.tensors[key])


ANY = list(PRODUCERS)
FLOAT_SCALES = ["modelopt", "ct", "fp8", "blocks"]
STATIC = ["modelopt", "ct", "fp8"]
LAYERS = ATTENTION + EXPERTS
# What to do, to whose files, and to which layers.
SPOILERS = {
    "left in BF16": (Export.leave_plain, ANY, LAYERS),
    "ignored": (lambda export, layer: export.ignored.append(layer), ANY, LAYERS),
    "another format": (in_another_format, ANY, LAYERS),
    "no config section": (lambda export, _: export.settings.clear(), ANY, LAYERS),
    "expert lost": (lambda export, layer: export.replace(layer, {}), ANY, EXPERTS),
    "part lost": (lambda export, layer: export.tensors.pop(export.keys(layer)[1]), ANY, LAYERS),
    "elements unwritten": (unwritten, ANY, LAYERS),
    "scales as bytes": (scales_as_bytes, ["modelopt", "ct"], LAYERS),
    "scale inverted": (scale_changed(torch.reciprocal), FLOAT_SCALES, LAYERS),
    "scale negated": (scale_changed(torch.neg), FLOAT_SCALES, LAYERS),
    "fused scale doubled": (scale_changed(lambda scale: 2 * scale), ["modelopt", "ct"], [Q, K, V, *EXPERTS[:2]]),
    "input lost": (lambda export, layer: export.tensors.pop(export.keys(layer, "input")[0]), STATIC, LAYERS),
    "input inverted": (scale_changed(torch.reciprocal, "input"), STATIC, LAYERS),
    "input for each row": (scale_changed(lambda scale: scale.repeat(32), "input"), STATIC, LAYERS),
    "input empty": (scale_changed(lambda scale: torch.ones(0), "input"), STATIC, LAYERS),
    "input an integer": (scale_changed(lambda scale: scale.ceil().int(), "input"), STATIC, LAYERS),
    "fused input doubled": (scale_changed(lambda scale: 2 * scale, "input"), STATIC, [Q, K, V, *EXPERTS[:2]]),
    "cache scale lost": (lambda export, layer: export.tensors.pop(layer), ANY, ["model.layers.0.self_attn.k_scale"]),
    "infinite head": (lambda export, layer: export.tensors[f"{layer}.weight"][3].fill_(torch.inf), ANY, ["lm_head"]),
}
for factor in 0, 1e-60, 1e-38, 1e-12, 1e12, 1e38, 1e60, torch.inf, torch.nan:
    times = lambda scale, factor=factor: scale.double() * factor  # noqa: E731
    SPOILERS[f"scale times {factor}"] = scale_changed(times), ANY, LAYERS
    SPOILERS[f"input times {factor}"] = scale_changed(times, "input"), STATIC, LAYERS


@pytest.mark.parametrize("producer", PRODUCERS)
@pytest.mark.parametrize("layers", [ATTENTION, EXPERTS], ids=["attention", "experts"])
def test_the_files_that_are_spoiled_below_are_sound(tmp_path, producer, layers):
    export = Export(producer, layers)
    export.ignored.append("model.layers.0.mlp.gate")
    assert not export.flags(tmp_path)


@pytest.mark.parametrize("spoiler", SPOILERS)
def test_no_spoiled_checkpoint_passes(tmp_path, spoiler):
    """In every producer's layout, on a layer and weights that are drawn from a seed."""
    spoil, producers, layers = SPOILERS[spoiler]
    draws = random.Random(spoiler)
    for producer in producers:
        layer = draws.choice(layers)
        export = Export(producer, EXPERTS if layer in EXPERTS else ATTENTION, draws.randrange(10**6))
        export.ignored.append("model.layers.0.mlp.gate")
        spoil(export, layer)
        assert any(name.startswith(layer) for name, _ in export.flags(tmp_path)), (producer, layer)


def test_a_lost_scale_is_a_fault_and_no_mere_doubt(tmp_path):
    export = Export("modelopt")
    del export.tensors[f"{OUT}.weight_scale_2"]
    assert export.flags(tmp_path) == [(OUT, "missing tensor")]


@pytest.mark.parametrize(
    "name", ["modelopt-nvfp4", "modelopt-fp8-block", "ct-nvfp4", "ct-mxfp8", "quark-fp8", "transformers-fp8-stacked"]
)
def test_the_producers_own_configs_are_understood(shared, tmp_path, name):
    folder = shared / "checkpoints" / name
    for config in folder.glob("*.json"):
        shutil.copyfile(config, tmp_path / config.name)
    tensors = {key: value for key, value in load_file(folder / "model.safetensors").items() if OUT not in key}
    write(tmp_path, tensors | {f"{OUT}.weight": weight()})
    assert flags_of(fb.read_checkpoint(tmp_path)) == [(OUT, PLAIN)]


def test_one_expert_of_a_stack_with_a_vanishing_scale(tmp_path):
    q = fb.quantize(torch.randn(3, 8, 64), "fp8-row")
    scales = q.scales * torch.tensor([1, 1e-12, 1]).view(3, 1, 1)
    checkpoint = fb.read_checkpoint(write(tmp_path, {"e.up": e4m3(q.elements), "e.up_scale_inv": scales}))
    assert audit(checkpoint)[1].evidence.str.startswith("expert 1's").tolist() == [True]


def test_swizzled_scales_under_a_language_models_config(shared, tmp_path):
    (file,) = (shared / "checkpoints" / "modelopt-nvfp4-swizzled").glob("*.safetensors")
    shutil.copyfile(file, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with warnings.catch_warnings(action="ignore"):
        checkpoint = fb.read_checkpoint(tmp_path)
    quantized = [entry for entry in checkpoint.entries.values() if isinstance(entry, ScaledWeight)]
    assert [flag for _, flag in flags_of(checkpoint)].count("swizzled scales") == len(quantized)


def test_a_reference_shows_changed_plain_tensors_and_lost_ones(tmp_path):
    originals = {f"{index}.norm.weight": torch.randn(64) for index in range(3)} | {"renamed": torch.ones(1)}
    tensors = {"0.norm.weight": originals["0.norm.weight"].bfloat16(), "1.norm.weight": originals["1.norm.weight"] + 1}
    checkpoint = fb.read_checkpoint(write(tmp_path, tensors))
    reference = fb.read_checkpoint(write(tmp_path, originals, "reference"))
    assert flags_of(checkpoint, reference) == [("1.norm", "large error"), ("2.norm", "missing tensor")]
    assert "no namesake here: 2, first 2.norm.weight" in not_checked(checkpoint, reference)[-1]


def test_a_quantized_kv_cache_with_no_scale_at_all(tmp_path):
    static, vague = Export("ct"), Export("modelopt")
    static.settings["kv_cache_scheme"] = {"type": "float", "num_bits": 8, "dynamic": False}
    vague.settings["kv_cache_quant_algo"] = "FP8"
    for export in static, vague:
        assert not export.flags(tmp_path) and "KV cache" not in not_checked(export.open(tmp_path))[0]
        for side in "kv":
            del export.tensors[f"model.layers.0.self_attn.{side}_scale"]
    assert static.flags(tmp_path) == [("config.json", "missing activation scale")]
    assert not vague.flags(tmp_path) and "KV cache" in not_checked(vague.open(tmp_path))[0]


def test_targets_that_a_file_does_not_show_are_said_to_be_unchecked(tmp_path):
    export = Export("ct")
    export.settings["config_groups"] = {"0": GROUP | {"targets": ["LlamaMLP"]}}
    assert "were not compared" in not_checked(export.open(tmp_path))[0]


def test_what_was_not_checked_is_said(tmp_path):
    export = Export("modelopt")
    assert [gap[:17] for gap in not_checked(export.open(tmp_path))] == ["With no reference"]
    export.settings = {"quant_method": "own"}
    export.tensors = {key: value for key, value in export.tensors.items() if "input" not in key}
    write(tmp_path, {"a": weight()}, "mtp.safetensors")
    said = " ".join(not_checked(export.open(tmp_path)))
    assert all(part in said for part in ("mtp.safetensors", "no method that is known", "No layer has an input scale"))
    said = " ".join(not_checked(fb.read_checkpoint(write(tmp_path, {"a": weight()}, "m-00001-of-00002.safetensors"))))
    assert "This is one shard" in said and "No FP4 or FP8 weight" in said


def test_the_command_that_the_notebook_opens_with(tmp_path):
    opening = nbformat.read(ROOT / "notebooks/09_check_checkpoint.ipynb", as_version=4).cells[0].source
    (command,) = re.findall(r"^fewbits run .*", opening, re.MULTILINE)
    assert command in (ROOT / "docs/files.md").read_text()
    export = Export("modelopt")
    export.leave_plain(OUT)
    for name in "my-model-nvfp4", "my-model":
        (tmp_path / name).mkdir()
    export.open(tmp_path / "my-model-nvfp4")
    write(tmp_path / "my-model", {f"{layer}.weight": weight(index) for index, layer in enumerate(LAYERS[:3])})
    process = offline(tmp_path, *command.split())
    assert process.returncode == 0, process.stderr
    summary = json.loads((tmp_path / "reports/latest/09_check_checkpoint/summary.json").read_text())
    assert summary["answer"].startswith(f"Probably not: {OUT} is flagged as")
    assert PLAIN in summary["answer"]
