"""Attention as a low-precision kernel computes it. This checks the arguments, and shares out the work."""

import itertools
import math
import numbers
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...backends import choose_backend
from ...base.checks import float_tensor
from ...specs.attention_recipes import ATTENTION_RECIPES, AttentionRecipe, Quantizer, get_attention_recipe
from .masks import Visibility
from .operands import Heads
from .shapes import Sizes
from .walk import Walk

SCORES_AT_ONCE = 2**20


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    recipe: str | AttentionRecipe,
    attn_mask: torch.Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    dropout_p: float = 0.0,
    enable_gqa: bool = True,
    q_descale: torch.Tensor | float | None = None,
    k_descale: torch.Tensor | float | None = None,
    v_descale: torch.Tensor | float | None = None,
    backend: str = "auto",
) -> torch.Tensor:
    """`scaled_dot_product_attention` as a low-precision kernel computes it. Forward only.

    The two products have the tensor core's bits, but the exponential is ours: 2^x in float64, rounded to FP32, where
    a GPU approximates. An FP16 sum that overflows gives infinity or NaN. An FP8 input whose dtype is the recipe's
    element is taken as it is, unless the recipe smooths it. Any other input is quantized as the recipe says.
    Under a static scale, an FP8 input needs its descale.

    Keys that no query sees, and queries that see no key, are padding. They are removed first, so they touch no scale,
    mean or tile; such queries give zeros.

    Args:
        query: `[..., heads, L, channels]`.
        key: `[..., KV heads, S, channels]`.
        value: `[..., KV heads, S, any number of channels]`.
        recipe: A name in `ATTENTION_RECIPES`, optionally followed by changes, or an `AttentionRecipe`.
        attn_mask: Boolean (True is seen) or added to the scores. It broadcasts to `[..., heads, L, S]`.
        is_causal: As in torch, query i sees keys 0 to i, so one query against a cache takes no mask.
        scale: What multiplies the scores. The default is 1 / √channels.
        dropout_p: Must be 0.
        enable_gqa: Whether several heads may share a KV head.
        q_descale: What `query` is multiplied by to give its true values: one number, or `[..., KV heads]`.
        k_descale: The same for `key`.
        v_descale: The same for `value`.
        backend: `auto`, `numba` or `torch`.

    Returns:
        `[..., heads, L, value's channels]`, in the query's dtype. An FP8 query gives BF16 if any descale is given, as
        FlashAttention-3 does, and otherwise float32.

    Examples:
        >>> import torch
        >>> import fewbits as fb
        >>> q, k, v = torch.zeros(1, 64), torch.zeros(20_000, 64), torch.ones(20_000, 1)
        >>> round(fb.attention(q, k, v, "flash-attention-3-fp8").item(), 2)  # the sum stalls
        0.47
        >>> round(fb.attention(q, k, v, "vllm-fp8").item(), 2)
        1.0
        >>> q8, k8, v8 = (x.to(torch.float8_e4m3fn) for x in (q, k, v))
        >>> fb.attention(q8, k8, v8, "vllm-fp8", q_descale=1.0, k_descale=1.0, v_descale=0.5)
        tensor([[0.5000]], dtype=torch.bfloat16)
    """
    recipe = get_attention_recipe(recipe)
    if dropout_p:
        raise ValueError("Dropout in attention is not modelled. Pass dropout_p=0, or call the model's eval().")
    if not (scale is None or (isinstance(scale, numbers.Real) and math.isfinite(scale))):
        raise ValueError(f"scale must be a finite number or None, not {scale!r}.")
    q = float_tensor(query, "query")
    k = float_tensor(key, "key")
    v = float_tensor(value, "value")
    choose_backend(backend, q)  # an empty call would never look it up
    sizes = Sizes.of(q, k, v, enable_gqa)
    inputs = (
        Heads("query", sizes.query(q), sizes.descales(q_descale, "q_descale")),
        Heads("key", sizes.key_or_value(k), sizes.descales(k_descale, "k_descale")),
        Heads("value", sizes.key_or_value(v), sizes.descales(v_descale, "v_descale")),
    )
    for letter, given in zip("qkv", inputs, strict=True):
        _check_scaling(letter, given, getattr(recipe, letter))

    dtype = q.dtype
    if dtype.itemsize == 1:
        dtype = torch.bfloat16 if any(given.descales is not None for given in inputs) else torch.float32
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    run = partial(_attend, *inputs, sizes.mask(attn_mask), bool(is_causal), scale, backend)

    def compute() -> torch.Tensor:
        out = run(recipe)
        if recipe.against:
            out = run(ATTENTION_RECIPES["unquantized"]) + (out - run(get_attention_recipe(recipe.against)))
        return out.reshape(sizes.result).to(dtype, copy=True)

    return _ForwardOnly.apply(compute, query, key, value, attn_mask)


def _check_scaling(letter: str, given: Heads, how: Quantizer) -> None:
    """A recipe's static scale or target says how to quantize. What FP8 inputs stand for is their descale's to say."""
    if how.scale and given.values.dtype.itemsize == 1 and given.descales is None:
        raise ValueError(
            f"{given.name} is in FP8, so it is unclear whether it was already divided by {letter}.scale. If it was, "
            f"pass {letter}_descale={how.scale:g}. If not, pass {given.name}.float()."
        )
    if not (how.scheme and given.is_quantized_for(how)):
        return
    if how.scale and given.descales is not None and (given.descales == how.scale).all():
        return
    if how.scale or how.scheme.target:
        setting = f"{letter}.scale" if how.scale else f"{letter}.target"
        warnings.warn(
            f"{given.name} is already {how.element.name}, so it is taken as it is and {setting} does nothing. "
            f"Give its scale as {letter}_descale, or pass {given.name}.float() to quantize it again.",
            stacklevel=3,
        )


class _ForwardOnly(torch.autograd.Function):
    """A model runs without `no_grad`, but cannot silently train around its attention."""

    @staticmethod
    def forward(context: Any, compute: Callable[[], torch.Tensor], *inputs: Any) -> torch.Tensor:
        return compute()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> None:
        raise NotImplementedError(
            "fewbits' attention is forward only, and has no gradient. To train, use torch's attention: "
            "convert the model without `attention`."
        )


def _attend(
    q: Heads,
    k: Heads,
    v: Heads,
    mask: torch.Tensor | None,
    is_causal: bool,
    scale: float,
    backend: str,
    recipe: AttentionRecipe,
) -> torch.Tensor:
    """A sequence at a time, and of it as many heads and queries as keep a tile's scores in the cache."""
    *batch, heads, group, length, channels = q.values.shape
    out = q.values.new_zeros(*q.values.shape[:-1], v.values.shape[-1], dtype=torch.float32)
    if not (out.numel() and k.values.numel()):
        return out
    all_queries = torch.arange(length, device=out.device)
    all_keys = torch.arange(k.values.shape[-2], device=out.device)
    queries_at_once = max(1, SCORES_AT_ONCE // (group * recipe.tile.keys_at(channels)))
    mask_per_head = mask is not None and mask.shape[-4] > 1
    heads_at_once = 1 if mask_per_head else max(1, queries_at_once // length)

    for sequence in itertools.product(*map(range, batch)):
        for head in range(0, heads, heads_at_once):
            if mask_per_head or head == 0:
                seen = Visibility.of(all_queries, all_keys, None if mask is None else mask[sequence][head], is_causal)
            if not (len(seen.queries) and len(seen.keys)):
                continue
            some: tuple[int | slice, ...] = (*sequence, slice(head, head + heads_at_once))
            unpadded = q.take(some, seen.queries), k.take(some, seen.keys), v.take(some, seen.keys)
            walk = Walk(*unpadded, recipe, seen, scale, backend)
            for top in range(0, len(seen.queries), queries_at_once):
                band = range(top, min(top + queries_at_once, len(seen.queries)))
                out[some][:, :, seen.queries[band.start : band.stop]] = walk.over_keys(band)
    return out
