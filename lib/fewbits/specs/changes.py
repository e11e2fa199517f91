"""The one reader of "a name, then changes", such as `tetrajet-v2 dgrad.rotation=none`, for every kind of recipe.

A recipe is a frozen dataclass with a `name`, whose parts are frozen dataclasses too. A change is `part.field=value`.
"""

import fnmatch
import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..base.names import look_up, unknown
from .recipe_parts import QuantizerFunction

# These belong to a part's `scheme`, and are changed as if they were the part's own.
SCHEME_FIELDS = ["block", "outer_block", "scale_rule", "element", "target", "min_amax"]


def split_name(text: str) -> tuple[str, str]:
    """The first word, and the changes that follow it."""
    name, *changes = text.split(maxsplit=1) or [""]
    return name, "".join(changes)


def read_recipe(kind: str, text: str, presets: Mapping[str, Any]) -> Any:
    """The preset that `text` names, with the changes that follow the name. Errors call it a `kind`."""
    name, changes = split_name(text)
    return look_up(kind, name, presets).changed(changes)


def apply_changes(
    recipe: Any, changes: Mapping[str, Any] | str, parts_with: Mapping[str, list[str]], example: str
) -> Any:
    """A copy of a recipe with the changes applied in order, and appended to its name.

    `parts_with` lists the parts that have each field, and errors quote the `example`. A part may have a property
    `unused_fields`, which maps each field that it does not read to the reason. A change that no part reads warns.
    """
    pairs = _parse_changes(changes, example) if isinstance(changes, str) else changes.items()
    made = []
    for key, value in pairs:
        parts, field = _parts_and_field(key, parts_with, example)
        try:
            changed = {part: _change(getattr(recipe, part), field, value) for part in parts}
            recipe = replace(recipe, name=f"{recipe.name} {key}={_show(value)}", **changed)
        except (ValueError, TypeError) as error:
            raise ValueError(f"In {key!r}: {error}") from None
        if value is not None:
            made.append((key, parts, field))
    for key, parts, field in made:
        reasons = [getattr(getattr(recipe, part), "unused_fields", {}).get(field) for part in parts]
        if all(reasons):
            warnings.warn(f"{key} changes nothing in {recipe.name!r}: {reasons[0]}.", stacklevel=3)
    return recipe


def _parts_and_field(key: str, parts_with: Mapping[str, list[str]], example: str) -> tuple[list[str], str]:
    pattern, _, field = key.lower().replace("-", "_").partition(".")
    if field not in parts_with:
        like = example.partition("=")[0]
        raise ValueError(f"In {key!r}, which should look like {like}: {unknown('field', field, parts_with)}")
    parts = fnmatch.filter(parts_with[field], pattern)
    if not parts:
        raise ValueError(f"In {key!r}: {unknown(f'part with a {field}', pattern, parts_with[field])}")
    return parts, field


def _change(part: Any, field: str, value: Any) -> Any:
    if field not in SCHEME_FIELDS:
        return replace(part, **{field: value})
    if part.scheme is None:
        raise ValueError(f"An unquantized operand has no {field}. Set its scheme first.")
    if isinstance(part.scheme, QuantizerFunction):
        raise ValueError(f"The function {part.scheme.name} has no {field}. Change the function itself.")
    if field == "outer_block" and value is None:
        value = (None, None)
    return replace(part, scheme=replace(part.scheme, **{field: value}))


def _parse_changes(text: str, example: str) -> list[tuple[str, Any]]:
    changes = []
    for word in re.sub(r"\s*=\s*", "=", text).split():
        key, _, value = word.partition("=")
        if not value:
            raise ValueError(f"A change looks like {example} or *.block=16x16, not {key!r}.")
        changes.append((key, _parse_value(value.lower())))
    return changes


def _parse_value(text: str) -> Any:
    """A block, a number, None, or else the word itself."""
    if block := re.fullmatch(r"(\d+|all)[x×](\d+|all)", text):
        return tuple(None if side == "all" else int(side) for side in block.groups())
    try:
        number = float(text)
    except ValueError:
        return None if text == "none" else text
    return int(number) if number.is_integer() else number


def _show(value: Any) -> str:
    """A value as it would be typed."""
    if isinstance(value, tuple | list):
        return "x".join(str(side or "all") for side in value)
    if callable(value):
        return QuantizerFunction(value).name
    return str(getattr(value, "name", value)).lower()
