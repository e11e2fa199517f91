import copy
import pickle

import pytest
import torch
import transformers

import fewbits as fb
from fewbits.models.attention_layers import (
    IMPLEMENTATION,
    convert_attention,
    converted_attention,
    observing_calls,
    revert_attention,
)

SIZES = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
TOKENS = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
KINDS = {
    "llama": SIZES,
    "mistral": SIZES | {"sliding_window": 5},
    "gpt2": {"vocab_size": 50, "n_embd": 32, "n_layer": 2, "n_head": 2, "scale_attn_by_inverse_layer_idx": True},
    "gemma2": SIZES,
    "gpt_oss": SIZES | {"num_local_experts": 2, "num_experts_per_tok": 1},
}


def build(kind="llama", implementation="sdpa"):
    config = transformers.AutoConfig.for_model(kind, **KINDS[kind], **TOKENS)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation).eval()


@pytest.fixture
def ids():
    return torch.randint(1, 50, (2, 12))


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2"])
def test_unquantized_attention_generates_what_the_model_does(kind, implementation, ids):
    model, left_padded = build(kind, implementation), (torch.arange(12) >= torch.tensor([[0], [4]])).long()

    def logits():
        options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        cases = [(torch.ones_like(ids), None), (left_padded, None), (torch.ones_like(ids), "static")]
        runs = [
            model.generate(ids, attention_mask=mask, cache_implementation=cache, **options) for mask, cache in cases
        ]
        return [run.logits for run in runs], model(ids, attention_mask=left_padded.flip(1)).logits

    expected = logits()
    convert_attention(model, "unquantized")
    torch.testing.assert_close(logits(), expected, atol=1e-4, rtol=1e-4)
    revert_attention(model)
    torch.testing.assert_close(logits(), expected, atol=0, rtol=0)


@pytest.mark.parametrize("recipe", list(fb.ATTENTION_RECIPES)[1:])
@pytest.mark.parametrize("tokens", [slice(3, 12), slice(0, 9)])
def test_a_recipe_changes_the_logits_and_padding_does_not(recipe, tokens, ids):
    model, mask = build(), torch.zeros_like(ids)
    mask[:, tokens] = 1
    plain = model(ids, attention_mask=mask).logits[:, tokens]
    convert_attention(model, recipe)
    first, second = (model(x, attention_mask=mask).logits[:, tokens] for x in (ids, ids * mask))
    assert torch.equal(first, second)
    assert 1e-3 < (first - plain).norm() / plain.norm() < 0.8


def test_copies_and_pickles_stay_converted_and_a_shared_config_does_not(ids, monkeypatch):
    model = build()
    twin = type(model)(model.config).eval()
    plain, twin_plain, keys = model(ids).logits, twin(ids).logits, list(model.state_dict())
    convert_attention(model, "sage-attention-3")
    convert_attention(model, "sage-attention-2")
    expected, copied, pickled = model(ids).logits, copy.deepcopy(model), pickle.dumps(model)
    assert {each.name for each in converted_attention(model).values()} == {"sage-attention-2"}
    assert torch.equal(twin(ids).logits, twin_plain)
    assert list(model.state_dict()) == keys
    revert_attention(model)
    assert torch.equal(model(ids).logits, plain)
    assert b"fewbits" not in pickle.dumps(model)
    monkeypatch.delitem(transformers.AttentionInterface._global_mapping, IMPLEMENTATION)  # as in a new process
    assert torch.equal(pickle.loads(pickled)(ids).logits, expected)
    assert torch.equal(copied(ids).logits, expected)


def test_what_is_not_modelled_is_refused(ids):
    for model, message in [
        (build("gemma2", "eager"), "soft cap"),
        (build("gpt_oss", "eager"), "sinks"),
        (build("llama", "flex_attention"), "set_attn_implementation"),
        (torch.nn.MultiheadAttention(8, 2), "call fb.attention"),
    ]:
        with pytest.raises(ValueError, match=message):
            convert_attention(model, "unquantized")
        assert not converted_attention(model)
    model = build("gpt2")
    model.extra = torch.nn.MultiheadAttention(8, 2)
    with pytest.warns(UserWarning, match="1 attention layers stay unquantized"):
        convert_attention(model, "unquantized")
    with pytest.raises(RuntimeError, match="forward only"):
        model(ids, labels=ids).loss.backward()
    with pytest.raises(ValueError, match="Dropout"):
        model.train()(ids)


@pytest.mark.parametrize(("kind", "implementation"), [("llama", "sdpa"), ("gpt2", "eager"), ("gemma2", "eager")])
def test_observing_changes_no_result_or_gradient(kind, implementation, ids):
    model, seen = build(kind, implementation).train(), []

    def step():
        torch.manual_seed(1)
        loss = model(ids, labels=ids).loss
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    expected = step()
    with observing_calls(model, lambda *call: seen.append(call)):
        torch.testing.assert_close(step(), expected, atol=0, rtol=0)
    step()
    assert len(seen) == 2
    name, call = seen[1]
    layer = model.get_submodule(name)
    assert (call.q.shape[::2], call.k.shape, call.v.shape) == ((2, 12), (2, 2, 12, 16), (2, 2, 12, 16))
    assert (call.scale, call.is_causal) == (layer.scaling, True)
    assert layer.config is model.config


def test_observing_a_converted_model_sees_what_the_recipe_gets(ids):
    model, seen, outputs = build(), [], []
    convert_attention(model, "sage-attention-2")
    model.model.layers[0].self_attn.o_proj.register_forward_pre_hook(lambda _, given: outputs.append(given[0]))
    with observing_calls(model, lambda *call: seen.append(call)):
        model(ids)
    _, call = seen[0]
    expected = fb.attention(call.q, call.k, call.v, "sage-attention-2", is_causal=call.is_causal, scale=call.scale)
    assert torch.equal(outputs[0], expected.transpose(1, 2).flatten(2))
    assert len(converted_attention(model)) == 2
