"""`capture` on padded batches, under checkpointing, on other libraries' layers and across two processes."""

import copy
import functools
import gc
import os
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fewbits as fb
import library_layers
from fewbits.files.captured import read_captured
from support import ROOT, assert_same_bits
from tiny_models import CONFIGS

pytestmark = pytest.mark.filterwarnings("error:.*(padding|no token|no gradient)")

IDS = torch.arange(24).view(3, 8) * 5 % 7
RIGHT = torch.arange(8) < torch.tensor([[3], [8], [2]])


@pytest.fixture
def file(tmp_path):
    return tmp_path / "own.safetensors"


def tiny(kind):
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]())


def mlp():
    return nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 4))


def loss(model, ids, mask):
    logits = model(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(0), use_cache=False).logits
    return logits[mask].square().sum()


@pytest.mark.parametrize("mask", [RIGHT, RIGHT.flip(1)], ids=["right", "left"])
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_padded_batch_gives_the_rows_of_its_sequences_alone(file, kind, mask):
    model = tiny(kind)
    with fb.capture(model, file):
        for ids, is_token in zip(IDS, mask, strict=True):
            loss(model, ids[is_token][None], is_token[is_token][None]).backward()
    alone = load_file(file)
    with fb.capture(nn.Sequential(model), file):
        loss(model, IDS, mask).backward()
    torch.testing.assert_close({key[2:]: x for key, x in load_file(file).items()}, alone)
    assert {len(x) for key, x in alone.items() if key.endswith(".x")} == {13}
    assert read_captured(file).spared == ("0.lm_head",)
    assert not model._forward_pre_hooks and not model._forward_hooks


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
@pytest.mark.parametrize("reentrant", [False, True])
def test_each_call_keeps_its_own_mask_through_checkpointing(file, reentrant):
    model = tiny("llama").train()

    def step():
        with fb.capture(model, file):
            for each in [loss(model, IDS, RIGHT), loss(model, IDS, RIGHT.flip(0))]:  # only their masks differ
                each.backward()
            loss(model, IDS.flip(1), RIGHT.flip(1)).backward()
        return load_file(file)

    expected = step()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(step(), expected)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_cross_attention_takes_its_keys_by_the_encoders_mask(file, reentrant):
    config = transformers.T5Config(vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, dropout_rate=0.0)
    model = transformers.T5ForConditionalGeneration(config).train()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    decoder = {"decoder_input_ids": IDS, "decoder_attention_mask": RIGHT[[1, 1, 2]]}
    with fb.capture(model, file):
        output = model(IDS, attention_mask=RIGHT, **decoder, use_cache=False)
        output.logits.square().sum().backward()
    saved = load_file(file)
    cross = "decoder.block.0.layer.1.EncDecAttention"
    assert_same_bits(saved[f"{cross}.k.x"], output.encoder_last_hidden_state[RIGHT].detach())
    assert [len(saved[f"{cross}.{name}.dy"]) for name in "qkvo"] == [18, 13, 13, 18]


def test_the_cap_counts_tokens_and_a_cached_step_takes_the_end_of_the_mask(file):
    model = tiny("llama")
    with fb.capture(model, file, tokens=12), torch.no_grad():
        model(IDS, attention_mask=RIGHT)
    assert len(load_file(file)["model.layers.0.mlp.up_proj.x"]) == 12
    with fb.capture(model, file):
        model.generate(IDS, attention_mask=RIGHT.flip(1).long(), min_new_tokens=3, max_new_tokens=3, pad_token_id=0)
    assert len(load_file(file)["model.layers.0.mlp.up_proj.x"]) == 13 + 2 * 3


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors", "ignore:Not captured")
@pytest.mark.parametrize(("batch_first", "training"), [(True, True), (False, True), (True, False)])
def test_the_padding_of_torchs_encoder_is_left_out(file, batch_first, training):
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=batch_first)
    model = nn.TransformerEncoder(layer, 1, enable_nested_tensor=batch_first).train(training)
    x = torch.randn(3, 8, 8).masked_fill(~RIGHT[..., None], 0)
    seen = []
    with fb.capture(model, file), torch.no_grad():
        model(x if batch_first else x.transpose(0, 1), src_key_padding_mask=~RIGHT)
    model.layers[0].linear1.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(x if batch_first else x.transpose(0, 1), src_key_padding_mask=~RIGHT)
    torch.testing.assert_close(load_file(file)["layers.0.linear1.x"], seen[0][RIGHT if batch_first else RIGHT.T])


def test_padding_that_no_mask_announces_is_a_warning_until_one_is_given(file):
    model = mlp()
    x = torch.randn(3, 8, 8)

    def step(**options):
        with fb.capture(model, file, **options):
            model(x)[RIGHT].sum().backward()
        return load_file(file)["0.x"]

    with pytest.warns(UserWarning, match=r"About 46% of the rows of \* have a gradient of zero"):
        step()
    assert "as padding does" in read_captured(file).notices[0]
    assert torch.equal(step(mask=RIGHT.long()), x[RIGHT])
    assert len(step(mask=False)) == 24
    with pytest.warns(UserWarning, match="may include padding"):
        step(mask=RIGHT.T)
    for wrong in (torch.zeros(3, 8), torch.tensor([0, -torch.inf]), "attention_mask"):
        with pytest.raises((ValueError, TypeError), match="mask"):
            step(mask=wrong)


@pytest.mark.parametrize("saved", ["addmm", "_to_copy", "clone"])
def test_selective_checkpointing_gives_the_same_file(file, saved):
    model = mlp()
    x = torch.randn(3, 8, 8)
    with fb.capture(model, file, mask=RIGHT):
        model(x).square().sum().backward()
    expected = {key: value.clone() for key, value in load_file(file).items()}
    contexts = functools.partial(create_selective_checkpoint_contexts, [getattr(torch.ops.aten, saved).default])
    wrapped = checkpoint_wrapper(model, context_fn=contexts)
    with fb.capture(wrapped, file, mask=RIGHT):
        wrapped(x).square().sum().backward()
    torch.testing.assert_close(load_file(file), expected, rtol=0, atol=0)


def test_selective_checkpointing_of_a_whole_model_with_its_attention(file):
    model = tiny("llama")
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    files = []
    for run in (
        loss,
        functools.partial(checkpoint, loss, use_reentrant=False, context_fn=contexts),
    ):
        with fb.capture(model, file, attention=True):
            run(model, IDS, RIGHT).backward()
        files.append(copy.deepcopy(load_file(file)))
    torch.testing.assert_close(*files, rtol=0, atol=0)


def test_memory_does_not_grow_with_the_calls_before_a_backward_pass(file):
    layer = nn.Linear(37, 2)
    x = torch.randn(60, 16, 37)

    def copies():
        return sum(
            type(each) is torch.Tensor and each.shape == (16, 37) and each._base is None for each in gc.get_objects()
        )

    with fb.capture(layer, file, tokens=32):
        outputs = [layer(each) for each in x]
        assert 2 <= copies() <= 5  # two early, two late and a spare
        sum(outputs).sum().backward()
    assert_same_bits(load_file(file)["layer.x"], x[:2].flatten(0, 1))
    with fb.capture(layer, file, tokens=32):
        outputs = [layer(each) for each in x]
        outputs[-1].sum().backward()
    assert_same_bits(load_file(file)["layer.x"], x[-1])
    with pytest.warns(UserWarning, match="lack rows of dy"), fb.capture(layer, file, tokens=32):
        outputs = [layer(each) for each in x]
        outputs[30].sum().backward()


def test_plain_library_layers_are_captured_and_the_others_named(file):
    tied = torch.randn(4, 8, requires_grad=True)
    layers = {
        "plain": library_layers.Linear(8, 8),
        "split": library_layers.Linear(8, 8, ("query", "key")),
        "row": library_layers.TERowParallelLinear(8, 8),
        "fused": library_layers.LayerNormLinear(8),
        "grouped": library_layers.GroupedLinear(8),
        "column": library_layers.ColumnParallelLinear(None),
    }
    model = nn.ModuleDict(layers)
    with pytest.warns(UserWarning) as caught, fb.capture(model, file):
        hidden = model.row(model.split(model.plain(inp=torch.randn(5, 2, 8)), True))[0]
        model.column(weight=tied, input_=model.fused(hidden))[0].square().sum().backward()
    assert [str(each.message) for each in caught] == [
        "Not captured (a norm is fused into it, so the product's input is hidden): fused.",
        "Not captured (it is a grouped GEMM): grouped.",
    ]
    assert {each.filename for each in caught} == {__file__}
    saved = read_captured(file).layers
    assert [each.name for each in saved] == ["plain", "split", "row", "column"]
    for each in saved:
        weights = list(layers[each.name].parameters()) or [tied]
        assert torch.equal(each.weight, torch.cat(weights))
        torch.testing.assert_close(each.output_gradient.T @ each.inputs, torch.cat([part.grad for part in weights]))
    with pytest.raises(ValueError, match="a norm is fused"):
        fb.capture(model, file, "fused").__enter__()
    with pytest.warns(
        fb.ConversionWarning, match=r"Transformer Engine or Megatron\): plain, split, row, fused, grouped"
    ):
        fb.convert(nn.ModuleDict(layers | {"own": nn.Linear(8, 8)}), "mxfp8")


@pytest.mark.parametrize("wrapped_weight", [False, True])
def test_torchaos_float8_layers_give_their_unquantized_tensors(file, wrapped_weight):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    model = nn.Sequential(nn.Linear(16, 32, bias=False))
    weight = model[0].weight.detach().clone()
    convert_to_float8_training(
        model, config=Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=wrapped_weight)
    )
    x = torch.randn(16, 16)
    with fb.capture(model, file):
        y = model(x)
        y.square().sum().backward()
    torch.testing.assert_close(load_file(file), {"0.x": x, "0.w": weight, "0.dy": 2 * y.detach()}, rtol=0, atol=0)


def test_a_quantized_weight_and_an_unknown_forward_are_named(file):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), Doubled(8, 8))
    quantize_(model[1], Int8WeightOnlyConfig())
    with pytest.warns(UserWarning) as caught, fb.capture(model, file), torch.no_grad():
        model(torch.randn(4, 8))
    assert [str(each.message) for each in caught] == [
        "Not captured (its class has a forward of its own): 2.",
        "Not captured (the weight is already quantized): 1.",
    ]
    assert set(load_file(file)) == {"0.x", "0.w"}


def test_one_of_two_ranks_captures_its_share(tmp_path):
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    script = ROOT / "tests/tools/capture/two_ranks.py"
    ranks = [subprocess.Popen([sys.executable, script, rank, tmp_path], env=environment) for rank in "01"]
    assert [each.wait() for each in ranks] == [0, 0]
    whole = load_file(tmp_path / "whole")
    share = whole | {"0.w": whole["0.w"][6:]} | {key: whole[key][:, 6:] for key in ("0.dy", "2.x", "2.w")}
    expected = {
        "ddp": {f"module.{key}": x for key, x in whole.items()},
        "fsdp": whole,
        "tensor": share,
        "sequence": share,
        "megatron": {key: x if key.endswith("w") else x[6:] for key, x in share.items()},
    }
    for name, tensors in expected.items():
        torch.testing.assert_close(load_file(tmp_path / name), tensors, msg=lambda text, name=name: f"{name}: {text}")
        is_said_to_be_split = "this rank's share" in " ".join(read_captured(tmp_path / name).notices)
        assert is_said_to_be_split == (name not in ("ddp", "fsdp"))
    assert_same_bits(*load_file(tmp_path / "converted1").values())
    assert "is a DTensor" in (tmp_path / "refusal1").read_text()
