"""`rank_layers`, against quantizing each layer alone, formulas written out here, and compressed-tensors' matcher."""

import copy
import gc
import json
import sys
from collections import OrderedDict
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
import transformers
from compressed_tensors.utils import match_name, match_named_modules
from hypothesis import given, strategies as st
from safetensors.torch import save_file
from scipy.stats import spearmanr
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper

import fewbits as fb
from fewbits.files.hub import Layer
from fewbits.tools.choosing.gradients import gradient_errors
from fewbits.tools.choosing.lines import as_served, cautions, deployment_lines, file_names, in_words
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


def test_a_blocks_experts_stay_together_and_the_saved_config_ignores_them_as_vllm_names_them(tmp_path, monkeypatch):
    ranking = fb.rank_layers(tiny("mixtral"), "fp8-dynamic", [some_ids()])
    kept = ranking.keep(0.7)
    counts = [sum(f"layers.{block}.mlp.experts." in name for name in kept) for block in range(2)]
    assert sorted(counts) == [0, 8]

    monkeypatch.chdir(tmp_path)
    (tmp_path / "list.json").write_text(json.dumps(kept))
    library = Mock()
    for module in ("llmcompressor", "llmcompressor.modifiers.quantization"):
        monkeypatch.setitem(sys.modules, module, library)
    config = tmp_path / "quantized/config.json"
    model = Mock(save_pretrained=lambda _: config.write_text('{"quantization_config": {"ignore": []}}'))
    exec(deployment_lines(ranking, kept, "list.json")["llm-compressor"], {"model": model})
    given = library.QuantizationModifier.call_args.kwargs["ignore"]
    saved = json.loads(config.read_text())["quantization_config"]["ignore"]
    for block, count in enumerate(counts):
        names = [(f"model.layers.{block}.mlp.experts.2.gate_proj", given)]
        names += [(f"model.layers.{block}.block_sparse_moe.experts.0.{part}", saved) for part in ("w1", "w3", "w2")]
        for name, ignore in names:
            assert any(match_name(name, target) for target in ignore) == bool(count)


def test_no_lines_are_saved_for_a_quantizer_that_would_reach_no_layer(tmp_path):
    model = tiny("gpt2")
    ids = some_ids()
    assert not list(match_named_modules(model, ["Linear"], ["lm_head"]))
    with fb.capture(model, tmp_path / "step.safetensors"):
        model(ids, labels=ids).loss.backward()
    for ranking in (fb.rank_layers(model, "nvfp4", ids), fb.rank_layers(tmp_path / "step.safetensors", "nvfp4")):
        assert list(deployment_lines(ranking, [], "list.json")) == ["fewbits", "ModelOpt"]
        assert any("Conv1D" in sentence for sentence in cautions(ranking))


def test_a_list_in_words_its_file_and_blocks_that_do_not_fit(llama_ranking):
    kept = [f"model.layers.{name}" for name in ("0.self_attn.k_proj", "0.mlp.down_proj", "1.mlp.down_proj")]
    assert in_words(llama_ranking, kept) == "self_attn.qkv_proj in block 0; mlp.down_proj in blocks 0, 1; lm_head"
    assert len(set(file_names(["nvfp4 *.scale=1", "nvfp4 ?.scale=1"]).values())) == 2
    assert "divide" not in " ".join(cautions(llama_ranking))
    assert "in 14 of the layers" in next(cautions(replace(llama_ranking, recipe=fb.get_recipe("w4a16"))))


def test_block_fp8_is_judged_as_it_is_served():
    names = ["ct-fp8-block", "ct-fp8-block-deepgemm", "nvfp4", "fp8-block"]
    assert list(map(as_served, names)) == ["ct-fp8-block-deepgemm", *names[1:]]


def test_predicted_scores_are_those_that_a_list_leaves(llama_ranking):
    table = llama_ranking.table
    kept = llama_ranking.keep(0.2)
    assert llama_ranking.predicted(kept).mean() == pytest.approx(table.score[~table.layer.isin(kept)].sum())


class HandWritten(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(64, 32)
        self.fc = torch.nn.Linear(32, 32)
        self.blocks = torch.nn.ModuleList(
            torch.nn.Sequential(OrderedDict(fc=torch.nn.Linear(32, 32), act=torch.nn.GELU())) for _ in range(3)
        )
        self.lm_head = torch.nn.Linear(32, 64)

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = x + block(x)
        return self.lm_head(self.fc(x))


@pytest.mark.parametrize("kind", CheckpointImpl, ids=lambda kind: kind.name)
@pytest.mark.filterwarnings("error::UserWarning")
def test_activation_checkpointing_changes_no_score(kind):
    model = HandWritten()
    ids = some_ids()
    expected = scores_of(fb.rank_layers(model, "nvfp4", ids))
    model.blocks = torch.nn.ModuleList(checkpoint_wrapper(block, kind) for block in model.blocks)
    assert scores_of(fb.rank_layers(model, "nvfp4", ids)) == pytest.approx(expected, rel=1e-5)
    assert all(each.grad is None and each.requires_grad for each in model.parameters())


def test_a_list_spares_the_share_that_it_holds_though_names_repeat():
    model = HandWritten()
    ranking = fb.rank_layers(model, "nvfp4", some_ids())
    kept = ["fc", *ranking.spared]
    assert (kept, ranking.kept_share(kept)) == (["fc", "lm_head"], 0.25)
    assert quantized_layers(fb.convert(model, "nvfp4", skip=kept)) == {f"blocks.{block}.fc" for block in range(3)}


def test_experts_out_of_reach_are_refused_and_other_layers_are_named_and_listed():
    sizes = {"intermediate_size": 32, "intermediate_size_mlp": 32, "num_key_value_heads": 2, "head_dim": 16}
    config = transformers.Llama4TextConfig(**SIZES, **sizes, num_local_experts=2, pad_token_id=0)
    with pytest.raises(ValueError, match=r"Cannot rank model.layers.\*.feed_forward.experts.gate_up_proj"):
        fb.rank_layers(transformers.Llama4ForCausalLM(config), "nvfp4", some_ids())
    model = HandWritten()
    model.fc.forward = lambda x: x
    with pytest.warns(UserWarning, match=r"Not ranked \(its forward is replaced\): fc"):
        assert fb.rank_layers(model, "nvfp4", some_ids()).keep(0) == ["fc", "lm_head"]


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
