"""Random draws are fresh in every call, rank and resumed step, and repeat under a seed."""

import copy
import io
import pickle
from contextlib import contextmanager

import pytest
import torch
import transformers
from torch import distributed, nn
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

import fewbits as fb
from support import assert_same_bits
from tiny_models import CONFIGS

UNBIASED = "tetrajet-v2 wgrad_x.source=original"


def weight_gradient(x, w, dy, recipe, **options):
    w = w.clone().requires_grad_()
    return torch.autograd.grad(fb.matmul(x, w, recipe, **options), w, dy)[0]


def test_matmuls_without_a_step_average_out():
    x, w, dy = torch.randn(3, 128, 128)
    mean = torch.stack([weight_gradient(x, w, dy, UNBIASED) for _ in range(100)]).mean(0)
    assert (mean - dy.T @ x).norm() / (dy.T @ x).norm() < 0.025  # one draw is 0.19 off


@pytest.mark.parametrize("reentrant", [False, True])
def test_they_follow_torchs_seed_even_under_checkpointing(reentrant):
    x, w = torch.randn(2, 32, 32)

    def block(w):
        return nn.functional.dropout(fb.matmul(x, w, "tetrajet-v2 fprop_*.rounding=stochastic")).square()

    def gradient(run):
        torch.manual_seed(1)
        leaf = w.clone().requires_grad_()
        run(leaf).sum().backward()
        return leaf.grad

    assert_same_bits(gradient(lambda w: checkpoint(block, w, use_reentrant=reentrant)), gradient(block))


@pytest.mark.parametrize(
    ("recipe", "options", "draws"),
    [
        ("mxfp8 wgrad.rotation=32 wgrad.signs=fixed", {}, False),
        ("nvfp4-1d", {"step": 3}, False),
        ("mxfp8 wgrad.rotation=32", {}, True),
        ("bf16 dgrad_dy.rounding=stochastic", {}, True),
        (fb.dosed("mxfp8", "nvfp4-1d"), {}, True),
        (fb.RECIPES["mxfp8"].changed({"fprop_x.scheme": lambda x, seed: x}), {}, True),
    ],
)
def test_torchs_generator_moves_only_where_a_step_is_needed(recipe, options, draws):
    x, w, dy = torch.randn(3, 32, 32)
    state = torch.get_rng_state()
    weight_gradient(x, w, dy, recipe, **options)
    assert torch.equal(torch.get_rng_state(), state) != draws


@contextmanager
def as_rank(rank):
    distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=3)
    try:
        yield
    finally:
        distributed.destroy_process_group()


def test_ranks_draw_apart_but_share_fixed_signs():
    x, w, dy = torch.randn(3, 32, 32)
    layer = fb.convert(nn.Linear(32, 32), "nvfp4-1d")  # before any process group exists

    def results():
        fresh = copy.deepcopy(layer)
        converted = torch.autograd.grad(fresh(x), fresh.weight, dy)[0]
        called = weight_gradient(x, w, dy, "nvfp4-1d", step=0)
        signs_alone = weight_gradient(x, w, dy, "nvfp4-1d wgrad_dy.rounding=nearest")
        return [each.numpy().tobytes() for each in (converted, called, signs_alone)]

    by_rank = []
    for rank in range(3):
        with as_rank(rank):
            by_rank.append(results())
    assert by_rank[0] == results()
    assert [len(set(each)) for each in zip(*by_rank, strict=True)] == [3, 3, 1]


def new_model(kind):
    torch.manual_seed(1)
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]()).eval()


def trained(model, steps):
    tokens = torch.arange(12).view(2, 6) % 8
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@pytest.mark.parametrize(
    "passed_on", [lambda model: model, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_resumed_run_has_the_bits_of_the_unbroken_one(kind, passed_on):
    unbroken = passed_on(fb.convert(new_model(kind), "tetrajet-v2"))
    trained(unbroken, 3)
    file = io.BytesIO()
    torch.save(unbroken.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)

    resumed = passed_on(fb.convert(new_model(kind), "tetrajet-v2"))
    resumed.load_state_dict(state)
    assert_same_bits(trained(resumed, 1), trained(unbroken, 1))
    plain = new_model(kind)
    plain.load_state_dict(state)
    assert list(plain.state_dict()) == list(state)
    assert b"fewbits" not in pickle.dumps(fb.revert(resumed))


def test_weights_without_a_step_leave_the_count_alone():
    layer = fb.convert(nn.Linear(8, 8), "nvfp4-1d")
    layer(torch.ones(2, 8)).sum().backward()
    layer.load_state_dict(nn.Linear(8, 8).state_dict())
    assert layer.forward.step == 1
