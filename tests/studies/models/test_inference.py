"""Scoring converted language models, against computations written out here."""

import copy
import hashlib

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import fewbits as fb
from fewbits.specs.attention_recipes import get_attention_recipe
from fewbits.studies.jobs import Pool, Store, job_key
from fewbits.studies.models import inference, language_model
from fewbits.studies.models.forward_recipes import BLOCK_SCALED, block_scaled, inference_recipe
from fewbits.studies.models.studied_model import open_model
from fewbits.studies.models.training import safe_fp16_target
from support import InProcess

SMALL = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
CONFIGS = {
    "llama": transformers.LlamaConfig(**SMALL, intermediate_size=96),
    "gpt2": transformers.GPT2Config(**SMALL, bos_token_id=0, eos_token_id=0),
    "mixtral": transformers.MixtralConfig(**SMALL, intermediate_size=32, num_key_value_heads=2, num_local_experts=4),
}


def saved_model(folder, kind):
    network = transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]).eval().requires_grad_(False)
    network.save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({str(number): number for number in range(64)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return network, language_model.source_of(open_model(str(folder)))


def fp16(target):
    return fb.get_recipe(f"unquantized fprop_*.scheme=fp8-row fprop_*.target={target} fprop.accumulator=ada-mma-fp16")


@pytest.mark.parametrize("kind", CONFIGS)
def test_scores_equal_a_direct_computation_and_overflow_is_counted(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(inference, "BATCH_TOKENS", 32)  # so that the sequences take an uneven two batches
    (network, source), ids = saved_model(tmp_path, kind), torch.randint(64, (3, 16))
    layers, head = list(language_model.describe_layers(network).layer), ("lm_head",)
    arms = {"wild": inference.Arm(fp16(448), head, ids), "safe": inference.Arm(fp16(14), head, ids)}
    scores, overflow = inference.score_all(arms, source, layers, InProcess())

    reference, logits = network(ids).logits.double(), fb.convert(copy.deepcopy(network), fp16(14))(ids).logits.double()
    safe, wild = (scores[scores.arm == arm] for arm in ("safe", "wild"))
    distributions = (torch.distributions.Categorical(logits=each) for each in (reference, logits))
    assert safe.kl.tolist() == pytest.approx(
        torch.distributions.kl_divergence(*distributions).mean(1).tolist(), rel=0.02
    )
    assert safe.top1.tolist() == (logits.argmax(2) == reference.argmax(2)).double().mean(1).tolist()
    assert safe.unquantized_loss.mean() == pytest.approx(network(ids, labels=ids).loss.item(), rel=1e-5)
    assert not safe.overflowed.any()
    assert wild.overflowed.all()
    assert wild.kl.isna().all()

    outputs = []
    first = fb.convert(network, fp16(448)).get_submodule(layers[0])
    first.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    network(ids)
    shares = overflow.set_index(["arm", "layer"]).share
    assert shares["wild", layers[0]] == pytest.approx((~outputs[0].isfinite()).double().mean().item())
    assert shares["wild"].max() < 1  # later layers were given finite inputs
    assert shares["safe"].max() == 0


def test_experts_are_layers_with_keys_of_their_own_and_other_weights_are_reported(tmp_path):
    (mixtral, mixed), (llama, dense) = (saved_model(tmp_path / kind, kind) for kind in ("mixtral", "llama"))
    assert (mixed.experts, dense.experts) == (True, None)
    kinds = language_model.describe_layers(mixtral).groupby("kind").weights.sum()
    assert kinds["model.layers.*.mlp.experts.*.down_proj"] == 2 * 4 * 32 * 64
    assert kinds.sum() == 2 * (4 * 3 * 32 * 64 + 4 * 64 * 64)
    assert language_model.unreached_share(mixtral) == language_model.unreached_share(llama) == 0
    mixtral.model.other = torch.nn.Parameter(torch.zeros(2, kinds.sum() // 2))
    assert language_model.unreached_share(mixtral) == 0.5

    ids, layers = torch.randint(64, (2, 16)), list(language_model.describe_layers(mixtral).layer)
    arms = {name: inference.Arm(fp16(448), ("lm_head", "self_attn", *name.split()), ids) for name in ("", "experts")}
    scores, overflow = inference.score_all(arms, mixed, layers, InProcess())
    assert scores.kl[scores.arm == "experts"].tolist() == [0, 0]
    assert scores.overflowed[scores.arm == ""].all()
    assert overflow.layer[overflow.share > 0].str.contains("experts").all()


def test_attention_is_scored_and_does_not_outlast_its_job():
    source, ids = language_model.Source(None, "any"), torch.randint(256, (2, 16))
    plain, attention = fb.RECIPES["unquantized"], get_attention_recipe("flash-attention-3-fp8")
    arms = {
        "alone": inference.Arm(None, ("lm_head",), ids, attention),
        "skipping": inference.Arm(plain, ("*",), ids, attention),
        "without": inference.Arm(plain, ("*",), ids),
    }
    kl = inference.score_all(arms, source, [], InProcess())[0].groupby("arm").kl.sum()
    assert kl["alone"] == kl["skipping"] > kl["without"] == 0


def test_a_scheme_stands_for_a_recipe():
    assert inference_recipe("mxfp8") == fb.RECIPES["mxfp8"]
    recipe = inference_recipe(" FP8_block  fprop_w.block=128x128")
    assert recipe.settings("fprop") == fb.RECIPES["deepseek-fp8"].settings("fprop")
    with pytest.raises(ValueError, match="Did you mean 'fp8-block'"):
        inference_recipe("fp8-blok")


def test_every_block_scaled_scheme_is_a_recipe_and_the_released_ones_keep_their_keys():
    assert {"fp8-block", "nvint4", "mxfp6-e2m3-ceil"} < set(BLOCK_SCALED)
    for name in BLOCK_SCALED:
        fb.convert(torch.nn.Linear(8, 8), block_scaled(name, square=True))
    changes = (
        "fprop_*.scheme=mxfp4 fprop_w.block=32x32 fprop_*.scale_rule=ceil fprop.accumulator=blackwell-tcgen05-fp32"
    )
    assert job_key(block_scaled("mxfp4-ceil", square=True)) == job_key(fb.get_recipe(f"unquantized {changes}"))
    with pytest.raises(ValueError, match="Give it in `recipes`"):
        block_scaled("fp8-row")


def test_a_second_sweep_resumes_and_other_weights_do_not(tmp_path):
    (_, source), counts = saved_model(tmp_path / "model", "llama"), []
    sweep = Pool(Store.at(str(tmp_path / "jobs")), workers=1, progress=lambda *pair: counts.append(pair))
    arms = {"safe": inference.Arm(fp16(14), ("lm_head",), torch.randint(64, (2, 16)))}
    first, second = (inference.score_all(arms, source, [], sweep)[0] for _ in range(2))
    assert first.equals(second)
    assert counts == [(0, 1), (1, 1), (1, 1)]
    assert saved_model(tmp_path / "model", "llama")[1].digest != source.digest
    with pytest.raises(RuntimeError, match="other weights"):
        language_model.load(source)


@pytest.mark.parametrize("products", [32, 64, 128, 576, 1536, 4096, 16384])
@pytest.mark.parametrize("accumulator", ["hopper-wgmma-fp16", "ada-mma-fp16", "blackwell-tcgen05-fp16"])
def test_the_worst_case_target_cannot_overflow_and_is_not_timid(products, accumulator):
    target = inference.worst_case_target(products)
    rows = target * (1 - torch.rand(64, 1).square() * torch.rand(64, products)).float()
    rows[0] = target
    q = fb.quantize(rows, "fp8-row", target=target)
    assert q.elements.max() == target
    assert fb.gemm(q, q, accumulator).isfinite().all()
    assert products * (1.5 * target) ** 2 > 65504


def test_sequences_are_separate_stretches_and_a_short_text_gives_two():
    def count_up(text):
        return list(range(len(text)))

    sequences = language_model.sample_sequences(count_up, "x" * 1000, 256, 32, seed=1)
    assert sequences.shape == (8, 32)
    assert sequences.unique().numel() == 256
    assert not torch.equal(sequences, language_model.sample_sequences(count_up, "x" * 1000, 256, 32, seed=2))
    assert language_model.sample_sequences(count_up, "x" * 41, 256, 32, seed=1).shape == (2, 20)
    with pytest.raises(ValueError, match="at least 16"):
        language_model.sample_sequences(count_up, "short", 256, 32, seed=1)


def test_the_released_rules_keep_their_values_and_lie_under_one_bound():
    assert [inference.worst_case_target(n) for n in (32, 128, 1536, 16384)] == [44, 22, 6, 1.5]
    assert [safe_fp16_target(n) for n in (1, 128, 1024, 1536, 16384)] == [112, 14, 3.5, 3.5, 0.875]
    assert all(safe_fp16_target(n) <= inference.worst_case_target(n) for n in range(1, 20000, 7))


def test_weights_are_hashed_once(tmp_path, monkeypatch):
    file_digest, hashed = hashlib.file_digest, []
    monkeypatch.setattr(hashlib, "file_digest", lambda file, kind: hashed.append(file.name) or file_digest(file, kind))
    language_model.load(saved_model(tmp_path, "llama")[1])
    assert hashed.count(str(tmp_path / "model.safetensors")) == 1
