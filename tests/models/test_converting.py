"""Experts, mixed recipes, the warnings, `coverage` and `revert`."""

import copy
import logging
import pickle
import warnings

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from transformers.integrations.moe import ExpertsInterface

import fewbits as fb
from fewbits.models.experts import separate_experts
from fewbits.models.layer_names import matching
from fewbits.models.survey import linear_layers
from support import assert_same_bits

pytestmark = pytest.mark.filterwarnings("error::fewbits.ConversionWarning")

SMALL = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
EXPERTS = {
    "llama": {},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "hunyuan_v1_moe": {"num_experts": 4, "moe_topk": 2},  # its router is an nn.Linear
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 48},  # its experts take no other implementation
}
IDS = torch.arange(24).view(2, 12)
NEAREST = "unquantized *.scheme=nvfp4 *.accumulator=exact"


def tiny(kind):
    config = transformers.AutoConfig.for_model(kind, **SMALL, **EXPERTS[kind], initializer_range=0.1)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.1)
    return model


def step(model):
    model.zero_grad()
    output = model(IDS, labels=IDS, use_cache=False)
    output.loss.backward()
    return torch.cat([output.logits.detach().flatten(), *(each.grad.flatten() for each in model.parameters())])


def statuses(model):
    return {row.layer: row.recipe or row.reason for row in fb.coverage(model).rows}


class Nvfp4(torch.autograd.Function):
    """The recipe NEAREST, without the library's layers."""

    @staticmethod
    def product(a, b):
        return (fb.fake_quantize(a, "nvfp4").double() @ fb.fake_quantize(b, "nvfp4").double().T).float()

    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return Nvfp4.product(x, w)

    @staticmethod
    def backward(ctx, dy):
        x, w = ctx.saved_tensors
        return Nvfp4.product(dy, w.T), Nvfp4.product(dy.T, x.T)


def loop_over(experts, kind):
    def forward(x, chosen, shares):
        out = torch.zeros_like(x)
        for n in range(4):
            rows = [token for token in range(len(x)) if n in chosen[token]]
            if not rows:
                continue
            if kind == "gpt_oss":
                both = Nvfp4.apply(x[rows], experts.gate_up_proj[n].T) + experts.gate_up_proj_bias[n]
                y = Nvfp4.apply(experts._apply_gate(both), experts.down_proj[n].T) + experts.down_proj_bias[n]
            else:
                gate, up = Nvfp4.apply(x[rows], experts.gate_up_proj[n]).chunk(2, -1)
                y = Nvfp4.apply(functional.silu(gate) * up, experts.down_proj[n])
            out[rows] += y * shares[chosen == n][:, None]
        return out

    return forward


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_experts_equal_a_loop_written_here(kind):
    model = tiny(kind)
    looped, plain = copy.deepcopy(model), step(model)
    for block in looped.model.layers:
        block.mlp.experts.forward = loop_over(block.mlp.experts, kind)
    torch.testing.assert_close(step(fb.convert(model, "unquantized")), plain, atol=1e-5, rtol=1e-4)
    converted = step(fb.convert(model, {"experts": NEAREST}))
    assert torch.equal(converted, step(looped))
    assert (converted - plain).abs().max() > 0.01


@pytest.mark.parametrize("options", [{"has_gate": False}, {"has_post_expert_norm": True, "is_transposed": True}])
def test_other_layouts_equal_the_librarys_own_implementation(options):
    @transformers.integrations.use_experts_implementation(**options)
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = 3, torch.tanh
            self.up_proj, self.down_proj = nn.Parameter(torch.randn(3, 8, 8)), nn.Parameter(torch.randn(3, 8, 8))
            self.gate_up_proj = nn.Parameter(torch.randn(3, 8, 16))

        def _apply_post_expert_norm(self, y, ids):
            return y * (1 + ids[:, None])

    experts = Experts(transformers.MixtralConfig(experts_implementation="batched_mm"))
    inputs = torch.randn(6, 8), torch.rand(6, 3).topk(2).indices, torch.rand(6, 2)
    expected = experts(*inputs)
    torch.testing.assert_close(fb.convert(experts, "unquantized")(*inputs), expected, atol=1e-4, rtol=1e-4)


def test_experts_draw_separately_and_an_empty_one_gets_no_gradient():
    experts = fb.convert(tiny("mixtral").model.layers[0].mlp.experts, "tetrajet-v2")
    for parameter in experts.parameters():
        parameter.data[:] = parameter.data[0].clone()
    x, gradients = torch.randn(16, 32), []
    for _ in range(2):
        experts.zero_grad()
        experts(x, torch.tensor([[0, 2, 4]] * 16), torch.ones(16, 3)).square().sum().backward()  # 4 is no expert
        gradients += experts.down_proj.grad[::2]
        assert not experts.down_proj.grad[1::2].any()
    assert len({each.numpy().tobytes() for each in gradients}) == 4
    assert experts.bfloat16()(x[:0].bfloat16(), torch.zeros(0, 2).long(), torch.ones(0, 2)).shape == (0, 32)
    assert experts(x.bfloat16(), torch.zeros(16, 1).long(), torch.ones(16, 1)).dtype == torch.bfloat16


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit_of_a_mixture(reentrant):
    model = fb.convert(tiny("mixtral"), "tetrajet-v2 fprop_*.rounding=stochastic").train()
    saving = copy.deepcopy(model)
    saving.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for _ in range(2):
        assert_same_bits(step(saving), step(model))


def test_copies_and_pickles_keep_their_recipe_and_their_own_weights(monkeypatch):
    model = fb.convert(tiny("gpt_oss"), "tetrajet-v2")
    stored, copied, expected = pickle.dumps(model), copy.deepcopy(model), step(model)
    for parameter in fb.revert(model).parameters():
        parameter.data.zero_()
    assert_same_bits(step(copied), expected)
    monkeypatch.delitem(ExpertsInterface._global_mapping, "fewbits")  # as in a new process
    assert_same_bits(step(pickle.loads(stored)), expected)


def test_revert_leaves_no_trace_and_keeps_the_users_hooks():
    def state():
        return [
            {key: copy.copy(value) if isinstance(value, dict) else id(value) for key, value in vars(each).items()}
            for each in (*model.modules(), model.config)
        ]

    model = tiny("mixtral")
    model.model.layers[0].self_attn.q_proj.register_forward_pre_hook(lambda *_: None)
    plain, before, keys = step(model), state(), list(model.state_dict())
    step(fb.convert(fb.convert(model, "mxfp8"), "tetrajet", also_skip="experts.1"))
    assert list(model.state_dict()) == keys
    assert fb.revert(model) is model
    assert state() == before
    assert_same_bits(step(model), plain)
    for wrong in ({"also_skip": "nothing"}, {"recipe": {"*": "mxfp8", "down_proj": "nothing"}}):
        with pytest.raises(ValueError, match="'nothing'"):
            fb.convert(model, **{"recipe": "mxfp8"} | wrong)
    assert fb.coverage(model).share == 0
    assert state() == before


def test_separate_experts_take_hooks_even_across_a_conversion():
    model, seen = tiny("mixtral"), []
    with separate_experts(model):
        layer = linear_layers(model)["model.layers.0.mlp.experts.2.down_proj"]
        layer.register_forward_hook(lambda _, inputs, y: seen.append(torch.equal(y, inputs[0] @ layer.weight.T)))
        fb.convert(model, "mxfp8")(IDS)
        fb.revert(model)(IDS)
    model(IDS)
    assert seen == [False, True]


def test_the_table_gives_each_recipe_or_reason_and_the_last_pattern_wins():
    model = tiny("mixtral")
    recipes = {"*": "tetrajet", "layers.1": "mxfp8", "experts.3": None}
    table = statuses(fb.convert(model, recipes, also_skip=["o_proj", "0.mlp.experts.down_proj"]))
    assert table.items() >= {
        ("model.embed_tokens.weight", "embedding"),
        ("model.layers.0.self_attn.q_proj", "tetrajet"),
        ("model.layers.0.self_attn.o_proj", "skipped"),
        ("model.layers.0.mlp.gate.weight", "router"),
        ("model.layers.0.mlp.experts.2.gate_up_proj", "tetrajet"),
        ("model.layers.0.mlp.experts.2.down_proj", "skipped"),
        ("model.layers.1.mlp.experts.2.down_proj", "mxfp8"),
        ("model.layers.1.mlp.experts.3.down_proj", "skipped"),
        ("lm_head", "output head"),
    }
    matrices = sum(each.numel() for name, each in model.named_parameters() if each.dim() > 1 and "embed" not in name)
    assert fb.coverage(model).share == (6 * 32 * 32 + 3 * 5 * 48 * 32) / matrices
    assert "model.layers.[0-1].mlp.experts.3.gate_up_proj" in repr(fb.coverage(model))
    assert "&lt;b&gt;" in fb.coverage(nn.ModuleDict({"<b>": nn.Linear(2, 2)}))._repr_html_()


def test_attention_converts_alone_or_with_the_layers_in_any_order_and_a_refusal_changes_nothing():
    model, name = tiny("mixtral"), "flash-attention-3-fp8"
    with torch.no_grad():
        plain, layers = model(IDS).logits, fb.convert(model, "mxfp8")(IDS).logits
        alone = fb.convert(fb.revert(model), attention=name)(IDS).logits
        assert (statuses(model)["model.layers.1.self_attn"], fb.coverage(model).share) == (name, 0)
        for wrong in ({"recipe": "mxfp8", "attention": "no"}, {"recipe": "no"}, {"attention": name, "skip": "0"}, {}):
            with pytest.raises(ValueError):
                fb.convert(model, **wrong)
        assert_same_bits(model(IDS).logits, alone)
        both = fb.convert(model, "mxfp8", attention=name)(IDS).logits
        assert len({each.numpy().tobytes() for each in (plain, layers, alone, both)}) == 4
        assert_same_bits(fb.convert(fb.convert(fb.revert(model), "mxfp8"), attention=name)(IDS).logits, both)
        assert_same_bits(fb.convert(fb.convert(fb.revert(model), attention=name), "mxfp8")(IDS).logits, both)
        assert_same_bits(fb.revert(fb.convert(model, attention=name))(IDS).logits, plain)


def test_a_linear_router_is_left_alone_unless_it_is_singled_out():
    model, router = tiny("hunyuan_v1_moe"), "model.layers.0.mlp.gate.wg"
    assert statuses(fb.convert(model, {"mlp": "mxfp8"}, skip="lm_head"))[router] == "router"
    assert statuses(fb.convert(model, {"gate": "mxfp8"}))[router] == "mxfp8"


@pytest.mark.parametrize("skip", [None, [], "layers.0", "q_proj"])
def test_whatever_is_skipped_the_head_is_spared_until_it_is_named(skip):
    model = tiny("llama")
    assert statuses(fb.convert(model, "mxfp8", skip))["lm_head"] == "output head"
    assert statuses(fb.convert(model, {"*": "mxfp8", "lm_head": "tetrajet"}, skip))["lm_head"] == "tetrajet"


def test_a_classifiers_head_is_spared():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    vit = transformers.ViTForImageClassification(transformers.ViTConfig(**sizes, image_size=4, patch_size=2))
    assert statuses(fb.convert(vit, "mxfp8"))["classifier"] == "output head"


@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel])
def test_an_exact_name_means_that_layer_alone(wrap):
    blocks = nn.ModuleList(nn.ModuleDict({"fc": nn.Linear(8, 8), "proj": nn.Linear(8, 8)}) for _ in range(2))
    model = nn.ModuleDict({"fc": nn.Linear(8, 8), "blocks": blocks, "lm_head": nn.Linear(8, 8)})

    def spared(*arguments):
        fb.convert(wrap(model), *arguments)
        return [name for name, status in statuses(model).items() if status != "mxfp8"]

    assert spared("mxfp8", ["fc", "lm_head"]) == spared("mxfp8", " FC") == ["fc", "lm_head"]
    assert spared({"*": "mxfp8", "fc": None}) == ["fc", "lm_head"]
    assert spared("mxfp8", "blocks.*.fc") == ["blocks.0.fc", "blocks.1.fc", "lm_head"]
    assert spared("mxfp8", "proj") == ["blocks.0.proj", "blocks.1.proj", "lm_head"]


def test_a_recipe_that_reaches_no_layer_is_refused_and_changes_nothing():
    llama = fb.convert(tiny("llama"), "mxfp8")
    before = statuses(llama)
    for message, model, *arguments in [
        ("Every one is skipped", llama, "nvfp4", "layers"),
        ("Every one is skipped", llama, {}),
        ("not in a linear layer.: model.embed_tokens", llama, {"embed_tokens": "nvfp4"}),
        ("never called.: out_proj", nn.MultiheadAttention(8, 2), "nvfp4"),
        ("only heads and routers: head", nn.ModuleDict({"head": nn.Linear(8, 8)}), "nvfp4"),
        ("no nn.Linear", nn.ReLU(), "nvfp4"),
    ]:
        with pytest.raises(ValueError, match=f"reaches no layer.*{message}"):
            fb.convert(model, *arguments)
    assert statuses(llama) == before


def test_wavlms_attention_which_reads_its_layers_weights_is_not_claimed():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    convolutions = {"conv_dim": [4], "conv_stride": [2], "conv_kernel": [2], "num_conv_pos_embeddings": 2}
    model = transformers.WavLMModel(transformers.WavLMConfig(**sizes, **convolutions)).eval()
    with pytest.warns(fb.ConversionWarning, match=r"never called.*q_proj") as caught:
        fb.convert(model, "mxfp8")
    assert [each.filename for each in caught] == [__file__]
    claimed = {row.layer for row in fb.coverage(model).rows if row.recipe}
    called = set()
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            module.register_forward_hook(lambda *_, name=name: called.add(name))
    model(torch.randn(1, 32))
    assert claimed == called


def test_a_bypass_that_the_code_does_not_show_is_found_once_the_model_has_run():
    class Model(nn.Sequential):
        def forward(self, x):
            for layer in self.bypassed:
                x = functional.linear(x, layer.weight)
            return self.experts[0](x.to(self.experts[0].weight.dtype))

    model = Model()
    model.bypassed = nn.ModuleList([nn.Linear(8, 8)])
    model.experts = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])
    fb.convert(model, "mxfp8")(torch.ones(2, 8))
    assert [row.recipe for row in fb.coverage(model).rows] == [None, "mxfp8", "mxfp8"]


@pytest.mark.parametrize(
    ("recipe", "gemms"),
    [
        ("mxfp4", "fprop (scale rule floor), and neither gradient"),
        ("ct-mxfp4", "fprop (scale rule even), and neither gradient"),
        ("mxfp8", "fprop, dgrad, wgrad (scale rule ceil)"),
        ("quartet-2", "fprop (scale rule four-over-six); dgrad, wgrad (scale rule nearest)"),
        ("unquantized wgrad_x.scheme=fp8-row", "wgrad (exact scales)"),
        ("unquantized", "no operand"),
    ],
)
def test_coverage_names_the_quantized_gemms_and_their_scale_rule(recipe, gemms):
    table = fb.coverage(fb.convert(nn.Linear(32, 32), recipe))
    assert table.rows[0].gemms == gemms
    assert gemms in repr(table)
    assert gemms in table._repr_html_()


def test_large_weights_out_of_reach_are_named():
    model = nn.ModuleDict(
        {"linear": nn.Linear(4096, 2048), "table": nn.Embedding(512, 512), "small": nn.Conv1d(8, 8, 3)}
    )
    model.w1 = nn.Parameter(torch.zeros(4, 128, 128))
    with pytest.warns(fb.ConversionWarning, match=r"layer\): w1\. "):
        fb.convert(model, "mxfp8")
    assert statuses(fb.convert(model, "mxfp8", skip="w1"))["w1"] == "not in a linear layer"
    with pytest.warns(fb.ConversionWarning) as caught:
        fb.convert(tiny("llama4_text"), "mxfp8")
    assert "layers.*.feed_forward.experts.down_proj" in str([each.message for each in caught])


def test_patterns_forgive_case_only_where_nothing_matches_as_typed():
    names = ["a.Q", "a.q", "b.10.k"]
    assert [list(matching(names, each, "skip")) for each in ("Q", " K ", [10])] == [["a.Q"], ["b.10.k"], ["b.10.k"]]
    with pytest.raises(TypeError, match="not a Linear"):
        matching(names, nn.Linear(1, 1), "skip")


def test_a_compiled_step_gives_the_same_bits_and_no_warning(caplog, monkeypatch):
    def train(block):
        y = block(x)
        fb.matmul(y, y, "tetrajet").sum().backward()
        return block.experts.gate_up_proj.grad

    monkeypatch.setattr(logging.getLogger("torch._dynamo"), "handlers", [caplog.handler])
    block, x = tiny("mixtral").model.layers[0].mlp, torch.randn(1, 16, 32)
    block.register_module("after", nn.Sequential(*(nn.Linear(32 + n, 32 + (n + 1) % 10) for n in range(10))))
    block.register_forward_hook(lambda module, _, y: module.after(y))
    expected = train(copy.deepcopy(fb.convert(block, "tetrajet")))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        assert_same_bits(torch.compile(train, backend="eager")(block), expected)
    assert not [each.message for each in caught if each.category is UserWarning]
    assert not [text for name, level, text in caplog.record_tuples if "dynamo" in name and level >= logging.WARNING]
