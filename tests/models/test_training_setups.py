"""`convert` and `revert` under wrappers, on hand-written mixtures, and on layers that others copy or patch."""

import copy
import functools
import pickle

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fewbits as fb
from fewbits.models.experts import separate_experts
from fewbits.models.layer_names import unwrapped
from fewbits.models.roles import BIAS, roles_of
from fewbits.models.survey import survey
from support import assert_same_bits
from tiny_models import CONFIGS

pytestmark = pytest.mark.filterwarnings("error::fewbits.ConversionWarning")

IDS = torch.arange(12).view(2, 6) % 8
WRAPPERS = {
    "DataParallel": nn.DataParallel,
    "Lightning": lambda model: nn.ModuleDict({"model": model, "metric": nn.Identity()}),
    "nested": lambda model: nn.Sequential(nn.DataParallel(torch.compile(model, backend="eager"))),
}


def tiny(kind):
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]())


def statuses(model):
    return {row.layer: row.recipe or row.reason for row in fb.coverage(model).rows}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_the_head_is_spared_under_any_wrapper(wrap):
    model = tiny("mixtral")
    expected = statuses(fb.convert(model, "mxfp8"))
    fb.convert(wrap(model), "mxfp8")
    assert statuses(model) == expected
    assert expected["lm_head"] == "output head"


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("head", ["lm_head", "classifier", "output"])
def test_a_hand_written_head_is_spared_under_any_wrapper(wrap, head):
    model = nn.ModuleDict({"embed": nn.Embedding(50, 8), "fc": nn.Linear(8, 8), head: nn.Linear(8, 50)})
    fb.convert(wrap(model), "mxfp8")
    assert (statuses(model)[head], statuses(model)["fc"]) == ("output head", "mxfp8")


def test_a_hand_written_router_is_spared_until_it_is_named():
    def block():
        swiglu = nn.ModuleDict({"gate": nn.Linear(64, 16), "up": nn.Linear(64, 16)})
        return nn.ModuleDict(
            {"gate": nn.Linear(64, 8), "experts": nn.ModuleList(copy.deepcopy(swiglu) for _ in range(8))}
        )

    model = nn.ModuleList([nn.ModuleDict({"moe": block()}) for _ in range(3)])
    table = statuses(fb.convert(model, "mxfp8"))
    assert (table["0.moe.gate"], table["0.moe.experts.0.gate"]) == ("router", "mxfp8")
    assert fb.coverage(fb.convert(model, {"*": "mxfp8", "*.moe.gate": "mxfp8"})).share == 1


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_live_model_and_its_state_dict_agree_on_what_counts(kind):
    model = tiny(kind)
    with separate_experts(model):
        live = {each.key: each.role for each in survey(model) if each.role}
    stored = roles_of({key: value.shape for key, value in model.state_dict().items()})
    assert live == {key: role for key, role in stored.items() if role != BIAS}


def test_checkpoint_wrappers_change_no_name_and_no_bit():
    plain = tiny("mixtral")
    wrapped = copy.deepcopy(plain)
    apply_activation_checkpointing(wrapped, check_fn=lambda each: not isinstance(each, nn.ModuleList))
    for model in (plain, wrapped):
        fb.convert(model, "tetrajet-v2", also_skip="layers.0.self_attn.q_proj")
        model(IDS, labels=IDS, use_cache=False).loss.backward()
    assert statuses(wrapped) == statuses(plain)
    for ours, theirs in zip(wrapped.parameters(), plain.parameters(), strict=True):
        assert_same_bits(ours.grad, theirs.grad)
    fb.convert(wrapped, "mxfp8", also_skip="0._checkpoint_wrapped_module.self_attn")
    assert statuses(wrapped)["model.layers.0.self_attn.k_proj"] == "skipped"


def test_patterns_see_through_a_compiled_block():
    model = nn.ModuleList(torch.compile(nn.Sequential(nn.Linear(4, 4)), backend="eager") for _ in range(2))
    assert list(statuses(fb.convert(model, "mxfp8", skip="1.0")).values()) == ["mxfp8", "skipped"]
    assert unwrapped("module._orig_mod.model.module.fc") == "model.module.fc"


def test_selective_checkpointing_changes_no_bit():
    plain = fb.convert(nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 8)), "tetrajet-v2")
    saving = copy.deepcopy(plain)
    x = torch.randn(16, 32)
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    plain(x).square().sum().backward()
    checkpoint(saving, x, use_reentrant=False, context_fn=contexts).square().sum().backward()
    assert_same_bits(saving[0].weight.grad, plain[0].weight.grad)


@pytest.mark.parametrize("pickled", [False, True])
def test_a_forward_that_was_wrapped_later_stops_quantizing(pickled):
    layer = nn.Linear(32, 8)
    x = torch.randn(4, 32)
    plain = layer(x)
    fb.convert(layer, "microscaling")
    if pickled:
        del layer._fewbits_forward  # as the releases pickled it
        layer = pickle.loads(pickle.dumps(layer))
    inner = layer.forward
    layer.forward = lambda x: 2 * inner(x)
    assert "microscaling, if the forward that was set later" in repr(fb.coverage(layer))
    assert not torch.equal(layer(x), 2 * plain)
    assert torch.equal(fb.revert(layer)(x), 2 * plain)
    assert fb.coverage(layer).share == 0
    with pytest.raises(ValueError, match="its forward is replaced"):
        fb.convert(layer, "microscaling")
    layer.forward = inner  # the wrapper is taken off again
    assert not torch.equal(fb.convert(layer, "microscaling")(x), plain)


def replica(module, **parameters):
    """What `DataParallel` makes for another device."""
    made = module._replicate_for_data_parallel()
    for name, value in (dict(module.named_parameters(recurse=False)) | parameters).items():
        setattr(made, name, value.detach())
    return made


def test_a_shallow_copy_computes_with_its_own_weights():
    layer = fb.convert(nn.Linear(32, 8), "microscaling")
    other = fb.convert(nn.Linear(32, 8), "microscaling")
    x = torch.randn(4, 32)
    before = layer(x)
    shallow = copy.copy(layer)
    shallow._parameters = dict(other._parameters)
    assert torch.equal(replica(layer, weight=other.weight, bias=other.bias)(x), other(x))
    assert torch.equal(shallow(input=x), other(x))
    assert torch.equal(layer(x), before)
    fb.revert(copy.copy(layer))
    assert torch.equal(layer(x), before)
    fb.revert(layer)
    assert torch.equal(shallow(x), other(x))


def test_a_replica_of_fused_experts_uses_its_own_weights_and_biases():
    experts = fb.convert(tiny("gpt_oss").model.layers[0].mlp.experts, "mxfp8")
    other = copy.deepcopy(experts)
    for parameter in other.parameters():
        nn.init.normal_(parameter)
    inputs = torch.randn(5, 16), torch.tensor([[0, 1]] * 5), torch.ones(5, 2)
    assert torch.equal(replica(experts, **dict(other.named_parameters()))(*inputs), other(*inputs))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_in_eval_mode_takes_a_padding_mask():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2).eval()
    x = torch.randn(2, 5, 32)
    is_padding = torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        plain = model(x, src_key_padding_mask=is_padding)
        fb.convert(model, "unquantized", skip="self_attn")
        torch.testing.assert_close(model(x, src_key_padding_mask=is_padding), plain)
        fb.convert(model, "microscaling", skip="self_attn")
        quantized = model(x, src_key_padding_mask=is_padding)
        torch.testing.assert_close(quantized[1:, :3], model(x[1:, :3]))
    assert (quantized - plain).abs().max() > 0.01


def test_a_jagged_input_is_one_product():
    layer = fb.convert(nn.Linear(32, 32), "nvidia-nvfp4")
    rows = torch.randn(7, 32)
    x = torch.nested.nested_tensor_from_jagged(rows, torch.tensor([0, 2, 7]))
    assert torch.equal((x + layer(x)).values(), rows + layer(rows))


@pytest.mark.parametrize("name", ["nvfp4", "W4A16", "fp8-dynamic", "ct-mxfp4"])
def test_convert_takes_deployment_names(name):
    layer = fb.convert(nn.Linear(128, 16, bias=False), name)
    recipe = fb.get_recipe(name)
    x = torch.randn(4, 128)
    seen = fb.fake_quantize(x, recipe.fprop_x.scheme) if recipe.fprop_x.scheme else x
    torch.testing.assert_close(layer(x), seen @ fb.fake_quantize(layer.weight, recipe.fprop_w.scheme).T)
