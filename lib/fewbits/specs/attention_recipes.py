"""Low-precision attention kernels, as data. `docs/attention.md` says where each preset was read."""

import numbers
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from ..base.checks import is_whole
from ..base.display import Presets, html_table
from ..base.names import look_up
from .accumulators import ACCUMULATORS, Accumulator, Datapath, get_accumulator, require_datapath
from .changes import SCHEME_FIELDS, apply_changes, read_recipe
from .evidence import DEFINED_BY_USER, tie_evidence
from .formats import FP32, Format
from .schemes import SCALE_RULES, Scheme, check_static_scale, get_scheme, unused_under_static_scale

MAX_TILE = 4096
MAX_RESCALE_THRESHOLD = 64  # a weight of 2^64 leaves FP32 room for its products
_TRUTHS = {"true": True, "false": False, "yes": True, "no": False, "1": True, "0": False}
_ORDERS = {order: order for order in ("first-to-last", "last-to-first")}


def _is_count(value: object, most: int = 2**32) -> bool:
    return is_whole(value) and 0 < value <= most


def _is_number(value: Any, least: float, most: float) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and least <= float(value) <= most


@dataclass(frozen=True)
class Quantizer:
    """How Q, K, P or V is quantized. Blocks run along the summed axis.

    Args:
        scheme: None leaves the operand in FP32. A "tensor" is one sequence's KV head, or all the queries that read it.
        smooth: Whether the mean over tokens is subtracted first.
        tensor_scale: False leaves a scheme like nvfp4 with only its block scales.
        threads: `(n, run)` is SageAttention's per-thread quantizer: rows are dealt, `run` at a time, to `n` blocks in
            turn. Its scale is amax / target + 1e-7, and an integer's ties round away from zero.
        scale: A static scale, in place of a measured one. It is every block's scale, or nvfp4's tensor scale.
    """

    scheme: Scheme | None = None
    smooth: bool = False
    tensor_scale: bool = True
    threads: tuple[int, int] | None = None
    scale: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "scheme", self.scheme and get_scheme(self.scheme))
        for name in ("smooth", "tensor_scale"):
            object.__setattr__(self, name, look_up("truth value", str(getattr(self, name)), _TRUTHS))
        if self.threads is not None:
            is_pair = isinstance(self.threads, tuple | list) and len(self.threads) == 2
            if not (is_pair and all(map(_is_count, self.threads))):
                raise ValueError(f"threads must be none, or blocks by rows at a time, like 8x1; got {self.threads!r}.")
            object.__setattr__(self, "threads", tuple(self.threads))
        object.__setattr__(self, "scale", check_static_scale(self.scale, self.scheme))

    @property
    def unused_fields(self) -> dict[str, str]:
        """The fields that make no difference here, each with the reason."""
        if self.scheme is None:
            return dict.fromkeys(["threads", "tensor_scale"], "the operand is unquantized")
        if self.threads:
            return dict.fromkeys(["scale_rule", "min_amax"], "a per-thread scale is always amax / target + 1e-7")
        return unused_under_static_scale(self.scale, self.scheme)

    @property
    def element(self) -> Format:
        return self.scheme.element if self.scheme else FP32

    @property
    def inner_scale(self) -> Format | None:
        """The format of the block scales that the instruction applies."""
        return self.scheme.scale if self.scheme and self.scheme.scale != FP32 else None


@dataclass(frozen=True)
class Sums:
    """How one of the two products is summed.

    Args:
        accumulator: The instruction, or an idealized accumulator.
        promote_every: The channels or keys after which its sum is added to an FP32 total. For P V it may be "tile".
    """

    accumulator: Accumulator = ACCUMULATORS["fp32"]
    promote_every: int | Literal["tile"] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "accumulator", get_accumulator(self.accumulator))
        if not (self.promote_every in (None, "tile") or _is_count(self.promote_every)):
            raise ValueError(f"promote_every must be a positive integer, tile or none, not {self.promote_every!r}.")

    @property
    def interval(self) -> int | None:
        """The products between promotions, where that does not depend on the tile."""
        if self.promote_every == "tile":
            return None
        return self.promote_every or self.accumulator.promote_every

    def datapath(self, a: Quantizer, b: Quantizer) -> Datapath | None:
        """The way through the tensor core that takes these operands; None for an idealized accumulator."""
        if not self.accumulator.datapaths:
            return None
        return require_datapath(self.accumulator, a.element, b.element, a.inner_scale, b.inner_scale)

    def describe(self) -> str:
        every = self.promote_every or self.interval
        return f"{self.accumulator.name}, promoted every {every}" if every else self.accumulator.name


@dataclass(frozen=True)
class Tile:
    """How the kernel walks over the keys.

    Args:
        queries: The queries that share a mean, where Q is smoothed.
        keys: The keys to a tile: a number, or pairs of (largest head size, keys).
        order: `first-to-last` or `last-to-first`.
        rescale_threshold: A query keeps its running maximum until a tile's passes it by more than this, in base 2.
            Until then its weights may reach 2^threshold times P's target, and clip.
    """

    queries: int = 128
    keys: int | tuple[tuple[int, int], ...] = 128
    order: str = "first-to-last"
    rescale_threshold: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "order", look_up("order", self.order, _ORDERS))
        if not all(_is_count(side, MAX_TILE) for side in (self.queries, *self.lengths)):
            raise ValueError(f"A tile has 1 to {MAX_TILE} queries and keys, not {self.queries!r} and {self.keys!r}.")
        if not (self.rescale_threshold is None or _is_number(self.rescale_threshold, 0, MAX_RESCALE_THRESHOLD)):
            raise ValueError(
                f"rescale_threshold must be from 0 to {MAX_RESCALE_THRESHOLD}, or none; got {self.rescale_threshold!r}."
            )

    @property
    def lengths(self) -> list[int]:
        return [keys for _, keys in self.keys] if isinstance(self.keys, tuple) else [self.keys]

    def keys_at(self, head_size: int) -> int:
        """A head larger than any listed takes the last tile."""
        pairs = self.keys if isinstance(self.keys, tuple) else ()
        return next((keys for largest, keys in pairs if head_size <= largest), self.lengths[-1])

    def describe(self) -> str:
        text = f"{'/'.join(map(str, self.lengths))} keys, {self.order}"
        return f"{text}, rescaled past {self.rescale_threshold:g}" if self.rescale_threshold else text


@dataclass(frozen=True)
class AttentionRecipe:
    """What an attention kernel does to its four operands and its two products. `get_attention_recipe` makes one.

    Args:
        name: What tables call it.
        q: How the queries are quantized.
        k: How the keys are.
        p: How the softmax's weights are.
        v: How the values are.
        qk: How Q Kᵀ is summed over channels.
        pv: How P V is summed over keys.
        tile: How the keys are walked.
        against: With this, the result is unquantized attention plus the difference from that recipe. See `alone`.
        evidence: What stands behind the model. A changed copy has none.
    """

    name: str
    q: Quantizer = Quantizer()
    k: Quantizer = Quantizer()
    p: Quantizer = Quantizer()
    v: Quantizer = Quantizer()
    qk: Sums = Sums()
    pv: Sums = Sums()
    tile: Tile = Tile()
    against: "AttentionRecipe | None" = None
    evidence: str = field(default=DEFINED_BY_USER, compare=False)

    def __post_init__(self) -> None:
        tie_evidence(self)

    @property
    def p_factor(self) -> float:
        """What the largest weight so far maps to. It stands in for P's FP32 scale, or its tensor scale."""
        scheme = self.p.scheme
        if scheme is None or scheme.scale.powers_only:
            return 1.0
        if scheme.is_two_level:
            return scheme.element.largest * scheme.scale.largest
        return scheme.target or scheme.element.largest

    def changed(self, changes: Mapping[str, Any] | str) -> "AttentionRecipe":
        """A copy with `"pv.promote_every=32 v.smooth=true"`, or a dict of the same, as for `Recipe.changed`.

        After `alone`, the recipe that is subtracted changes too, and keeps only its own P V sums.
        """
        recipe = apply_changes(self, changes, _FIELDS, "pv.promote_every=32")
        if self.against is None:
            return recipe
        return replace(recipe, against=replace(self.against.changed(changes), pv=self.against.pv))

    def with_exact_sums(self) -> "AttentionRecipe":
        """The same quantized P and V, summed exactly."""
        return self.changed("pv.accumulator=exact pv.promote_every=none")

    def alone(self) -> "AttentionRecipe":
        """Unquantized attention, plus only the error of this recipe's P V accumulator."""
        return replace(self, name=f"{self.name}, P V sums alone", against=self.with_exact_sums())

    def _repr_html_(self) -> str:
        operands = [(name, _described(name, getattr(self, name))) for name in "qkpv"]
        rest = [(name, getattr(self, name).describe()) for name in ("qk", "pv", "tile")]
        return html_table(f"Attention {self.name}", [*operands, *rest, ("evidence", self.evidence)])


def _described(name: str, operand: Quantizer) -> str:
    text = operand.scheme.describe() if operand.scheme else "unquantized"
    if name == "p" or not operand.tensor_scale:
        text = text.partition(" under")[0]
    if operand.smooth:
        text = f"smoothed; {text}"
    if operand.threads:
        text += ", per thread"
    if operand.scale:
        text += f", at a static scale of {operand.scale:g}"
    return text


_PARTS = {
    "q k p v": ["scheme", *SCHEME_FIELDS],
    "q k v": ["smooth", "tensor_scale", "scale"],
    "q k": ["threads"],
    "qk pv": [each.name for each in fields(Sums)],
    "tile": [each.name for each in fields(Tile)],
}
_FIELDS = {name: parts.split() for parts, names in _PARTS.items() for name in names}


def _obstacle(name: str, operand: Quantizer, tiles: list[int], on_core: bool) -> str | None:
    """Why an operand cannot be quantized as it says. `on_core` is whether a tensor core multiplies it."""
    if name == "p" and (operand.smooth or operand.threads or operand.scale):
        return "P has no smoothing, no threads and no scale but its target"
    scheme = operand.scheme
    if scheme is None:
        return None
    rows, columns = scheme.block
    has_fp32_scales = scheme.scale == FP32
    spans_the_sum = columns is None
    # An idealized accumulator takes dequantized Q, K and V, so their FP32 scales may change anywhere.
    is_dequantized = has_fp32_scales and not on_core and name != "p"
    if (has_fp32_scales != spans_the_sum and not is_dequantized) or scheme.outer_block != (None, None):
        return "FP32 scales must span the summed axis, as fp8-row's and fp8-tensor's do, and no others may"
    if operand.scale and operand.threads:
        return f"per-thread scales are measured. Set {name}.threads=none, or {name}.scale=none"
    if operand.scale and scheme.is_two_level and not operand.tensor_scale:
        return f"a static scale is the tensor scale. Set {name}.tensor_scale=true, or {name}.scale=none"
    if operand.threads and not (spans_the_sum and rows and rows % operand.threads[1] == 0):
        return f"threads need FP32 scales, in blocks of whole runs of rows. Set {name}.threads=none"
    lacks_tensor_scale = scheme.is_two_level and (name == "p" or not operand.tensor_scale)
    if lacks_tensor_scale and scheme.scale_rule != SCALE_RULES["nearest"]:
        return "without a tensor scale, the only scale rule is nearest"
    if name == "p" and not (rows == 1 or scheme.block == (None, None)):
        return "each query has its own scales, so a block is one row"
    if name in "pv" and any(tile % (columns or 1) for tile in tiles):
        return f"tile.keys must be a multiple of the block's {columns} keys"
    return None


def _check_operand(recipe: AttentionRecipe, name: str) -> None:
    operand: Quantizer = getattr(recipe, name)
    sums = recipe.qk if name in "qk" else recipe.pv
    obstacle = _obstacle(name, operand, recipe.tile.lengths, on_core=bool(sums.accumulator.datapaths))
    if obstacle:
        raise ValueError(f"Attention cannot quantize {name} like this: {obstacle}.")
    scheme = operand.scheme
    if name == "p" and scheme and scheme.scale == FP32 and (scheme.scale_rule or scheme.min_amax):
        warnings.warn("p.scale_rule and p.min_amax do nothing here: P's only FP32 scale is p.target.", stacklevel=4)


def _check_sums(name: str, sums: Sums, a: Quantizer, b: Quantizer, tiles: list[int]) -> None:
    """`tiles` are the lengths at which the product's summed axis is cut."""
    try:
        path = sums.datapath(a, b)
    except ValueError as error:
        raise ValueError(f"For {name}.accumulator: {error}") from None
    if sums.promote_every == "tile" and not tiles:
        raise ValueError(f"Only P V is summed over tiles of keys. Give {name}.promote_every in channels.")
    if path is None:
        return
    if sums.interval and sums.interval % path.width:
        raise ValueError(f"{name}.promote_every must be a multiple of {path.width} for {sums.accumulator.name}.")
    if any(tile % path.width for tile in tiles):
        raise ValueError(f"tile.keys must be a multiple of {path.width} for {sums.accumulator.name}.")


def _preset(name: str, changes: str, evidence: str, keys: int | tuple[tuple[int, int], ...] = 128) -> AttentionRecipe:
    recipe = AttentionRecipe(name, tile=Tile(keys=keys))
    return replace(recipe.changed(changes), name=name, evidence=evidence)


_READ = "read from its source; not compared with a GPU"
_IDEAL_CACHE = "idealized: K and V are rounded as a cache stores them, and the rest is FP32"
_FLASH = "*.scheme=fp8-tensor p.target=256 *.accumulator=hopper-wgmma-fp32 tile.order=last-to-first"
_SAGE_2 = (
    "*.scheme=fp8-row q.element=int8 q.block=4xall q.threads=8x1 k.element=int8 k.block=16xall k.threads=4x2 "
    f"k.smooth=true p.target={2**8.807} qk.accumulator=exact pv.promote_every=64"
)
_SAGE_3 = (
    "*.scheme=nvfp4 *.tensor_scale=false q.smooth=true k.smooth=true *.accumulator=blackwell-tcgen05-fp32 "
    "pv.promote_every=128 tile.order=last-to-first"
)
_PRESETS = [
    _preset("unquantized", "", "equals torch's attention to FP32 rounding"),
    _preset("flash-attention-3-fp8", _FLASH, _READ, keys=((64, 160), (96, 128), (128, 224), (192, 160), (256, 128))),
    _preset("sage-attention-2", f"{_SAGE_2} pv.accumulator=ada-mma-fp32", f"the INT8 kernel for Ada, {_READ}", keys=64),
    _preset(
        "sage-attention-2++",
        f"{_SAGE_2} pv.accumulator=ada-mma-fp16 v.target=2.25",
        f"the INT8 kernel for Ada, {_READ}",
        keys=64,
    ),
    _preset(
        "sage-attention-3",
        _SAGE_3,
        f"{_READ}. It borrows blackwell-tcgen05-fp32, which on NVFP4 equals MMA-Sim's model of the RTX 50",
    ),
    _preset(
        "vllm-fp8",
        f"{_FLASH} pv.promote_every=tile",
        f"vLLM's fork of FlashAttention-3 in prefill, {_READ}",
        keys=((96, 128), (128, 192), (192, 96), (256, 128)),
    ),
    _preset(
        "vllm-fp8-decode",
        f"{_FLASH} pv.promote_every=tile",
        f"vLLM's fork of FlashAttention-3 in decoding, {_READ}",
        keys=((96, 128), (192, 96), (256, 128)),
    ),
    _preset("fp8-kv-cache", "[kv].scheme=fp8-tensor", _IDEAL_CACHE),
    # A cache quantizes each token as it comes, so V's blocks run along its channels, across the summed axis.
    _preset("nvfp4-kv-cache", "[kv].scheme=nvfp4 v.block=16x1", _IDEAL_CACHE),
]


def _columns(recipe: AttentionRecipe) -> dict[str, str]:
    elements = {name.upper(): getattr(recipe, name).element.name for name in "qkpv"}
    return elements | {"P V is summed in": recipe.pv.describe()}


ATTENTION_RECIPES = Presets({recipe.name: recipe for recipe in _PRESETS}, "Attention recipes", _columns)


def get_attention_recipe(recipe: str | AttentionRecipe) -> AttentionRecipe:
    """Look up an attention recipe, apply any changes, and check that a kernel could run it.

    Args:
        recipe: A name in `ATTENTION_RECIPES`, optionally followed by changes, or an `AttentionRecipe`.

    Returns:
        The `AttentionRecipe`.

    Examples:
        >>> import fewbits as fb
        >>> fb.get_attention_recipe("flash-attention-3-fp8 pv.promote_every=32").pv.promote_every
        32
        >>> fb.get_attention_recipe("fp8-kv-cache k.scale=1 v.scale=1").v.scale
        1.0
    """
    if not isinstance(recipe, AttentionRecipe | str):
        raise TypeError(f"An attention recipe is a name, like 'sage-attention-2', not a {type(recipe).__name__}.")
    if isinstance(recipe, str):
        return get_attention_recipe(read_recipe("attention recipe", recipe, ATTENTION_RECIPES))
    # Changes pass through states that no kernel could run, so only their result is checked.
    for operand in "qkpv":
        _check_operand(recipe, operand)
    _check_sums("qk", recipe.qk, recipe.q, recipe.k, [])
    _check_sums("pv", recipe.pv, recipe.p, recipe.v, recipe.tile.lengths)
    return recipe
