"""What a captured attention holds must be enough to compute the model's own result."""

import math

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch.nn.attention.flex_attention import create_block_mask

import fewbits as fb
from fewbits.files.captured import read_captured
from fewbits.files.captured_attention import attention_of
from fewbits.models.attention_layers import AttentionCall
from fewbits.studies.language.studied_model import open_model
from support import assert_same_bits

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.5}
SIZES |= {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
KINDS = {
    "llama": {},
    "mistral": {"sliding_window": 3},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 0.5},
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 1},
}
IDS = torch.arange(1, 25).view(2, 12)
PADDED = torch.arange(12) < torch.tensor([[4], [9]])
CAUSAL = torch.ones(12, 12, dtype=torch.bool).tril()
DOCUMENTS = torch.block_diag(CAUSAL[:5, :5], CAUSAL[:7, :7])
POSITIONS = torch.cat([torch.arange(5), torch.arange(7)])[None]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "own.safetensors"


def build(kind, implementation):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **KINDS[kind])
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation).eval()


def result(case):
    """The first sequence's, as the rows that the output projection gets."""
    k, v = (x.repeat_interleave(case.q.shape[1] // x.shape[1], 1) for x in (case.k, case.v))
    scores = case.q @ k.mT * case.scale
    if case.softcap:
        scores = case.softcap * torch.tanh(scores / case.softcap)
    if (mask := case.attn_mask()) is not None:
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -math.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if case.sinks is not None:
        total = total.logaddexp(case.sinks.view(-1, 1, 1))
    return ((scores - total).exp() @ v)[0].transpose(0, 1).flatten(1)


def captured(model, file, layer="o_proj", **inputs):
    with fb.capture(model, file, layer, attention=True), torch.no_grad():
        model(**inputs)
    opened = read_captured(file)
    assert opened.unused == []
    return opened.attention[0].read(), opened.layers[0].inputs


@pytest.mark.parametrize("mask", [None, PADDED, PADDED.flip(1)], ids=["whole", "right", "left"])
@pytest.mark.parametrize(
    ("kind", "implementation"), [("llama", "sdpa"), ("mistral", "sdpa"), ("gemma2", "eager"), ("gpt_oss", "eager")]
)
def test_windows_caps_and_sinks_are_saved_and_padding_is_not(file, kind, implementation, mask):
    case, rows = captured(build(kind, implementation), file, input_ids=IDS, attention_mask=mask)
    torch.testing.assert_close(result(case), rows[:12] if mask is None else rows[4:], atol=1e-4, rtol=1e-4)
    assert (case.mask, case.is_causal, case.window) == (None, True, KINDS[kind].get("sliding_window"))
    assert case.unmodelled == {"gemma2": ["a soft cap of 0.5"], "gpt_oss": ["learned sinks"]}.get(kind, [])


@pytest.mark.parametrize("kind", ["packed", "prefix", "bias"])
def test_any_other_mask_is_saved(file, kind):
    masks = {"packed": DOCUMENTS, "prefix": CAUSAL | (torch.arange(12) < 4), "bias": torch.rand(12, 12).log()}
    case, rows = captured(build("llama", "sdpa"), file, input_ids=IDS[:1], attention_mask=masks[kind][None, None])
    torch.testing.assert_close(result(case), rows, atol=1e-4, rtol=1e-4)
    assert case.is_causal == (kind == "packed")
    assert torch.equal(read_captured(file).attention[0].read(6).attn_mask()[0, 0], masks[kind][:6, :6])


def test_attention_that_is_missed_is_named(file):
    model = build("llama", "sdpa")
    model.other = torch.nn.MultiheadAttention(8, 2)
    model.idle = build("llama", "sdpa").model.layers[0].self_attn
    with pytest.warns(UserWarning) as caught:
        captured(model, file, "0.self_attn.o_proj", input_ids=IDS)
    assert [str(each.message) for each in caught] == [
        "Not captured (it is not called through transformers' attention interface): other, idle."
    ]


def test_a_relative_position_bias_joins_the_mask(file):
    config = transformers.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=8, num_layers=1, num_heads=2)
    case, rows = captured(transformers.T5EncoderModel(config).eval(), file, "o", input_ids=IDS, attention_mask=PADDED)
    torch.testing.assert_close(result(case), rows[4:])


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("mask", [None, PADDED.flip(1)], ids=["whole", "left"])
def test_the_empty_places_of_a_static_cache_are_left_out(file, mask):
    model = build("llama", "sdpa")
    cache = transformers.StaticCache(model.config, max_cache_len=20)
    case, rows = captured(model, file, input_ids=IDS, attention_mask=mask, past_key_values=cache)
    torch.testing.assert_close(result(case), rows[:12] if mask is None else rows[4:], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("mask", "options", "expected"),
    [
        (None, {"position_ids": POSITIONS}, DOCUMENTS),
        (None, {"cu_seq_lens_k": torch.tensor([0, 5, 12])}, DOCUMENTS),
        (None, {"position_ids": torch.arange(12)[None], "sliding_window": 2}, CAUSAL.triu(-1)),
        (PADDED[1:].flip(1), {}, CAUSAL[:9, :9]),
    ],
)
def test_the_forms_that_flash_attention_takes(mask, options, expected):
    q = torch.randn(1, 2, 12, 8)
    case = attention_of("a", AttentionCall(q, q, q, 1.0, True, mask, options, "flash_attention_2"))
    assert torch.equal(case.attn_mask()[0, 0], expected)
    assert torch.equal(case.q, q[:, :, -len(expected) :])


def test_the_form_that_flex_attention_takes():
    q = torch.randn(1, 2, 12, 8)
    mask = create_block_mask(lambda batch, head, query, key: DOCUMENTS[query, key], 1, 1, 12, 12, "cpu")
    case = attention_of("a", AttentionCall(q, q, q, 1.0, True, mask, {}, "flex_attention"))
    assert torch.equal(case.attn_mask()[0, 0], DOCUMENTS)


@pytest.mark.parametrize(("layout", "order"), [("bhsd", (0, 1, 2, 3)), ("bshd", (0, 2, 1, 3)), ("sbhd", (2, 0, 1, 3))])
def test_a_layout_is_given_or_in_the_file(file, layout, order):
    tensors = {"q": torch.randn(3, 4, 40, 8), "k": torch.randn(3, 2, 40, 8), "v": torch.randn(3, 2, 40, 8)}
    stored = {role: x.permute(order).contiguous() for role, x in tensors.items()}
    for given, notes in ((f" {layout.upper()}", {}), ("auto", {"Layout": f"{layout}\r\n"})):
        save_file(stored, file, notes)
        opened = read_captured(file, given)
        assert (opened.notices, opened.unused) == ((), [])
        assert all(torch.equal(getattr(opened.attention[0].read(5), role), x[:, :, :5]) for role, x in tensors.items())
    with pytest.raises(ValueError, match="given as both"):
        read_captured(file, "bshd" if layout == "bhsd" else "bhsd")
    with pytest.raises(ValueError, match="Unknown layout 'nhd'"):
        read_captured(file, "nhd")


@pytest.mark.parametrize("batch", [(), (1,)])
def test_more_heads_than_tokens_is_a_notice(file, batch):
    save_file({role: torch.randn(*batch, 512, 8, 4) for role in "qkv"}, file)
    assert "read as 512 heads of 8 tokens" in read_captured(file).notices[0]
    assert read_captured(file, "bhsd").notices == ()
    assert read_captured(file, "bshd").attention[0].shape == (1, 8, 512, 4)


def test_a_mask_that_could_mean_two_things_is_not_guessed(file):
    tensors = {role: torch.randn(2, 2, 12, 4) for role in "qkv"}
    save_file(tensors | {"mask": PADDED}, file)
    assert "mask is not used" in read_captured(file).notices[0]
    save_file(tensors | {"mask": PADDED[:, None, None].long(), "window": torch.tensor(-1)}, file)
    assert torch.equal(read_captured(file).attention[0].read().attn_mask()[:, 0, 3], PADDED)


def test_a_captured_file_holds_the_attention_that_tracing_sees(tmp_path):
    text = " ".join("abc"[index * index % 7 % 3] for index in range(1400))
    studied, path = open_model("synthetic"), tmp_path / "tensors.safetensors"
    network, _ = studied.source().load()
    with fb.capture(network, path, layers=[], attention=True), torch.no_grad():
        network(torch.tensor([list(text[:40].encode())]))
    traced = studied.attention_on(2, text, 40)
    assert len(traced) == 2
    for ours, theirs in zip(traced, open_model("default", 0, str(path)).attention(2), strict=True):
        assert (ours.name, ours.scale, ours.is_causal) == (theirs.name, theirs.scale, theirs.is_causal)
        for role in "qkv":
            assert_same_bits(getattr(ours, role), getattr(theirs, role))
    studied.attention_on(1, text[:50], 64)
    assert "50 of the 64 tokens" in studied.notices[-1]
