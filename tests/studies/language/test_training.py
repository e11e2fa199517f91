"""The notebooks' own training function, and its corpus."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats

import fewbits as fb
from fewbits.files.corpus import Corpus, read_corpus
from fewbits.studies.language import language_model, training
from fewbits.studies.language.studied_model import open_model
from fewbits.studies.language.training import Training, split_corpus

CORPUS = Corpus("pangram", b"pack my box with five dozen liquor jugs. " * 900)
SMALL = Training(CORPUS, (8, 12), 2, 0.01, width=32, depth=1, context=16, batch=4, held_out_batches=2, warm_steps=30)
PLAIN = fb.RECIPES["unquantized"]
STOCHASTIC = fb.RECIPES["nvfp4-requant-sr"]


def test_the_model_learns_to_use_its_context_and_the_seed_and_recipe_matter():
    losses = [SMALL(recipe, seed)[12]["held_out"] for seed in (0, 1) for recipe in (PLAIN, STOCHASTIC)]
    assert max(losses) < stats.entropy(np.bincount(list(CORPUS.content)))
    assert len(set(losses)) == 4


def test_reading_off_a_shorter_length_changes_nothing_after_it():
    both = SMALL(STOCHASTIC, 0)
    assert both == replace(SMALL, lengths=[8])(STOCHASTIC, 0) | replace(SMALL, lengths=[12])(STOCHASTIC, 0)


def test_an_arm_continues_exactly_where_the_shared_steps_stopped():
    assert SMALL(PLAIN, 0)[12]["held_out"] == replace(SMALL, warm_steps=34)(PLAIN, 0)[8]["held_out"]


def test_the_rate_rises_stays_and_falls_and_the_later_half_is_averaged(monkeypatch):
    rates = []
    monkeypatch.setattr(training, "take_step", lambda *step: rates.append(step[-1]) or len(rates))
    result = replace(SMALL, lengths=[20], ending_steps=4, rate=4, warm_steps=0)(PLAIN, 0)
    assert rates == [2, *[4] * 16, 3, 2, 1]
    assert result[20]["averaged"] == np.mean(range(9, 17))


def test_doses_0_and_1_train_to_the_plain_recipes_losses():
    for dose, same in ((0, "nvfp4-same-axis"), (1, "nvfp4-1d")):
        assert SMALL(fb.dosed("nvfp4-1d", "nvfp4-same-axis", dose), 0) == SMALL(fb.RECIPES[same], 0)


def test_a_run_that_overflows_or_blows_up_has_diverged():
    overflowing = fb.get_recipe("unquantized *.scheme=fp8-row *.accumulator=hopper-wgmma-fp16")
    assert math.isnan(SMALL(overflowing, 0)[8]["held_out"])
    assert math.isfinite(SMALL(overflowing.changed("*.target=14"), 0)[8]["held_out"])
    assert math.isnan(replace(SMALL, rate=5, warm_steps=0)(PLAIN, 0)[12]["held_out"])


def test_a_loss_over_tokens_is_held_to_the_vocabularys_limit(monkeypatch):
    class Wide(training.Transformer):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.head = torch.nn.Linear(32, 100_000, bias=False)

    monkeypatch.setattr(training, "Transformer", Wide)
    untrained = replace(SMALL, lengths=[2], rate=1e-9, warm_steps=0, batch=1)
    assert untrained(PLAIN, 0)[2]["held_out"] > 2 * math.log(256)


def test_fine_tuning_trains_the_blocks_under_the_recipe_and_leaves_the_loaded_model_alone():
    source = open_model("synthetic", 0).source()
    tuning = replace(SMALL, lengths=[2, 6], rate=1e-3, warm_steps=0, pretrained=source)
    before = {name: x.clone() for name, x in language_model.resident_network(source).state_dict().items()}
    plain = tuning(PLAIN, 0)
    assert plain[6]["held_out"] < plain[2]["held_out"] != tuning(STOCHASTIC, 0)[2]["held_out"]
    assert all(torch.equal(x, before[name]) for name, x in language_model.resident_network(source).state_dict().items())


def test_held_out_bytes_are_never_trained_on():
    training, held_out = split_corpus(bytes(chunk for chunk in range(40) for _ in range(1024)))
    assert held_out.unique().tolist() == [0, 10, 20, 30]
    assert not torch.isin(training, held_out).any()


def test_a_folder_is_read_in_order_without_its_binary_and_hidden_files(tmp_path):
    (tmp_path / "b.txt").write_bytes(b"\xef\xbb\xbf" + b"b\r\n" * 20000)
    (tmp_path / "a.txt").write_text("a")
    (tmp_path / "image.png").write_bytes(b"\x89PNG\0")
    (tmp_path / ".secret").write_text("hidden")
    corpus = read_corpus(str(tmp_path))
    assert (corpus.content, corpus.left_out) == (b"a\n" + b"b\n" * 20000, 1)
    with pytest.raises(ValueError, match="at least 32 KiB"):
        read_corpus(str(tmp_path / "a.txt"))
    assert Path(json.__file__).read_bytes()[:200] in read_corpus("default").content
