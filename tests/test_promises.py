"""Released results keep their bits, and what users stored still opens. Each release wrote a folder in `released/`."""

import json
import pickle
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import fewbits as fb
from fewbits.files.captured import read_captured
from fewbits.runner import catalogue
from fewbits.studies.jobs import Store
from pinned import CASES, RELEASED, digest, trained_by, training_step, values
from support import assert_same_bits


def read(path):
    return json.loads(path.read_text())


def migrated(release):
    with (release / "objects.pickle").open("rb") as file:
        return fb.migrate.load(file)


FIRST = RELEASED / "e4f108e"
SECOND = RELEASED / "db166db"
THIRD = RELEASED / "68f8801"
DIGESTS = read(RELEASED / "digests.json")
# The one preset that was corrected: it first made wgrad's X from the original.
FIRST_DEEPSEEK = fb.get_recipe("deepseek-fp8 wgrad_x.source=original")


@pytest.mark.parametrize("case", CASES)
def test_golden_digests(case, backend):
    assert digest(CASES[case](backend)) == DIGESTS[case], "Results changed. If that is meant, see docs/extending.md."


def test_no_pinned_preset_is_gone():
    assert set(DIGESTS) == set(CASES)


def test_the_first_deepseek_fp8_differs_only_in_the_source_of_wgrads_x():
    assert fb.RECIPES["deepseek-fp8"].wgrad_x.source == "requantized"
    assert digest(trained_by(FIRST_DEEPSEEK.name, "auto")) == "c3b76271a13c8ce6"


def test_a_stored_job_opens():
    assert Store(FIRST).get("entry") == b'{"kl": 0.25}\n\x00'


def test_pickles():
    stored = migrated(FIRST)
    assert stored["tables"]["RECIPES"].pop("deepseek-fp8") == replace(FIRST_DEEPSEEK, name="deepseek-fp8")
    for name, table in stored["tables"].items():
        assert table == {key: getattr(fb, name)[key] for key in table}
    x = values(4, 40)
    for name, q in stored["quantized"].items():
        assert_same_bits(q.dequantize(), fb.fake_quantize(x, name))
        assert_same_bits(fb.fake_quantize(x.T.contiguous().T, q.scheme), q.dequantize())
    assert digest(training_step(stored["layer"])) == stored["next_step"]
    assert pickle.loads(pickle.dumps(stored["layer"])).forward.step == 2


@pytest.fixture
def second_pickles():
    return migrated(SECOND)


def test_the_second_releases_presets_and_doses(second_pickles):
    # The one kernel that was corrected: it first promoted every scale.
    first_deepgemm = replace(fb.KERNELS["deepgemm-blackwell"], packs_scales=None)
    assert second_pickles["tables"]["KERNELS"].pop("deepgemm-blackwell") == first_deepgemm
    for name, table in second_pickles["tables"].items():
        assert table == {key: getattr(fb, name)[key] for key in table}
    doses = [fb.dosed("nvidia-nvfp4-1d", "nvidia-nvfp4", 4), fb.dosed("mxfp8", "bf16", alone=True)]
    assert second_pickles["dosed"] == doses


def test_a_file_of_torch_save_opens_through_the_migration():
    stored = torch.load(SECOND / "quantized.pt", pickle_module=fb.migrate, weights_only=False)
    assert_same_bits(stored["q"].dequantize(), fb.fake_quantize(torch.arange(64.0).view(2, 32), "nvfp4"))


def test_the_third_releases_pickles_open_unchanged():
    stored = pickle.loads((THIRD / "objects.pickle").read_bytes())
    for name, table in stored["tables"].items():
        assert table == {key: getattr(fb, name)[key] for key in table}
    for name, q in stored["quantized"].items():
        assert_same_bits(q.dequantize(), fb.fake_quantize(values(4, 40), name))
    assert stored["dosed"] == [fb.dosed("nvidia-nvfp4-1d", "nvidia-nvfp4", 4), fb.dosed("mxfp8", "bf16", alone=True)]
    assert digest(training_step(stored["layer"])) == stored["next_step"]


@pytest.mark.parametrize("release", [SECOND, THIRD], ids=lambda release: release.name)
def test_a_pickled_mixture_of_experts_computes_as_one_converted_today(release):
    @torch.no_grad()
    def logits(model):
        return model(torch.arange(12).view(2, 6) % 8, use_cache=False).logits

    model = migrated(release)["mixture"]
    stored = logits(model)
    assert not torch.equal(logits(fb.revert(model)), stored)
    assert_same_bits(stored, logits(fb.convert(model, "tetrajet-v2", seed=3, attention="flash-attention-3-fp8")))


def test_a_captured_file_opens_whole():
    saved = load_file(SECOND / "tensors.safetensors")
    captured = read_captured(SECOND / "tensors.safetensors")
    assert (len(captured.layers), len(captured.attention), captured.unused) == (3, 1, [])
    for layer in captured.layers:
        assert_same_bits(layer.weight, saved[f"{layer.name}.w"])
        assert_same_bits(layer.inputs, saved[f"{layer.name}.x"])
        assert_same_bits(layer.output_gradient, saved[f"{layer.name}.dy"])
    attention = captured.attention[0].read()
    assert (attention.scale, attention.is_causal) == (8**-0.5, True)
    for role in "qkv":
        assert_same_bits(getattr(attention, role), saved[f"{attention.name}.{role}"])


def test_our_profiles_name_only_parameters_that_exist():
    known = {each.name: each.defaults for each in catalogue.all_notebooks()}
    for path in catalogue.profiles().values():
        for name, value in catalogue.read_parameter_file(path).items():
            assert not isinstance(value, dict) or value.keys() <= known[name].keys(), path
