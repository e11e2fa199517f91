"""`rank_layers`, against quantizing each layer alone, formulas written out here, and compressed-tensors' matcher."""

import copy
import gc
import json
import re

import pytest
import torch
import transformers
from compressed_tensors.utils import match_name, match_named_modules
from hypothesis import given, strategies as st
from safetensors.torch import save_file
from scipy.stats import spearmanr

import fewbits as fb
from fewbits.files.models import Layer
from fewbits.tools.choosing.gradients import gradient_errors
from fewbits.tools.choosing.lines import deployment_lines
from fewbits.tools.choosing.passes import _sampled_labels
from fewbits.tools.choosing.ranking import rank_for_each

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
CONFIGS = {
    "llama": transformers.LlamaConfig(**SIZES, intermediate_size=64, initializer_range=0.1),
    "gpt2": transformers.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0),
    "mixtral": transformers.MixtralConfig(**SIZES, intermediate_size=32, num_key_value_heads=2, num_local_experts=4),
}


def tiny(kind="llama"):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]).eval()


def some_ids(sequences=4, length=32):
    return torch.randint(64, (sequences, length))


def scores_of(ranking):
    return dict(zip(ranking.table.layer, ranking.table.score, strict=True))


def quantized_layers(model):
    return {name for name, module in model.named_modules() if "forward" in vars(module)}


@pytest.fixture(scope="module")
def llama_ranking():
    return fb.rank_layers(tiny(), "nvfp4", [some_ids()])


def test_scores_rank_layers_as_quantizing_each_alone_does():
    model = tiny()
    ids = some_ids(64)
    table = fb.rank_layers(model, "nvfp4", ids.split(16)).table
    with torch.no_grad():
        reference = model(ids).logits.double().log_softmax(-1)
        alone = []
        for name in table.layer:
            ours = fb.convert(model, {name: "nvfp4"})(ids).logits.double().log_softmax(-1)
            alone.append((reference.exp() * (reference - ours)).sum(-1).mean().item())
    assert table.score.is_monotonic_decreasing
    assert spearmanr(table.score, alone).statistic > 0.95
    assert table.score.sum() == pytest.approx(sum(alone), rel=0.25)


def test_a_score_is_the_stated_formula():
    model = torch.nn.Sequential(
        torch.nn.Embedding(64, 32), torch.nn.Linear(32, 48), torch.nn.ReLU(inplace=True), torch.nn.Linear(48, 64)
    )
    ids = some_ids()

    class Keywords(torch.nn.Sequential):
        def get_output_embeddings(self):
            return self[3]

    ranking = fb.rank_layers(Keywords(*model), "nvfp4a16", [{"input_ids": ids, "labels": ids}])
    x = model[0](ids)
    y = model[1](x)
    loss = torch.nn.functional.cross_entropy(model[3](y.relu())[:, :-1].mT, ids[:, 1:], reduction="sum")
    (dy,) = torch.autograd.grad(loss, y)
    change = x @ (fb.fake_quantize(model[1].weight, "nvfp4") - model[1].weight).T
    expected = (dy * change).sum(-1).square().sum().item() / 2 / (4 * 31)
    assert scores_of(ranking) == pytest.approx({"1": expected}, rel=1e-4)
    assert ranking.stretches.mean(axis=1).item() == pytest.approx(expected, rel=1e-4)
    assert ranking.keep(0) == ["3"]


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_captured_file_gives_the_live_models_order_shares_and_list(tmp_path, kind):
    model = tiny(kind)
    ids = some_ids()
    batch = {"input_ids": ids, "labels": ids}
    with fb.capture(model, tmp_path / "step.safetensors"):
        (1024 * model(**batch).loss).backward()
    live = fb.rank_layers(model, "nvfp4", [batch])
    stored = fb.rank_layers(str(tmp_path / "step.safetensors"), "nvfp4")
    assert list(stored.table.layer) == list(live.table.layer)
    assert list(stored.table.share) == pytest.approx(list(live.table.share), rel=1e-3)
    assert stored.keep(0.3) == live.keep(0.3)


@pytest.mark.parametrize("kind", CONFIGS)
def test_the_model_is_left_as_it_was_even_after_an_error(kind):
    model = tiny(kind).train()
    model.lm_head.eval()
    next(model.parameters()).requires_grad_(False)

    def state():
        hooks = [(each.training, len(each._forward_hooks), sorted(vars(each))) for each in model.modules()]
        return hooks, [(each.requires_grad, each.grad, each.sum().item()) for each in model.parameters()]

    ids = some_ids()
    before = state()
    random_state = torch.get_rng_state()
    first = fb.rank_layers(model, "nvfp4", [ids])
    with torch.inference_mode():
        again = fb.rank_layers(model, "nvfp4", ids.clone())
    with pytest.raises(ValueError, match="token ids"):
        fb.rank_layers(model, "nvfp4", [ids, ids.float()])
    assert state() == before
    assert torch.equal(torch.get_rng_state(), random_state)
    assert first.table.equals(again.table)  # no dropout
    assert not first.table.equals(fb.rank_layers(model, "nvfp4", [ids], seed=1).table)


def test_a_bf16_model_and_autocast_give_nearly_the_same_scores():
    ids = some_ids(16)
    batch = {"input_ids": ids, "labels": ids}
    expected = scores_of(fb.rank_layers(tiny().bfloat16().float(), "nvfp4a16", batch))
    assert scores_of(fb.rank_layers(tiny().bfloat16(), "nvfp4a16", batch)) == pytest.approx(expected, rel=0.05)
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = fb.rank_layers(tiny().bfloat16().float(), "nvfp4a16", batch)
    assert scores_of(under_autocast) == pytest.approx(expected, rel=0.05)


def test_padding_changes_nothing():
    model = tiny()
    ids = some_ids(1)
    padded = torch.cat([ids, some_ids(1, 9)], 1)
    mask = (torch.arange(41) < 32)[None].long()
    plain = fb.rank_layers(model, "nvfp4a16", {"input_ids": ids, "labels": ids})
    for labels in (padded, padded.masked_fill(mask == 0, -100)):
        with_padding = fb.rank_layers(
            model, "nvfp4a16", {"input_ids": padded, "attention_mask": mask, "labels": labels}
        )
        assert scores_of(with_padding) == pytest.approx(scores_of(plain), rel=1e-3)
    assert fb.rank_layers(model, "nvfp4", {"input_ids": padded, "attention_mask": mask}).table.tokens.eq(32).all()


def test_labels_are_drawn_from_the_distribution():
    probabilities = torch.tensor([0.0, 0.7, 0.0, 0.2, 0.1, 0.0])
    labels = _sampled_labels(probabilities.expand(1, 20000, 6), torch.Generator().manual_seed(0))
    assert (labels.flatten().bincount(minlength=6) / 20000).tolist() == pytest.approx(probabilities.tolist(), rel=0.07)


def test_memory_does_not_grow_with_the_batches():
    held = []

    def batches():
        for index in range(12):
            if index in (2, 11):
                gc.collect()
                tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
                held.append((len(tensors), sum(each.numel() for each in tensors)))
                del tensors
            yield some_ids()

    assert fb.rank_layers(tiny(), "nvfp4", batches()).tokens == 12 * 4 * 32
    assert held[0] == held[1]


@given(st.floats(0, 1), st.sampled_from(["group", "kind", "block"]))
def test_a_list_fits_its_budget_and_splits_nothing_that_servers_fuse(llama_ranking, budget, by):
    kept = llama_ranking.keep(budget, by)
    assert kept[-1] == "lm_head"
    assert llama_ranking.kept_share(kept) <= budget + 1e-6
    for fused in (("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), ("mlp.gate_proj", "mlp.up_proj")):
        for block in range(2):
            assert len({f"model.layers.{block}.{part}" in kept for part in fused}) == 1


def test_the_worst_for_its_size_is_kept_first_and_bits_count_the_scales(llama_ranking):
    groups = llama_ranking.table.groupby("group")[["score", "weights"]].sum()
    worst = (groups.score / groups.weights).idxmax()
    kept = llama_ranking.keep(groups.weights[worst] / groups.weights.sum())
    assert set(kept) == {*llama_ranking.table.layer[llama_ranking.table.group == worst], "lm_head"}
    assert llama_ranking.bits([]) == 4.5 + 14 * 32 / groups.weights.sum()
    assert llama_ranking.bits(llama_ranking.keep(1)) == 16
    assert all(name.startswith(("model.layers.1.", "lm_head")) for name in llama_ranking.last_blocks())
    assert llama_ranking.kept_share(llama_ranking.last_blocks()) == 0.5


@pytest.mark.parametrize("budget", [0, 0.2, 0.6])
def test_compressed_tensors_and_convert_skip_exactly_the_listed_layers(llama_ranking, tmp_path, budget):
    model = tiny()
    kept = llama_ranking.keep(budget)
    others = {name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)} - set(kept)
    assert len(others) == 15 - len(kept)
    assert {name for name, _ in match_named_modules(model, ["Linear"], kept)} == others
    assert quantized_layers(fb.convert(copy.deepcopy(model), "nvfp4", skip=kept)) == others

    file = tmp_path / "it's.json"
    file.write_text(json.dumps(kept))
    lines = deployment_lines(llama_ranking, kept, str(file))
    assert [compile(source, tool, "exec").co_filename for tool, source in lines.items()][1:] == [
        "llm-compressor",
        "ModelOpt",
    ]
    exec(lines["fewbits"], {"model": model})
    assert quantized_layers(model) == others


def test_a_blocks_experts_stay_together_under_any_librarys_names():
    ranking = fb.rank_layers(tiny("mixtral"), "nvfp4", [some_ids()])
    kept = ranking.keep(0.7)
    counts = sorted(sum(f"layers.{block}.mlp.experts." in name for name in kept) for block in range(2))
    assert counts == [0, 8]
    namespace = {"keep": list(kept)}
    exec(re.search(r"keep \+=.*", deployment_lines(ranking, kept, "keep.json")["llm-compressor"])[0], namespace)
    for block in range(2):
        experts = f"model.layers.{block}.mlp.experts"
        is_ignored = any(match_name(f"{experts}.2.gate_proj", target) for target in namespace["keep"])
        assert is_ignored == (f"{experts}.0.down_proj" in kept)


def test_gradients_have_bias_from_a_second_copy_and_noise_from_stochastic_rounding():
    layer = Layer("layer", torch.randn(32, 64), torch.randn(128, 64), torch.randn(128, 32))
    both = "unquantized *_w.scheme=nvfp4"
    forward = fb.fake_quantize(layer.weight, "nvfp4")
    backward = fb.fake_quantize(layer.weight.T, "nvfp4").T
    mismatch = (layer.output_gradient @ (backward - forward)).norm() / (layer.output_gradient @ forward).norm()
    dgrad, wgrad = gradient_errors(layer, both, 4)
    assert (dgrad["bias"], dgrad["noise"]) == pytest.approx((mismatch.item(), 0), abs=1e-5)
    assert (wgrad["bias"], wgrad["noise"]) == pytest.approx((0, 0), abs=1e-5)
    dgrad, _ = gradient_errors(layer, f"{both} dgrad_w.source=requantized dgrad_w.rounding=stochastic", 32)
    assert abs(dgrad["bias"]) < dgrad["noise"] / 4


def test_only_a_training_recipe_gets_the_gradients_errors(tmp_path):
    layer = Layer("layer", torch.randn(32, 64), torch.randn(128, 64), torch.randn(128, 32))
    file = tmp_path / "step.safetensors"
    save_file({"layer.x": layer.inputs, "layer.w": layer.weight, "layer.dy": layer.output_gradient}, file)
    training, serving = rank_for_each(file, ["nvidia-nvfp4-1d", "nvfp4"])
    for row in gradient_errors(layer, "nvidia-nvfp4-1d", 4):
        assert training.table[f"{row['gemm']}_bias"].item() == pytest.approx(row["bias"])
        assert training.table[f"{row['gemm']}_noise"].item() == pytest.approx(row["noise"])
    assert training.table.score.item() == pytest.approx(serving.table.score.item())
    assert "dgrad_bias" not in serving.table
    assert "dgrad_bias" not in fb.rank_layers(file, "nvidia-nvfp4-1d", draws=0).table


def test_what_cannot_be_ranked_is_refused_or_named(tmp_path, llama_ranking):
    model = tiny()
    ids = some_ids()
    file = tmp_path / "step.safetensors"
    forward_only = {"a.x": torch.randn(32, 16), "a.w": torch.randn(8, 16)}
    save_file(forward_only, file)
    refusals = {
        "has a dy": (file, "nvfp4"),
        "Leave batches out": (file, "nvfp4", [ids]),
        "needs batches": (model, "nvfp4"),
        "no token to predict": (model, "nvfp4", []),
        "fp8-dynamic": (model, "fp8", [ids]),
        "labels must be": (model, "nvfp4", {"input_ids": ids, "labels": ids[:, :5]}),
        "must return logits": (model.model, "nvfp4", [ids]),
        "overflows under": (model, "fp8-row fprop.accumulator=ada-mma-fp16", [ids]),
        "fb.revert": (fb.convert(tiny(), "nvfp4"), "nvfp4", [ids]),
    }
    for message, arguments in refusals.items():
        with pytest.raises(ValueError, match=message):
            fb.rank_layers(*arguments)
    with pytest.raises(ValueError, match="from 0 to 1"):
        llama_ranking.keep(5)

    save_file(forward_only | {"b.x": torch.randn(32, 16), "b.w": torch.randn(8, 16), "b.dy": torch.randn(32, 8)}, file)
    with pytest.warns(UserWarning, match=r"score 0 untested: a\."):
        assert list(fb.rank_layers(file, "nvfp4").table.share) == [1, 0]
