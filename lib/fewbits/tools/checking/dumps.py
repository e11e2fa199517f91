"""A GEMM's operands and output, as people save them on a GPU machine. The keys become `diagnose`'s arguments."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ...files.tensors import read_tensors
from ...specs.formats import get_format
from .calls import Arguments, is_kn
from .declared import check
from .explaining import describe
from .gemms.judging import Diagnosis
from .stored.elements import dtype_format

_SPELLINGS = {
    "a": "a x lhs mat1 mat_a input",
    "b": "b w weight rhs mat2 mat_b",
    "c": "c bias addend",
    "d": "d y out output result",
    "offs": "offs offsets",
    "format": "input_format format",
    **{name: name for name in ("alpha", "beta", "scale_result", "d_format", "b_layout", "block")},
    **{name: name for name in ("accumulator", "scheme", "scale_rule", "rounding", "static")},
}
for _side, _letter in ("ax", "bw"):
    _SPELLINGS |= {f"{_side}_{name}": f"{_side}_{name}" for name in ("format", "tensor_scale", "original", "scheme")}
    _SPELLINGS[f"{_side}_scale"] = f"{_side}_scale {_side}_scales scale_{_side} {_letter}_scale sf{_side}"
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings.split()}
_TEXTS = (
    "format",
    "layout",
    "scheme",
    "rule",
    "rounding",
    "accumulator",
    "static",
)  # ends of roles that are no numbers
_NUMBERS = ("alpha", "beta", "scale", "scale_result", "offs", "block")  # which safetensors' notes hold as text
_MULTIPLIERS = re.compile(r"scal|alpha|beta|^sf|_sf|^gs|_gs$")


@dataclass(frozen=True, eq=False)
class Dump:
    """What a file says of one call of a kernel. Its `unused` keys had no part in it."""

    arguments: Arguments
    accumulator: str
    unused: tuple[str, ...]

    def check(self) -> Diagnosis:
        """The verdict of `assert_gemm`."""
        return check(self.arguments, self.accumulator)

    def diagnose(self) -> Diagnosis:
        """That of `diagnose`, which takes any known arithmetic for sound."""
        return describe(self.arguments)


def _numbers_in(text: str, key: str) -> torch.Tensor:
    try:
        numbers = torch.tensor([float(word) for word in text.strip("[]() ").split(",")], dtype=torch.float64)
    except ValueError:
        raise ValueError(f"{key!r} must be a number or a tensor, not the text {text!r}.") from None
    return numbers.squeeze(0)


def _value_of(role: str, key: str, value: Any) -> Any:
    if role.endswith(_TEXTS):
        return value.item() if role == "static" and isinstance(value, torch.Tensor) else value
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


def _formats(roles: dict[str, Any], asked: str | None) -> dict[str, Any]:
    """Of a and b. A format that is named for both serves those whose dtype leaves a doubt."""
    shared = asked or roles.get("format")
    is_certain = {side: roles[side].dtype.itemsize == 1 and dtype_format(roles[side]) is not None for side in "ab"}
    if shared and all(is_certain.values()) and get_format(shared) not in [dtype_format(roles[side]) for side in "ab"]:
        return {"a_format": shared, "b_format": shared}  # it can only mean that they hold that format's values
    return {
        f"{side}_format": roles.get(f"{side}_format") if certain else asked or roles.get(f"{side}_format") or shared
        for side, certain in is_certain.items()
    }


def _schemes(roles: dict[str, Any], asked: str | None) -> dict[str, Any]:
    """Of the sides that have scales: in a weight-only product, a scheme that is named for both is the weights'."""
    scaled = [side for side in "ab" if f"{side}_scale" in roles or f"{side}_tensor_scale" in roles]
    if (asked or "scheme" in roles) and not scaled:
        raise ValueError("A scheme is named, but the dump has no scales. Save a_scale and b_scale too.")
    return {f"{side}_scheme": asked or roles.get(f"{side}_scheme") or roles.get("scheme") for side in scaled}


def read_dump(path: str | Path, format: str | None = None, scheme: str | None = None, **told: Any) -> Dump:
    """Read a dump; `docs/checking.md` lists its keys.

    Args:
        path: A safetensors, npz or .pt file.
        format: Of both operands, in place of the file's own note.
        scheme: Of both quantizers, likewise.
        **told: Any other argument of `assert_gemm`, likewise. None leaves the file's own.

    Returns:
        The `Dump`, to `check` or to `diagnose`.
    """
    roles, unused = _by_role(read_tensors(path))
    roles |= _formats(roles, format) | _schemes(roles, scheme)
    roles |= {name: value for name, value in told.items() if value is not None}
    a, b, d = (roles[name] for name in "abd")
    if d.dtype == torch.float64 and torch.equal(d.float().double().nan_to_num(), d.nan_to_num()):
        roles["d"] = d.float()  # as NumPy widens it

    layout = roles.get("b_layout") or _layout_by_shape(b, d)
    width = b.shape[-1 if is_kn(layout) else -2]
    if "offs" not in roles and d.shape[-2:] != (a.shape[-2], width):
        raise ValueError(
            f"a {list(a.shape)} times b {list(b.shape)} (as {layout}) does not give d {list(d.shape)}. "
            "Check `b_layout`."
        )
    quantizing = {name: roles.pop(name) for name in ("scale_rule", "rounding", "static") if name in roles}
    accumulator = roles.pop("accumulator", "fp32")
    roles |= {"b_layout": layout, "block": roles.get("block") or None, "quantizing": quantizing}
    arguments = {name: value for name, value in roles.items() if name not in ("format", "scheme")}
    return Dump(Arguments(**arguments), accumulator, unused)
