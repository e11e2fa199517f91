"""Trying lists of kept layers, and choosing among formats."""

import math

import numpy as np
import pandas as pd
import pytest
import torch

import fewbits as fb
from fewbits.reporting.layer_map import layer_map
from fewbits.studies.models import language_model
from fewbits.studies.models.scoring import Scorer
from fewbits.studies.models.studied_model import open_model
from fewbits.tools.choosing import candidates as c
from fewbits.tools.choosing.timed import ranking_and_forward
from support import InProcess


@pytest.fixture(scope="module")
def scorer():
    return Scorer(open_model("synthetic"), 16, InProcess())


@pytest.fixture(scope="module")
def rankings(scorer):
    return c.rank_model(scorer, ["nvfp4", "w4a16", "fp8-dynamic"], torch.arange(64).view(4, 16))


@pytest.mark.parametrize("length", [20, 90, 120])
def test_the_two_sets_share_no_token_even_in_a_short_text(scorer, length):
    scored, ranked = scorer.two_sets("text", "".join(map(chr, range(length))), 48, seed=0)
    assert scored.shape == ranked.shape
    assert len(scored) >= 2
    assert torch.cat([scored, ranked]).unique().numel() == 2 * scored.numel()


def test_a_measured_point_is_the_converted_models_kl(scorer, rankings):
    ids = torch.randint(256, (2, 16))
    tried = c.candidates({"nvfp4": rankings["nvfp4"]}, [0.2], with_usual_rule=["nvfp4"])
    caches = c.with_caches(rankings["nvfp4"], "nvfp4", 0.2, ["fp8-kv-cache"])
    scores, cached = c.measure([tried, caches], rankings, scorer, ids)
    assert list(scores.rule.unique()) == [c.BY_SCORE, c.LAST_BLOCKS]

    network, _ = language_model.load(scorer.source)
    reference = network(ids).logits.double().log_softmax(-1)
    for rows, attention in ((scores[scores.budget == 0.2], None), (cached[cached.format == "nvfp4"], "fp8-kv-cache")):
        fb.convert(network, "nvfp4", skip=rankings["nvfp4"].keep(0.2), attention=attention)
        ours = network(ids).logits.double().log_softmax(-1)
        assert list(rows.kl) == pytest.approx((reference.exp() * (reference - ours)).sum(-1).mean(1).tolist(), rel=1e-3)


def test_a_predicted_point_is_the_share_of_the_scores_that_is_left(rankings):
    predicted = c.predict(c.candidates(rankings, [0, 0.2], []), rankings).groupby(["format", "budget"]).kl.mean()
    table = rankings["nvfp4"].table
    assert predicted["nvfp4", 0] == pytest.approx(1)
    assert predicted["nvfp4", 0.2] == pytest.approx(table.share[~table.layer.isin(rankings["nvfp4"].keep(0.2))].sum())


def test_only_the_narrowest_contend_and_ragged_blocks_are_counted(rankings):
    assert c.narrowest(rankings, list(rankings)) == ["nvfp4", "w4a16"]
    assert [c.ragged_layers(each) for each in rankings.values()] == [0, 3, 0]  # down_proj has 320 inputs
    assert rankings["w4a16"].table.bits.min() == fb.DEPLOYMENTS["w4a16"].bits_per_weight
    assert len(set(c.file_names(["nvfp4 *.scale=1", "nvfp4 ?.scale=1"]).values())) == 2


def choice(**kl):
    return c.choose(pd.DataFrame(kl).rename_axis("sequence").reset_index().melt("sequence", None, "format", "kl"))


def test_a_choice_is_clear_or_says_how_many_more_tokens_would_tell():
    noise = np.tile([1.0, -1.0], 4)
    base = 10 + np.arange(8.0)
    assert choice(a=base + 5 + noise, b=base, overflowing=base * math.nan) == c.Choice("b")
    assert choice(a=base) == c.Choice("a")
    assert choice(a=base, b=base) == c.Choice("a", "b", math.inf)
    close = choice(a=base + 0.2 + noise, b=base, far=base + 5 + noise)
    assert (close.best, close.rival) == ("b", "a")
    longer = np.zeros(8 * math.ceil(close.more_tokens))
    assert choice(a=longer + 0.2 + np.resize(noise, len(longer)), b=longer).rival is None


def test_the_map_has_a_cell_for_each_block_and_fused_kind(rankings):
    table = rankings["nvfp4"].table.sort_index()
    cells = layer_map(table.assign(kept=table.layer.str.contains("1.mlp.down"))).rows
    assert len(cells) == 3 * 4
    assert cells.share.sum() == pytest.approx(1)
    assert cells[cells.kept][["kind", "block"]].to_numpy().tolist() == [["mlp.down_proj", "1"]]


def test_the_benchmark_ranks_every_layer_on_the_forward_pass_tokens(scorer):
    rank, forward = ranking_and_forward(language_model.load(scorer.source)[0], tokens=32)
    assert (len(rank().table), rank().tokens) == (21, forward().shape[1])
