"""A GEMM's operands and output, as people save them on a GPU machine. The keys become `diagnose`'s arguments."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ...files.tensors import read_tensors
from ...ops.products.operands import Input
from ...ops.products.stored_operands import dtype_format
from ...specs.formats import get_format
from .calls import Call, is_kn, read_call
from .explaining import Diagnosis, diagnose_call
from .sides import Side

_SPELLINGS = {
    "a": "a x lhs mat1 mat_a input",
    "b": "b w weight rhs mat2 mat_b",
    "c": "c bias addend",
    "d": "d y out output result",
    "offs": "offs offsets",
    "format": "input_format format",
    **{name: name for name in ("alpha", "beta", "scale_result", "d_format", "b_layout", "block")},
    **{name: name for name in ("scheme", "scale_rule", "rounding")},
}
for _side, _letter in ("ax", "bw"):
    _SPELLINGS |= {f"{_side}_{name}": f"{_side}_{name}" for name in ("format", "tensor_scale", "original", "scheme")}
    _SPELLINGS[f"{_side}_scale"] = f"{_side}_scale {_side}_scales scale_{_side} {_letter}_scale sf{_side}"
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_TEXTS = ("format", "layout", "scheme", "rule", "rounding")  # the endings of roles that are no numbers
_NUMBERS = ("alpha", "beta", "scale", "scale_result", "offs", "block")  # which safetensors' notes hold as text
_MULTIPLIERS = re.compile(r"scal|alpha|beta|^sf|_sf|^gs|_gs$")


@dataclass(frozen=True, eq=False)
class Dump(Call):
    """A `Call` that was read from a file. Its `unused` keys had no part in it."""

    def diagnose(self, allow_bf16_partials: bool = False) -> Diagnosis:
        return diagnose_call(self, allow_bf16_partials)


def _numbers_in(text: str, key: str) -> torch.Tensor:
    try:
        numbers = torch.tensor([float(word) for word in text.strip("[]() ").split(",")], dtype=torch.float64)
    except ValueError:
        raise ValueError(f"{key!r} must be a number or a tensor, not the text {text!r}.") from None
    return numbers.squeeze(0)


def _value_of(role: str, key: str, value: Any) -> Any:
    if role.endswith(_TEXTS):
        return value
    if isinstance(value, str) and role.endswith(_NUMBERS):
        value = _numbers_in(value, key)
    if not isinstance(value, torch.Tensor):
        raise ValueError(f"{key!r} must be a tensor, not {type(value).__name__}.")
    if role in ("offs", "block") and torch.equal(value.long().to(value.dtype), value):
        value = value.long()
    return value.tolist() if role == "block" else value


def _by_role(content: dict[str, Any]) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The content under the names of `diagnose`'s arguments, and the keys that are none of them."""
    roles: dict[str, Any] = {}
    keys: dict[str, str] = {}
    unused = []
    for key, value in content.items():
        role = _ROLES.get(key.strip().lower().replace("-", "_"))
        if isinstance(value, str) and role == "a":
            role = "format"  # `input`, naming the inputs' format
        if value is None or (role == "format" and value == "pt"):  # safetensors' own note
            continue
        if role is None:
            unused.append(key)
        elif role in roles:
            raise ValueError(f"Both {keys[role]!r} and {key!r} could be {role}. Keep one.")
        else:
            roles[role] = _value_of(role, key, value)
            keys[role] = key

    for role in "abd":
        if role not in roles:
            found = ", ".join(map(repr, content))
            raise ValueError(f"The dump needs a matrix named one of: {_SPELLINGS[role]}. It has {found}.")
        if roles[role].dim() < 2:
            shape = list(roles[role].shape)
            raise ValueError(
                f"{keys[role]!r} is {shape}, but must be a matrix or a stack of them. Save a row as x[None]."
            )
    _refuse_multipliers(unused, content)
    return roles, tuple(unused)


def _refuse_multipliers(unused: list[str], content: dict[str, Any]) -> None:
    """Leaving one out would convict a sound kernel."""
    for key in unused:
        value = content[key]
        is_numeric = isinstance(value, torch.Tensor) or re.fullmatch(r"\s*[-+]?[\d.]+(e[-+]?\d+)?\s*", str(value), re.I)
        if is_numeric and _MULTIPLIERS.search(key.lower()):
            raise ValueError(
                f"What {key!r} scales is unclear. Name it a_scale, b_scale, a_tensor_scale, b_tensor_scale, "
                "alpha, beta or scale_result."
            )


def _layout_by_shape(b: torch.Tensor, d: torch.Tensor) -> str:
    height, width = b.shape[-2:]
    if height == width > 1 and b.dim() == 2:
        raise ValueError(
            "b is square, so its layout is unclear. Set `b_layout` to nk (like F.linear) or kn (like a @ b)."
        )
    return "kn" if height != d.shape[-1] == width else "nk"


def _formats(roles: dict[str, Any], asked: str | None) -> list[Any]:
    """Of a and b. A format that is named for both serves those whose dtype leaves a doubt."""
    shared = asked or roles.get("format")
    is_certain = [roles[side].dtype.itemsize == 1 and dtype_format(roles[side]) is not None for side in "ab"]
    if shared and all(is_certain) and get_format(shared) not in [dtype_format(roles[side]) for side in "ab"]:
        return [shared, shared]  # it can only mean that they hold that format's values
    return [
        roles.get(f"{side}_format") if certain else asked or roles.get(f"{side}_format") or shared
        for side, certain in zip("ab", is_certain, strict=True)
    ]


def _described(roles: dict[str, Any], side: str, format: Any, asked_scheme: str | None) -> Side:
    scale = roles.get(f"{side}_scale")
    tensor_scale = roles.get(f"{side}_tensor_scale")
    is_scaled = scale is not None or tensor_scale is not None
    scheme = roles.get(f"{side}_scheme")
    if is_scaled:  # in a weight-only product, a scheme that is named for both is the weights'
        scheme = asked_scheme or scheme or roles.get("scheme")
    return Side(side, roles[side], format, scale, tensor_scale, roles.get(f"{side}_original"), scheme)


def _as_float32(x: Input) -> Input:
    return x.float() if isinstance(x, torch.Tensor) and x.dtype != torch.float64 else x


def read_dump(
    path: str | Path,
    format: str | None = None,
    b_layout: str | None = None,
    block: int | None = None,
    scheme: str | None = None,
) -> Dump:
    """Read a dump; `docs/checking.md` lists its keys. The arguments, where given, replace the file's own notes."""
    roles, unused = _by_role(read_tensors(path))
    d = roles["d"]
    if d.dtype == torch.float64 and torch.equal(d.float().double().nan_to_num(), d.nan_to_num()):
        d = d.float()  # as NumPy widens it
    a_format, b_format = _formats(roles, format)
    a = _described(roles, "a", a_format, scheme)
    b = _described(roles, "b", b_format, scheme)
    if (scheme or "scheme" in roles) and not (a.scheme or b.scheme):
        raise ValueError("A scheme is named, but the dump has no scales. Save a_scale and b_scale too.")

    layout = b_layout or roles.get("b_layout") or _layout_by_shape(b.x, d)
    width = b.x.shape[-1 if is_kn(layout) else -2]
    if "offs" not in roles and d.shape[-2:] != (a.x.shape[-2], width):
        raise ValueError(
            f"a {list(a.x.shape)} times b {list(b.x.shape)} (as {layout}) does not give d {list(d.shape)}. "
            "Check `b_layout`."
        )
    options: dict[str, Any] = {name: roles.get(name) for name in ("d_format", "offs", "alpha", "beta", "scale_result")}
    options["block"] = block or roles.get("block") or None
    options["quantizing"] = {name: roles[name] for name in ("scale_rule", "rounding") if name in roles}
    try:
        call = read_call(a, b, d, roles.get("c"), b_layout=layout, **options)
        call.problem()  # raises if the shapes do not fit
    except TypeError as error:  # in a file, a wrong type is a wrong value
        raise ValueError(str(error)) from None
    return Dump(**vars(replace(call, a=_as_float32(call.a), b=_as_float32(call.b), unused=unused)))
