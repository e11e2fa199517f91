"""Scoring converted language models, against computations written out here."""

import copy
import hashlib
from dataclasses import replace

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import fewbits as fb
from fewbits.studies.headroom import fitting_target, worst_case_target
from fewbits.studies.jobs import Pool, Store, job_key
from fewbits.studies.language import language_model, scoring
from fewbits.studies.language.scoring import Scorer
from fewbits.studies.language.studied_model import open_model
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
    return network, open_model(str(folder))


def fp16(target):
    return fb.get_recipe(f"unquantized fprop_*.scheme=fp8-row fprop_*.target={target} fprop.accumulator=ada-mma-fp16")


@pytest.mark.parametrize("kind", CONFIGS)
def test_scores_equal_a_direct_computation_and_overflow_is_counted(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(scoring, "BATCH_TOKENS", 32)  # so that the sequences take an uneven two batches
    (network, studied), ids = saved_model(tmp_path, kind), torch.randint(64, (3, 16))
    scorer = Scorer(studied, 16, InProcess())
    layers = list(scorer.layers.layer)
    scores, overflow = scorer.score({"wild": scorer.arm(fp16(448), ids), "safe": scorer.arm(fp16(14), ids)})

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


def test_experts_are_layers_and_other_weights_are_reported(tmp_path):
    mixtral, studied = saved_model(tmp_path, "mixtral")
    scorer, ids = Scorer(studied, 16, InProcess()), torch.randint(64, (2, 16))
    assert scorer.layers.k[scorer.layers.layer.str.contains(r"experts\.\d\.down_proj")].tolist() == 2 * 4 * [32]
    assert scoring.unreached_share(mixtral) == 0
    mixtral.model.other = torch.nn.Parameter(torch.zeros(2, 4 * 3 * 32 * 64 + 4 * 64 * 64))
    assert scoring.unreached_share(mixtral) == 0.5

    arms = {
        "experts": scorer.arm(fp16(448), ids, ["self_attn"]),
        "none": scorer.arm(fp16(448), ids, list(scorer.layers.layer)),
    }
    scores, overflow = scorer.score(arms)
    assert scores.kl[scores.arm == "none"].tolist() == [0, 0]
    assert scores.overflowed[scores.arm == "experts"].all()
    assert overflow.layer[overflow.share > 0].str.contains("experts").all()


def test_attention_is_scored_and_does_not_outlast_its_job():
    scorer, ids = Scorer(open_model("synthetic"), 16, InProcess()), torch.randint(256, (2, 16))
    attention = fb.get_attention_recipe("flash-attention-3-fp8")
    arms = {
        "alone": scorer.arm(None, ids, attention=attention),
        "skipping": scorer.arm(fp16(14), ids, list(scorer.layers.layer), attention),
        "without": scorer.arm(None, ids),
    }
    kl = scorer.score(arms)[0].groupby("arm").kl.sum()
    assert kl["alone"] == kl["skipping"] > kl["without"] == 0


def test_a_second_run_resumes_and_equal_recipes_share_their_jobs(tmp_path):
    counts, ids = [], torch.randint(64, (2, 16))
    pool = Pool(Store.at(str(tmp_path / "jobs")), workers=1, progress=lambda *pair: counts.append(pair))
    scorer = Scorer(saved_model(tmp_path / "model", "llama")[1], 16, pool)
    arms = {"one": scorer.arm(fp16(14), ids), "the same": scorer.arm(fp16(7).changed("fprop_*.target=14"), ids)}
    first = scorer.score(arms)[0]
    assert counts[0] == (0, 1)
    counts.clear()
    assert scorer.score(arms)[0].equals(first)
    assert set(counts) == {(1, 1)}


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"])
def test_a_change_to_any_of_the_models_files_changes_the_key(tmp_path, file):
    studied = saved_model(tmp_path, "llama")[1]
    source = studied.source()
    (tmp_path / "README.md").write_text("Notes change nothing.")
    assert job_key(studied.source()) == job_key(source)
    with (tmp_path / file).open("ab") as stream:
        stream.write(b" ")
    assert job_key(studied.source()) != job_key(source)
    with pytest.raises(RuntimeError, match="Other weights, another config or another tokenizer"):
        source.load()


def test_a_scoring_jobs_key_covers_each_of_its_inputs():
    class Keys(InProcess):
        def run(self, job, shared, jobs):
            seen.update(jobs)
            return dict.fromkeys(jobs, b'{"sequences": [{"loss": 0}], "overflow": {}}')

    seen, ids = set(), torch.randint(255, (2, 16))
    scorer = Scorer(open_model("synthetic"), 16, Keys())
    arm = scorer.arm(fp16(14), ids)
    changes = {"recipe": fp16(7), "skip": ("mlp",), "sequences": ids + 1}
    changes["attention"] = fb.get_attention_recipe("vllm-fp8")
    scorer.score({"plain": arm} | {name: replace(arm, **{name: value}) for name, value in changes.items()})
    for source in (open_model("synthetic", seed=1).source(), replace(scorer.source, loader="transformers 0")):
        scorer.source = source
        scorer.score({"plain": arm})
    assert len(seen) == 7
    with pytest.raises(RuntimeError, match="Install transformers 0"):
        scorer.source.load()


@pytest.mark.parametrize("products", [32, 64, 128, 576, 1536, 4096, 16384])
@pytest.mark.parametrize("accumulator", ["hopper-wgmma-fp16", "ada-mma-fp16", "blackwell-tcgen05-fp16"])
def test_the_worst_case_target_cannot_overflow_and_is_not_timid(products, accumulator):
    target = worst_case_target(products)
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


def test_the_fitting_target_is_the_highest_that_leaves_half_of_fp16_free():
    ones = torch.ones(2, 4096)
    target = fitting_target(ones, ones)
    assert 4096 * target**2 <= 65504 / 2 < 4096 * (2 * target) ** 2
    assert fitting_target(torch.eye(4096)[:2], ones) == 112


def test_weights_are_hashed_once(tmp_path, monkeypatch):
    file_digest, hashed = hashlib.file_digest, []
    monkeypatch.setattr(hashlib, "file_digest", lambda file, kind: hashed.append(file.name) or file_digest(file, kind))
    language_model.load(saved_model(tmp_path, "llama")[1].source())
    assert hashed.count(str(tmp_path / "model.safetensors")) == 1
