"""A file of a model's own tensors, as `capture` writes it. Shapes are checked at once, and values as they are read."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from ..base.checks import narrow_to_float32
from ..base.names import unknown
from .captured_attention import Attention, kept_tokens
from .stored import StoredTensor
from .tensors import open_tensors
from .weights import MAX_LAYER_VALUES, natural_order

LINEAR = ("x", "w", "dy")
ATTENTION = ("q", "k", "v")
SETTINGS = ("scale", "is_causal", "mask", "window", "softcap", "sinks")
UNNAMED = "layer"
MAX_ACTIVATION_VALUES = 2**30
DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)

# The order of the axes of q, k and v, under Transformer Engine's names: s stands for tokens, and d for channels.
LAYOUTS = {
    "bhsd": "[batch, heads, tokens, channels]",
    "bshd": "[batch, tokens, heads, channels]",
    "sbhd": "[tokens, batch, heads, channels]",
}
OWN_LAYOUT = "bhsd"

# What `capture` writes in the metadata, one item to a line.
ORDER = "layers"  # their names, in the model's order
SPARED = "spared"  # the linear layers that are heads or routers
NOTICES = "notices"  # what it warned of

_LAYOUT = "layout"
_BLANKS = "\ufeff \t\r\n"
_CONTENTS = "A layer is x, w and optionally dy, or q, k and v. Several are <layer>.x, <layer>.w and so on."

Parts = dict[str, StoredTensor]  # one layer's tensors, by the last part of their keys


def _unquantized(stored: StoredTensor, what: str) -> torch.Tensor:
    found = stored.whole()
    if found.dtype not in DTYPES:
        raise ValueError(f"{what} is {found.dtype}. Save unquantized values, in FP32, BF16 or FP16.")
    return found.detach()


def _finite_copy(x: torch.Tensor, what: str) -> torch.Tensor:
    """In float32. Being a copy, it does not keep the tensor that it was cut from in memory."""
    x = narrow_to_float32(x, what).clone(memory_format=torch.contiguous_format)
    if not x.isfinite().all():
        raise ValueError(f"{what} holds NaN or infinity. Capture a step that did not overflow.")
    return x


def _check_limit(what: str, shape: tuple[int, ...], limit: int = MAX_ACTIVATION_VALUES) -> None:
    if math.prod(shape) > limit:
        power = limit.bit_length() - 1
        raise ValueError(f"{what} is {list(shape)}, over the limit of 2^{power} values. Save fewer rows.")


def _are_matrices(parts: Parts) -> bool:
    """Whether each has two axes or more, and none that is empty."""
    return all(len(each.shape) >= 2 and all(each.shape) for each in parts.values())


def _described(parts: Parts) -> str:
    return ", ".join(f"{role} {list(each.shape)}" for role, each in parts.items())


@lru_cache(maxsize=len(LINEAR))  # one layer
def _matrix(stored: StoredTensor, what: str, rows: int | None) -> torch.Tensor:
    return _finite_copy(_unquantized(stored, what).reshape(-1, stored.shape[-1])[:rows], what)


@dataclass(frozen=True, eq=False)
class StoredLayer:
    """As `models.Layer`, but each tensor is read when it is used, up to `tokens` rows of x and dy."""

    name: str
    parts: Parts
    tokens: int | None = None

    @property
    def weight(self) -> torch.Tensor:
        return _matrix(self.parts["w"], f"{self.name}.w", None)

    @property
    def inputs(self) -> torch.Tensor:
        return _matrix(self.parts["x"], f"{self.name}.x", self.tokens)

    @property
    def output_gradient(self) -> torch.Tensor:
        return _matrix(self.parts["dy"], f"{self.name}.dy", self.tokens)

    def _fits(self) -> bool:
        x = self.parts["x"].shape
        w = self.parts["w"].shape
        if len(w) != 2 or x[-1] != w[1]:
            return False
        if "dy" not in self.parts:
            return True
        dy = self.parts["dy"].shape
        # Leading axes in another order would pair each input with another token's gradient.
        one_is_flattened = 2 in (len(x), len(dy)) and math.prod(dy[:-1]) == math.prod(x[:-1])
        return dy[-1] == w[0] and (dy[:-1] == x[:-1] or one_is_flattened)

    def check(self) -> None:
        """Raise unless the shapes fit each other and the limits."""
        tensors = {role: self.parts[role] for role in LINEAR if role in self.parts}
        if not (_are_matrices(tensors) and self._fits()):
            w = tensors["w"].shape
            is_transposed = _are_matrices(tensors) and tensors["x"].shape[-1] == w[0] != w[1]
            advice = " Save w transposed." if is_transposed else ""
            raise ValueError(
                f"The shapes of {self.name} do not fit: {_described(tensors)}. They must be x [tokens, in], "
                f"w [out, in] and dy [tokens, out], with no empty axis.{advice}"
            )
        _check_limit(f"{self.name}.w", tensors["w"].shape, MAX_LAYER_VALUES)
        for role, each in tensors.items():
            _check_limit(f"{self.name}.{role}", each.shape)


def _in_own_layout(x: torch.Tensor, layout: str) -> torch.Tensor:
    """A tensor of three axes has no batch, and one of two has no heads either."""
    absent = "bh"[: 4 - x.dim()]
    axes = absent + "".join(axis for axis in layout if axis not in absent)
    return x[(None,) * len(absent)].permute([axes.index(axis) for axis in OWN_LAYOUT])


@dataclass(frozen=True, eq=False)
class StoredAttention:
    """As `Attention`, but still in the file, where q, k and v lie in `layout`."""

    name: str
    parts: Parts
    layout: str = OWN_LAYOUT

    @property
    def shape(self) -> tuple[int, ...]:
        """That of q, as `[batch, heads, tokens, channels]`."""
        return self._shape_of("q")

    def _shape_of(self, role: str) -> tuple[int, ...]:
        return tuple(_in_own_layout(torch.empty(self.parts[role].shape, device="meta"), self.layout).shape)

    @property
    def _score_shape(self) -> tuple[int, ...]:
        return (*self.shape[:3], self._shape_of("k")[2])

    def _fits(self) -> bool:
        q, k, v = map(self._shape_of, ATTENTION)
        same_batch_and_channels = (q[0], q[3]) == (k[0], k[3])
        return k[:3] == v[:3] and same_batch_and_channels and q[1] % k[1] == 0

    def check(self) -> None:
        """Raise unless the shapes of q, k and v fit each other and the limits."""
        tensors = {role: self.parts[role] for role in ATTENTION}
        for role, each in tensors.items():
            _check_limit(f"{self.name}.{role}", each.shape)
        has_known_axes = _are_matrices(tensors) and all(len(each.shape) <= 4 for each in tensors.values())
        if not (has_known_axes and self._fits()):
            raise ValueError(
                f"The shapes of {self.name} do not fit: {_described(tensors)}. Each must be {LAYOUTS[self.layout]}, "
                "with no empty axis, and the heads of q a multiple of those of k and v. For another order of axes, "
                f"give the layout: {', '.join(LAYOUTS)}."
            )
        if self._has_mask():
            _check_limit(f"{self.name}.mask", self.parts["mask"].shape)

    def _has_mask(self) -> bool:
        """Whether the file has a mask whose shape can mean only one thing."""
        if "mask" not in self.parts:
            return False
        shape = self.parts["mask"].shape
        batch, _, queries, keys = self._score_shape
        if len(shape) == 2:
            may_be_padding = 1 < batch == queries
            return shape == (queries, keys) and not may_be_padding
        return len(shape) == 4 and all(ours in (1, full) for ours, full in zip(shape, self._score_shape, strict=True))

    def notices(self, is_layout_known: bool) -> Iterator[str]:
        """What may have been misread."""
        _, heads, _, keys = self._score_shape
        if heads > keys and not is_layout_known:
            yield (
                f"{self.name} is read as {heads:,} heads of {keys:,} tokens. If q, k and v were saved as "
                f"{LAYOUTS['bshd']}, give the layout bshd; if not, bhsd."
            )
        if "mask" in self.parts and not self._has_mask():
            yield (
                f"{self.name}.mask is not used: its shape {list(self.parts['mask'].shape)} does not say which query "
                f"sees which key. Save one of four axes that broadcasts to {list(self._score_shape)}."
            )

    def _number(self, role: str) -> float | None:
        if role not in self.parts:
            return None
        value = self.parts[role].whole()
        if value.numel() != 1 or not math.isfinite(value.item()):
            raise ValueError(f"{self.name}.{role} must be one finite number.")
        return float(value.item())

    def _limit(self, role: str) -> float | None:
        """FlashAttention switches a window off with −1, and a soft cap with 0."""
        value = self._number(role)
        return value if value is not None and value > 0 else None

    def _mask(self, queries: slice, keys: slice) -> torch.Tensor | None:
        if not self._has_mask():
            return None
        mask = self.parts["mask"].whole().detach()
        if not mask.is_floating_point():
            mask = mask != 0
        elif (mask.isnan() | mask.isposinf()).any():
            raise ValueError(f"{self.name}.mask holds NaN or +infinity. Hide a key with False or -infinity.")
        mask = _in_own_layout(mask, OWN_LAYOUT).expand(-1, -1, *self._score_shape[2:])
        return mask[:, :, queries, keys]

    def _tensor(self, role: str, tokens: slice) -> torch.Tensor:
        what = f"{self.name}.{role}"
        whole = _in_own_layout(_unquantized(self.parts[role], what), self.layout)
        return _finite_copy(whole[:, :, tokens], what)

    def read(self, tokens: int | None = None) -> Attention:
        """Whole, or with up to `tokens` queries, as `kept_tokens` chooses them."""
        queries, keys = kept_tokens(self.shape[2], self._shape_of("k")[2], tokens or None)
        is_causal = self._number("is_causal")
        window = self._limit("window")
        return Attention(
            self.name,
            self._tensor("q", queries),
            self._tensor("k", keys),
            self._tensor("v", keys),
            scale=self._number("scale"),
            is_causal=None if is_causal is None else bool(is_causal),
            mask=self._mask(queries, keys),
            window=None if window is None else math.ceil(window),
            softcap=self._limit("softcap"),
            sinks=self.parts["sinks"].whole().detach().float() if "sinks" in self.parts else None,
        )


@dataclass(frozen=True)
class Captured:
    """What a file holds. Whoever uses it must show the user `unused` and `notices`.

    Attributes:
        file: Where it is.
        layers: The linear layers.
        attention: The attention layers.
        unused: The keys that are part of neither.
        spared: The names of the model's linear layers that are heads or routers, if `capture` wrote the file.
        notices: Sentences on what the file lacks, or what may have been misread.
    """

    file: Path
    layers: list[StoredLayer]
    attention: list[StoredAttention]
    unused: list[str]
    spared: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()


def _split(key: str) -> tuple[str, str]:
    """The layer and the role."""
    layer, _, role = key.rpartition(".")
    return layer.strip(_BLANKS) or UNNAMED, role.strip(_BLANKS).lower()


def looks_captured(keys: Iterable[str]) -> bool:
    """Whether some layer has both x and w, or both q and k."""
    found = set(map(_split, keys))
    partners = {"x": "w", "q": "k"}
    return any((layer, partners.get(role)) in found for layer, role in found)


def _lines(notes: dict[str, Any], key: str) -> tuple[str, ...]:
    return tuple(notes[key].splitlines()) if isinstance(notes.get(key), str) else ()


def _by_layer(tensors: dict[str, StoredTensor], order: tuple[str, ...]) -> dict[str, Parts]:
    found: dict[str, Parts] = {}
    for key, tensor in tensors.items():
        layer, role = _split(key)
        parts = found.setdefault(layer, {})
        if role in parts:
            raise ValueError(f"Two keys name {role} of {layer}, one of them {key!r}. Keep one.")
        parts[role] = tensor
    places = {name: place for place, name in enumerate(order)}
    names = sorted(found, key=lambda name: (places.get(name, len(places)), natural_order(name)))
    return {name: found[name] for name in names}


def _having(roles: tuple[str, ...], layers: dict[str, Parts]) -> dict[str, Parts]:
    """The layers that have any of these roles. Each must then have them all, but for dy."""
    found = {name: parts for name, parts in layers.items() if parts.keys() & roles}
    for name, parts in found.items():
        if missing := [role for role in roles if role not in parts and role != "dy"]:
            present = {role: parts[role] for role in roles if role in parts}
            raise ValueError(f"{name} has {_described(present)}, but no {' or '.join(missing)}. {_CONTENTS}")
    return found


def _known_layout(given: str | None, notes: dict[str, Any]) -> str | None:
    """The layout that the caller or the file gives. None if neither does."""
    stated = [note for key, note in notes.items() if _split(key)[1] == _LAYOUT]
    if notes.keys() >= {ORDER, SPARED}:
        stated.append(OWN_LAYOUT)
    layouts = {str(each).strip(_BLANKS).lower() for each in (given, *stated) if each is not None} - {"auto"}
    if strange := layouts - LAYOUTS.keys():
        raise ValueError(unknown("layout", min(strange), LAYOUTS))
    if len(layouts) > 1:
        raise ValueError(
            f"The layout is given as both {' and '.join(sorted(layouts))}. Leave it to the file, or mend that."
        )
    return layouts.pop() if layouts else None


def _unused_notes(notes: dict[str, Any]) -> list[str]:
    known = (ORDER, SPARED, NOTICES, "format")  # safetensors' own
    return [key for key, note in notes.items() if note is not None and key not in known and _split(key)[1] != _LAYOUT]


def read_captured(path: str | Path, layout: str | None = None) -> Captured:
    """List the layers of a safetensors, npz or .pt file: in the model's order if `capture` wrote it, else by name.

    Args:
        path: The file.
        layout: The order of the axes of q, k and v: "bhsd", "bshd" or "sbhd", for batch, heads, sequence and
            channels. None or "auto" takes what the file says, or else "bhsd".
    """
    opened = open_tensors(path)
    found = _by_layer(opened.tensors, _lines(opened.notes, ORDER))
    linear = _having(LINEAR, found)
    attending = _having(ATTENTION, found)
    if not (linear or attending):
        keys = list(opened.tensors)
        shown = ", ".join(keys if len(keys) <= 3 else [*keys[:3], "..."])
        raise ValueError(f"It holds {shown or 'nothing'}. {_CONTENTS} A model's weights alone go in `model`.")
    layout = _known_layout(layout, opened.notes) if attending else None
    layers = [StoredLayer(name, parts) for name, parts in linear.items()]
    attention = [StoredAttention(name, parts, layout or OWN_LAYOUT) for name, parts in attending.items()]
    for layer in layers:
        layer.check()
    notices = list(_lines(opened.notes, NOTICES))
    for each in attention:
        each.check()
        notices += each.notices(is_layout_known=layout is not None)
    used = {(name, role) for name in linear for role in LINEAR}
    used |= {(name, role) for name in attending for role in ATTENTION + SETTINGS}
    unused = [key for key in opened.tensors if _split(key) not in used] + _unused_notes(opened.notes)
    return Captured(opened.file, layers, attention, unused, _lines(opened.notes, SPARED), tuple(notices))
