"""What is kept of one call of a Hugging Face model's attention: q, k and v without padding, and its settings."""

from dataclasses import replace

import torch

from ...files.captured_attention import ATTENTION, SETTINGS, Attention, both_masks, kept_tokens
from ...files.recording import on_host, own_values
from ...models.attention_layers import AttentionCall
from ...ops.attention.masks import visible


def _is_flash(call: AttentionCall) -> bool:
    return "flash" in call.implementation


def _whole_mask(call: AttentionCall) -> torch.Tensor | None:
    """The mask of queries by keys, if the call has one. Causality and the window are then part of it."""
    batch, _, queries, _ = call.q.shape
    keys = call.k.shape[2]
    if hasattr(call.mask, "mask_mod"):
        from torch.nn.attention.flex_attention import create_mask

        return create_mask(call.mask.mask_mod, batch, 1, queries, keys, call.q.device)
    if isinstance(call.mask, torch.Tensor) and call.mask.dim() == 4:
        return call.mask[..., :keys].expand(batch, -1, queries, keys)
    return None


def _real_tokens(call: AttentionCall, mask: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    """For each sequence, True at the queries and at the keys that are neither padding nor a cache's empty places."""
    batch, _, queries, _ = call.q.shape
    keys = call.k.shape[2]
    is_query = torch.ones(batch, queries, dtype=torch.bool)
    is_key = torch.ones(batch, keys, dtype=torch.bool)
    if mask is not None:
        seen = visible(mask).any(1)
        is_query = seen.any(2).cpu()
        is_key = seen.any(1).cpu()
        if queries == keys:  # padding may see the text, but nothing sees it
            is_query &= is_key
    elif isinstance(call.mask, torch.Tensor) and call.mask.dim() == 2:  # FlashAttention's, which marks only the keys
        is_key = torch.nn.functional.pad(call.mask.bool().cpu(), (0, keys - call.mask.shape[1]))
        if call.is_causal or queries == keys:
            is_query = call.mask[:, -queries:].bool().cpu()
    elif call.implementation == "sdpa" and call.is_causal and queries > 1:  # it sets the first query at the first key
        is_key[:, queries:] = False
    return is_query, is_key


def _same_document(call: AttentionCall, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor | None:
    """FlashAttention takes packed documents with no mask: by where each ends, or by positions that start again."""
    if not _is_flash(call) or call.mask is not None or len(call.q) > 1 or call.q.shape[2] != call.k.shape[2]:
        return None
    ends = call.options.get("cu_seq_lens_k")
    positions = call.options.get("position_ids")
    if ends is not None:
        document = torch.bucketize(torch.arange(call.k.shape[2]), ends.cpu(), right=True)
    elif positions is not None and positions.dim() == 2:
        document = (positions[0] == positions.min()).cumsum(0).cpu()
    else:
        return None
    same = document[queries, None] == document[keys]
    return None if same.all() else same[None, None]


def _with_whole_mask(case: Attention, mask: torch.Tensor) -> Attention:
    """The case under a mask that overrules its settings. The mask is kept only if they do not say the same."""
    seen = visible(mask)
    has_bias = mask.is_floating_point() and bool(mask.masked_fill(~seen, 0).any())
    implied = case.attn_mask()
    if not has_bias and (seen.all() if implied is None else (seen == implied).all()):
        return case
    causal = replace(case, is_causal=True, window=None).attn_mask()
    sees_ahead = causal is not None and bool((seen & ~causal).any())
    kept = both_masks(seen, mask) if has_bias else seen
    return replace(case, mask=kept, window=None, is_causal=bool(case.is_causal) and not sees_ahead)


def attention_of(name: str, call: AttentionCall, tokens: int | None = None) -> Attention:
    """A copy of the call on the host, in its own dtypes, with as many sequences as fit in `tokens` or the start of one.

    Of a padded batch it keeps the longest sequence, without the padding.
    """
    mask = _whole_mask(call)
    is_query, is_key = _real_tokens(call, mask)
    if (is_query == is_query[0]).all() and (is_key == is_key[0]).all():
        first = 0
        count = len(is_key) if tokens is None else max(1, tokens // max(1, int(is_key[0].sum())))
    else:
        first = int(is_key.sum(1).argmax())
        count = 1
    sequences = slice(first, first + count)
    queries = is_query[first].nonzero()[:, 0]
    keys = is_key[first].nonzero()[:, 0]
    kept_queries, kept_keys = kept_tokens(len(queries), len(keys), tokens)
    queries = queries[kept_queries]
    keys = keys[kept_keys]

    def of_tokens(x: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        return on_host(own_values(x, "q, k or v")[sequences, :, places])

    def of_scores(x: torch.Tensor) -> torch.Tensor:
        return on_host(x.expand(len(call.q), -1, call.q.shape[2], -1)[sequences, :, queries[:, None], keys])

    window = call.options.get("sliding_window")
    sinks = call.options.get("s_aux")
    case = Attention(
        name,
        of_tokens(call.q, queries),
        of_tokens(call.k, keys),
        of_tokens(call.v, keys),
        call.scale,
        call.is_causal,
        mask=_same_document(call, queries, keys),
        window=window if isinstance(window, int) and 0 < window < len(keys) else None,
        softcap=call.options.get("softcap") or None,
        sinks=None if sinks is None else on_host(own_values(sinks, "sinks")),
    )
    if mask is not None:
        case = _with_whole_mask(case, of_scores(mask))
    if call.options.get("position_bias") is not None:
        case = replace(case, mask=both_masks(of_scores(call.options["position_bias"]), case.mask))
    return case


def not_kept(call: AttentionCall) -> list[str]:
    """What else changes the call's result, in words."""
    found = []
    is_mask_known = hasattr(call.mask, "mask_mod") or getattr(call.mask, "ndim", None) in (2, 4)
    if call.mask is not None and not is_mask_known:
        found.append("a mask of an unknown form")
    if call.options.get("head_mask") is not None:
        found.append("a mask on the heads")
    if call.options.get("dropout"):
        found.append("dropout")
    return found


def to_tensors(case: Attention) -> dict[str, torch.Tensor]:
    """What the file holds of it, by the last part of each key."""
    values = {role: getattr(case, role) for role in ATTENTION + SETTINGS}
    return {
        role: torch.as_tensor(
            value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu"
        ).contiguous()
        for role, value in values.items()
        if value is not None
    }
