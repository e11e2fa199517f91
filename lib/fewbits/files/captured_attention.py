"""One call of attention, with all that decides its result, and how it is taken from a Hugging Face model."""

import math
from dataclasses import dataclass, replace

import torch

from ..models.attention_layers import AttentionCall
from ..ops.attention.masks import visible
from .recording import on_host

_ALL = slice(None)


@dataclass(frozen=True)
class Attention:
    """One call of attention. A setting is None if the file does not give it.

    Attributes:
        name: The layer's.
        q: Float32 `[batch, heads, tokens, channels]`.
        k: Likewise, perhaps with fewer heads.
        v: As `k`.
        scale: What the scores are multiplied by.
        is_causal: Whether a query sees no later key. The last query stands at the last key.
        mask: `[batch or 1, heads or 1, queries, keys]`: True where a key is seen, or floats to add to the scores.
        window: A query sees only keys that are less than this far from it.
        softcap: The scores become `softcap * tanh(scores / softcap)`.
        sinks: A score for each head, which takes part in the softmax and has no value.
    """

    name: str
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    scale: float | None
    is_causal: bool | None
    mask: torch.Tensor | None = None
    window: int | None = None
    softcap: float | None = None
    sinks: torch.Tensor | None = None

    @property
    def unmodelled(self) -> list[str]:
        """What this attention has and `fb.attention` does not, in words for a notice."""
        found = []
        if self.softcap is not None:
            found.append(f"a soft cap of {self.softcap:g}")
        if self.sinks is not None:
            found.append("learned sinks")
        return found

    def attn_mask(self, queries: slice = _ALL, keys: slice = _ALL) -> torch.Tensor | None:
        """Causality, the window and the mask as one mask of four axes, for these tokens. None if there are none.

        Where nothing is said of causality and there is no mask, it is assumed if there is a query for each key.
        """
        query_count = self.q.shape[2]
        key_count = self.k.shape[2]
        is_causal = self.is_causal
        if is_causal is None:
            is_causal = self.mask is None and query_count == key_count
        mask = None if self.mask is None else self.mask[:, :, queries, keys]
        if not is_causal and self.window is None:
            return mask
        query_places = torch.arange(key_count - query_count, key_count)[queries].view(1, 1, -1, 1)
        key_places = torch.arange(key_count)[keys]
        reach = key_count + query_count if self.window is None else self.window
        seen = key_places > query_places - reach
        seen &= key_places <= query_places if is_causal else key_places < query_places + reach
        return both_masks(seen, mask)


def both_masks(first: torch.Tensor, second: torch.Tensor | None) -> torch.Tensor:
    """What two masks do together. It is of floats if either is, with −∞ for a hidden key."""
    if second is None:
        return first
    seen = visible(first) & visible(second)
    biases = [each.float() for each in (first, second) if each.is_floating_point()]
    return torch.where(seen, sum(biases), -math.inf) if biases else seen


def kept_tokens(queries: int, keys: int, tokens: int | None) -> tuple[slice, slice]:
    """Which queries and keys to keep, for up to `tokens` queries.

    That is the start of a sequence. Where queries are not one to a key, as with a cache, the last ones and all keys.
    """
    if tokens is None:
        return _ALL, _ALL
    if queries != keys:
        return slice(-tokens, None), _ALL
    return slice(tokens), slice(tokens)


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
        return on_host(x[sequences, :, places])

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
        sinks=None if sinks is None else on_host(sinks),
    )
    if mask is not None:
        case = _with_whole_mask(case, of_scores(mask))
    if call.options.get("position_bias") is not None:
        case = replace(case, mask=both_masks(of_scores(call.options["position_bias"]), case.mask))
    return case
