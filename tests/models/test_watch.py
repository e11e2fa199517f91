import copy
import math
import pickle
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fewbits as fb
from fewbits.models import watch as watching
from fewbits.models.watch import watch
from support import assert_same_bits
from tiny_models import CONFIGS

Q = fb.fake_quantize
OPERANDS = ["fprop_x", "fprop_w", "dgrad_dy", "dgrad_w", "wgrad_dy", "wgrad_x"]


def small_model(recipe="nvfp4-1d"):
    torch.manual_seed(1)
    return fb.convert(nn.Sequential(nn.Linear(32, 48), nn.Dropout(0.1), nn.Linear(48, 16)), recipe)


def train(model, steps=3, run=lambda model, x: model(x), passes=1, between=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        for _ in range(passes):
            run(model, torch.randn(24, 32, requires_grad=True)).square().mean().backward()
        optimizer.step()
        between()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def watched(recipe, w, *batches):
    """The rows of one step of one layer, by operand. Each batch is an x and a dy."""
    layer = nn.Linear(*w.T.shape, bias=False)
    layer.weight.data = w
    with watch(fb.convert(layer, recipe)) as health:
        for x, dy in batches:
            layer(x.clone().requires_grad_()).backward(dy)
    return health.table.set_index("operand")


def distance(x, reference, unit=None):
    return pytest.approx(((x - reference).norm() / (reference if unit is None else unit).norm()).item(), rel=1e-4)


@pytest.mark.parametrize("accumulator", ["fp32", "ieee-fp32"])
def test_a_case_to_check_by_eye(accumulator):
    x = torch.tensor([[7.0, 4.0, 0.1, 0.0]])  # under a scale of 1 it becomes 6, 4, 0, 0
    row = watched(f"mxfp4 fprop.accumulator={accumulator}", torch.ones(2, 4), (x, torch.ones(1, 2))).loc["fprop_x"]
    assert (row.error, row.flushed, row.saturated) == pytest.approx((math.sqrt(1.01 / 65.01), 1 / 3, 1 / 4))


def test_errors_are_those_of_the_operands_as_multiplied():
    x, w, dy = torch.randn(40, 50), torch.randn(24, 50), torch.randn(40, 24)
    table = watched("nvfp4-requant wgrad.signs=transformer-engine", w, (x, dy))
    forward = Q(w, "nvfp4")
    rotated = fb.hadamard(x.T, 16, "transformer-engine")
    assert table.index.tolist() == OPERANDS
    assert table.error["fprop_w"] == distance(forward, w)
    assert table.error["dgrad_w"] == distance(Q(forward.T, "nvfp4"), forward.T)
    assert table.error["wgrad_x"] == distance(Q(rotated, "nvfp4"), rotated)
    assert table.error["dgrad_dy"] > 1.2 * table.error["fprop_x"]  # stochastic
    assert table.mismatch.dropna().to_dict() == {"dgrad_w": distance(Q(forward.T, "nvfp4").T, forward, w)}


def test_the_mismatch_of_each_way_to_make_the_backward_weight():
    x, w, dy = torch.randn(3, 64, 64)

    def mismatch(recipe):
        return watched(recipe, w, (x, dy)).mismatch["dgrad_w"]

    assert mismatch("nvfp4-2d") == mismatch("nvfp4-same-axis") == 0
    assert mismatch("nvfp4-1d") == distance(Q(w.T, "nvfp4").T, Q(w, "nvfp4"), w)
    assert mismatch("nvfp4 fprop.rotation=16 dgrad.rotation=32 dgrad_w.source=requantized") < 1e-6


def test_saturation_under_each_kind_of_quantizer():
    x, w, dy = torch.randn(3, 64, 64)

    def saturated(recipe, x=x):
        return watched(recipe, w, (x, dy)).saturated["fprop_x"]

    assert saturated("fp8-row") == saturated("mxfp4-ceil") == saturated("unquantized") == 0
    assert saturated("fp8-tensor fprop_x.scale=0.002") == (x.abs() > 448 * 0.002).float().mean()
    assert saturated("unquantized fprop_x.format=e2m1", 4 * x) == (x.abs() > 1.5).float().mean()
    assert math.isnan(saturated(fb.RECIPES["unquantized"].changed({"fprop_x.scheme": torch.round})))


def test_accumulated_passes_are_one_step_and_are_pooled():
    x, w, dy = torch.randn(3, 64, 64)
    x[:16] *= 9
    whole = watched("mxfp4", w, (x, dy))
    parts = watched("mxfp4", w, (x[:16], dy[:16]), (x[16:], dy[16:]))
    measures = ["step", "error", "flushed", "saturated"]
    assert parts.loc["fprop_x", measures].tolist() == pytest.approx(whole.loc["fprop_x", measures].tolist())
    model = small_model()
    with watch(model, every=2) as health:
        train(model, steps=5, passes=3)
    assert health.table.groupby("step").size().to_dict() == {0: 12, 2: 12, 4: 12}


def noisy(x):
    return x + 0.01 * torch.randn_like(x)


@pytest.mark.parametrize("recipe", ["quartet-2", fb.RECIPES["nvfp4-1d"].changed({"*_w.scheme": noisy})])
def test_it_changes_no_bit(recipe):
    results = []
    for context in (watch, nullcontext):
        model = small_model(recipe)
        with context(model):
            results.append(train(model))
    assert_same_bits(*results)


SAVED = [torch.ops.aten.mm.default, torch.ops.aten.sum.default, torch.ops.aten.linalg_vector_norm.default]
SELECTIVE = {"use_reentrant": False, "context_fn": partial(create_selective_checkpoint_contexts, SAVED)}


@pytest.mark.parametrize("options", [{"use_reentrant": True}, {"use_reentrant": False}, SELECTIVE])
def test_checkpointing_and_evaluation_change_no_row(options):
    def evaluate():
        model.eval()(torch.full((5, 32), 100.0))  # without no_grad, but never backward
        with torch.inference_mode():
            model(torch.ones(5, 32))
        model.train()

    model = small_model()
    with watch(model) as plain:
        expected = train(model, passes=2)
    model = small_model()
    with watch(model) as health:
        weights = train(model, run=partial(checkpoint, **options), passes=2, between=evaluate)
    assert_same_bits(weights, expected)
    assert health.table.equals(plain.table)


def test_steps_follow_the_models_updates_whoever_makes_them():
    def steps(update):
        with watch(model) as health:
            for _ in range(3):
                for _ in range(2):
                    model(torch.randn(8, 32)).sum().backward()
                    stranger.step()
                update()
        return health.table.step.unique().tolist()

    def by_hand():
        for each in model.parameters():
            each.data -= 0.01 * each.grad

    model = small_model()
    stranger = torch.optim.SGD(nn.Linear(2, 2).parameters())
    idle = [torch.optim.SGD(model[index].parameters(), 0.0) for index in (0, 2)]  # as in a warm-up's first step
    assert steps(by_hand) == steps(lambda: [each.step() for each in idle]) == [0, 1, 2]


def test_a_skipped_step_reads_nothing(monkeypatch):
    model = small_model()
    with watch(model, every=100):
        train(model, steps=1)
        monkeypatch.delattr(watching._Call, "_measure")
        monkeypatch.delattr(watching._Clock, "_note_weights")
        assert train(model).isfinite().all()


def test_experts_are_watched_under_their_names():
    model = fb.convert(transformers.AutoModelForCausalLM.from_config(CONFIGS["mixtral"]()), "mxfp8")
    tokens = torch.arange(6)[None]
    with watch(model) as health:
        model(tokens, labels=tokens).loss.backward()
    assert {"model.layers.0.mlp.experts.1.down_proj", "model.layers.0.self_attn.q_proj"} < set(health.table.layer)


def test_a_watch_ends_with_its_block_and_is_not_copied():
    model = small_model()
    with pytest.raises(KeyError), watch(model) as health:
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
        for each in copies:
            train(each)
        raise KeyError
    train(model)
    assert health.table.empty
    assert health.table.columns.tolist() == ["step", "layer", "operand", "error", "flushed", "saturated", "mismatch"]


def test_what_cannot_be_watched_is_refused():
    model = small_model()
    cases = [
        (nn.Linear(2, 2), 1, r"Call fb\.convert"),
        (small_model(fb.dosed("nvfp4-1d", "nvfp4-2d")), 1, "A dose"),
        (small_model(), 0, "positive whole number"),
        (model, 1, "watched already"),
    ]
    with watch(model):
        for each, every, message in cases:
            with pytest.raises(ValueError, match=message), watch(each, every):
                pass
