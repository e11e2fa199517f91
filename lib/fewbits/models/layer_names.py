"""The names of a model's layers, and choosing layers by patterns of them."""

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable, Iterator

from torch import nn

from ..base.names import unknown

Patterns = str | Iterable[str]
NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")  # a part of a name that is only digits

# What `checkpoint_wrapper` and FSDP call the module that they wrap. Both leave it out of the state_dict's keys.
_HIDDEN_PARTS = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")
# What torch.compile and Lightning Fabric call it.
_WRAPPER_PARTS = (*_HIDDEN_PARTS, "_orig_mod", "_forward_module")


def _without(name: str, unwanted: Collection[str]) -> str:
    return ".".join(part for part in name.split(".") if part not in unwanted)


def joined(*parts: str) -> str:
    """A dotted name. The model itself has an empty one, which is left out."""
    return ".".join(part for part in parts if part)


def named_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Every module, named as in the `state_dict`. A shared one comes once for each of its names."""
    for name, module in model.named_modules(remove_duplicate=False):
        yield _without(name, _HIDDEN_PARTS), module


def unwrapped(name: str) -> str:
    """A layer's name without what DDP, `DataParallel`, `torch.compile` and the like add to it."""
    return re.sub(r"^(module\.)+", "", _without(name, _WRAPPER_PARTS))


def kind_of(name: str) -> str:
    """The pattern of the layers that differ from this one only in their numbers."""
    return NUMBER.sub("*", name)


def by_kind(names: Iterable[str]) -> list[str]:
    """The names in short: those that differ only in their numbers come once, as a pattern."""
    kinds: dict[str, list[str]] = {}
    for name in names:
        kinds.setdefault(kind_of(name), []).append(name)
    return [kind if len(members) > 1 else members[0] for kind, members in kinds.items()]


def _matched_by(names: Collection[str], pattern: str, fold: Callable[[str], str]) -> list[str]:
    """The names that one pattern means, where both are compared as `fold` gives them."""
    pattern = fold(_without(pattern, _HIDDEN_PARTS))
    spellings = {name: (fold(name), fold(unwrapped(name))) for name in names}
    is_exact = any(pattern in own for own in spellings.values())

    def matches(spelling: str) -> bool:
        if is_exact:
            return f"{spelling}.".startswith(f"{pattern}.")
        return fnmatch.fnmatchcase(f".{spelling}.", f"*.{pattern}.*")

    return [name for name, own in spellings.items() if any(map(matches, own))]


def matching(names: Collection[str], patterns: Patterns, argument: str) -> dict[str, str]:
    """The names that match, in their order, each with the last pattern that it matches.

    One of the names means itself, with whatever lies in it. Any other pattern is a run of whole dotted parts anywhere
    in a name, with `*` for anything: `layers.0`, `mlp.*_proj`. Letter case and outer spaces count only where a pattern
    matches as typed. One that matches nothing is an error, which names the caller's `argument`.
    """
    if isinstance(patterns, str) or not isinstance(patterns, Iterable):
        patterns = [patterns]
    found: dict[str, str] = {}
    for pattern in patterns:
        if not isinstance(pattern, str | int):
            kind = type(pattern).__name__
            raise TypeError(f"{argument} takes patterns of layers' names, like 'mlp.*_proj', not a {kind}.")
        matched = _matched_by(names, str(pattern), str) or _matched_by(names, str(pattern).strip(), str.lower)
        if not matched:
            endings = dict.fromkeys(name.rpartition(".")[2] for name in names)
            raise ValueError(
                f"The {argument} pattern {pattern!r} matches no linear layer. {unknown('layer', pattern, endings)}"
            )
        found |= dict.fromkeys(matched, pattern)
    return {name: found[name] for name in names if name in found}
