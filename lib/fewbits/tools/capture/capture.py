"""Saving what a model's layers see during a step: each product's x, w and dy, and attention's q, k and v."""

import statistics
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn

from ...base.checks import is_whole
from ...files.captured import ATTENTION, NOTICES, ORDER, SETTINGS, SPARED, UNNAMED
from ...files.captured_attention import attention_of
from ...models.attention_layers import AttentionCall, attention_layers, observing_calls, other_attention_layers
from ...models.experts import separate_experts
from ...models.layer_classes import is_one_product, why_not_one_product
from ...models.layer_names import Patterns, by_kind, matching, named_modules
from ...models.roles import HEAD, ROUTER
from ...models.survey import NEVER_CALLED, Matrix, matched, notable_size, survey
from .padding import Padding, watching_padding
from .recording import Unusable, Watched, own_values, watching

MAX_BYTES = 2**34  # all of it waits in the host's memory until the block ends
MAX_IDLE_SHARE = 0.25  # of rows without a gradient, from which padding is suspected; a sequence's last has none

Tensors = dict[str, torch.Tensor]  # one layer's, by the last part of their keys


def _listed(names: Iterable[str]) -> str:
    kinds = by_kind(names)
    return ", ".join(kinds) if len(kinds) <= 6 else f"{', '.join(kinds[:5])} and {len(kinds) - 5} more"


def _not_captured(reasons: Mapping[str, str]) -> Iterator[str]:
    """A sentence for each reason, from each layer's."""
    for reason in dict.fromkeys(reasons.values()):
        yield f"Not captured ({reason}): {_listed(name for name in reasons if reasons[name] == reason)}."


def _is_captured(file: Path) -> bool:
    """Whether `capture` wrote it: its metadata lists the layer of every tensor."""
    try:
        with safe_open(file, "numpy") as opened:
            layers = (opened.metadata() or {}).get(ORDER, "").splitlines()
            return bool(layers) and all(key.rpartition(".")[0] in layers for key in opened.offset_keys())
    except (SafetensorError, OSError):
        return False


def _refuse_to_replace(file: Path) -> None:
    is_replaceable = file.is_file() and (file.stat().st_size == 0 or _is_captured(file))
    if file.exists() and not is_replaceable:
        raise FileExistsError(f"{file} exists, and capture did not write it. Give another path, or move that file.")


def _destination(path: str | Path) -> Path:
    file = Path(path).expanduser().absolute()
    if file.suffix.lower() in (".pt", ".pth", ".npz") or file.is_dir():
        raise ValueError(f"capture writes one safetensors file. In place of {str(path)!r}, give NAME.safetensors.")
    if not file.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {str(file.parent)!r} to write in. Make it first.")
    _refuse_to_replace(file)
    return file


def _check_mask(mask: object) -> None:
    if isinstance(mask, bool):
        return
    if not isinstance(mask, torch.Tensor):
        raise TypeError(f"mask must be True, False or a tensor, not {type(mask).__name__}.")
    if mask.is_floating_point() and not ((mask == 0) | (mask == 1)).all():
        raise ValueError(
            "mask must be True or 1 at tokens, and False or 0 at padding. For an additive one, give mask == 0."
        )
    if not mask.any():
        raise ValueError("mask marks no token. It must be True at tokens, and False at padding.")


def _obstacle(matrix: Matrix) -> str:
    if matrix.layer is None or matrix.obstacle == NEVER_CALLED:
        return matrix.obstacle
    return "" if is_one_product(matrix.layer) else why_not_one_product(matrix.layer)


def _asked(matrices: list[Matrix], patterns: Patterns | None) -> list[Matrix]:
    """The linear layers that the caller means, and the other matrices among them that would be missed."""
    large = notable_size(matrices)
    notable = [each for each in matrices if each.layer is not None or each.size >= large]
    if patterns is None:
        return [each for each in notable if not each.role]
    return matched([each for each in notable if each.role in ("", HEAD)], patterns, "layers")


def _check_size(layers: list[Matrix], tokens: int) -> None:
    size = 0
    for each in layers:
        weight = getattr(each.layer, "weight", None)
        item_size = weight.dtype.itemsize if isinstance(weight, torch.Tensor) else 4
        size += (each.size + tokens * sum(each.shape)) * item_size
    if size > MAX_BYTES:
        raise ValueError(
            f"{len(layers)} layers at {tokens:,} tokens take up to {size / 2**30:,.0f} GiB, over the limit of "
            f"{MAX_BYTES >> 30}. Choose fewer, like layers=['layers.0', 'layers.15'], or lower tokens."
        )


def _not_kept(call: AttentionCall) -> list[str]:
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


def _attention_tensors(name: str, call: AttentionCall, tokens: int) -> Tensors:
    """What the file holds of this rank's share of the call."""
    q, k, v = (own_values(x, "q, k or v") for x in (call.q, call.k, call.v))
    sinks = call.options.get("s_aux")
    options = call.options | {"s_aux": None if sinks is None else own_values(sinks, "sinks")}
    case = attention_of(name, replace(call, q=q, k=k, v=v, options=options), tokens)
    values = {role: getattr(case, role) for role in ATTENTION + SETTINGS}
    return {
        role: torch.as_tensor(
            value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu"
        ).contiguous()
        for role, value in values.items()
        if value is not None
    }


@contextmanager
def _recording_attention(
    model: nn.Module, patterns: Patterns, tokens: int, notices: list[str]
) -> Iterator[dict[str, Tensors]]:
    """Gives a dict that gains each layer's first call. As the block ends, `notices` gains what that lacks."""
    names = matching([name for name, _ in named_modules(model)], patterns, "attention")
    calls: dict[str, Tensors] = {}
    obstacles: dict[str, str] = {}
    lacking: dict[str, list[str]] = {}

    def record(name: str, call: AttentionCall) -> None:
        if name not in names or name in calls:
            return
        try:
            calls[name] = _attention_tensors(name, call, tokens)
        except Unusable as error:
            obstacles[name] = str(error)
        for what in _not_kept(call):
            lacking.setdefault(what, []).append(name)

    with observing_calls(model, record):
        yield calls
    if not (calls or obstacles):
        notices.append("No attention was seen: only that of transformers can be. Save q, k and v by hand.")
        return
    for name in (*other_attention_layers(model), *attention_layers(model)):
        if name in names and name not in calls:
            obstacles.setdefault(name, "it is not called through transformers' attention interface")
    notices += _not_captured(obstacles)
    notices += [
        f"The attention of {_listed(layers)} has {what}, which is not saved." for what, layers in lacking.items()
    ]


def _padding_notices(products: Mapping[str, Watched], saved: Mapping[str, Tensors], padding: Padding) -> Iterator[str]:
    unmasked = [name for name in saved if not products[name].is_masked]
    misfits = [name for name in unmasked if products[name].layer in padding.misfits]
    if misfits:
        yield f"The rows of {_listed(misfits)} may include padding: their inputs do not have the mask's shape."
    others = [name for name in unmasked if name not in misfits and "dy" in saved[name]]
    idle_shares = [1 - saved[name]["dy"].any(1).float().mean().item() for name in others]
    if others and statistics.median(idle_shares) > MAX_IDLE_SHARE:
        yield (
            f"About {statistics.median(idle_shares):.0%} of the rows of {_listed(others)} have a gradient of zero, "
            "as padding does. Give capture a `mask` that is True at tokens, or mask=False if these are tokens."
        )


def _linear_notices(
    chosen: Iterable[str], products: Mapping[str, Watched], saved: Mapping[str, Tensors], tokens: int
) -> Iterator[str]:
    obstacles = {name: product.obstacle for name, product in products.items() if product.obstacle}
    yield from _not_captured(obstacles)
    idle = [name for name in chosen if name not in saved and name not in obstacles]
    forgetful = [name for name in saved if products[name].missed_gradient]
    short = [name for name in forgetful if len(saved[name].get("dy", ())) < tokens]
    waiting = [name for name in saved if products[name].calls and "dy" not in saved[name] and name not in short]
    sharded = [name for name in saved if products[name].is_sharded]
    findings = {
        "saw no token, and are not saved.": idle,
        "got no gradient, so they are saved without dy. Call backward() inside the block.": waiting,
        "lack rows of dy, as calls without a backward pass came before and after theirs. Wrap one step.": short,
        "are split across ranks, so only this rank's share of each product is saved.": sharded,
    }
    for finding, names in findings.items():
        if names:
            yield f"{_listed(names)} ({len(names)} in all) {finding}"


def _save(file: Path, layers: Mapping[str, Tensors], matrices: list[Matrix], notices: list[str]) -> None:
    if not layers:
        advice = " ".join(notice for notice in notices if notice.startswith("Not captured"))
        advice = advice or "No chosen layer was seen to run: call the model inside the block."
        raise ValueError(f"The block ended, and nothing was saved. {advice}")
    tensors = {f"{name}.{role}": x for name, parts in layers.items() for role, x in parts.items()}
    spared = [each.name for each in matrices if each.layer is not None and each.role in (HEAD, ROUTER)]
    _refuse_to_replace(file)  # the block may have written it
    save_file(tensors, file, {ORDER: "\n".join(layers), SPARED: "\n".join(spared), NOTICES: "\n".join(notices)})


@contextmanager
def capture(
    model: nn.Module,
    path: str | Path,
    layers: Patterns | None = None,
    *,
    tokens: int = 1024,
    attention: bool | Patterns = False,
    mask: bool | torch.Tensor = True,
) -> Iterator[None]:
    """Save each linear layer's input, weight and output gradient during the step inside the block.

    The file is for the notebooks' parameter `tensors`, and is written as the block ends. It holds `<layer>.x`, `.w`
    and `.dy` in their own dtypes, from any device; without a backward pass there is no dy. The step keeps its bits,
    except that fused experts run one at a time. Whatever cannot be saved is named in a warning, and in the file.

    Args:
        model: Any `nn.Module`, under any wrapper. The plain linear layers of Transformer Engine, Megatron and torchao
            count too. Under tensor parallelism, this rank's share is saved and no other rank is needed.
        path: The safetensors file to write. An earlier capture there is replaced, and any other file is refused.
        layers: Patterns of names, as `convert`'s `skip` takes. By default, every linear layer and fused expert but
            the output head and routers.
        tokens: The most rows of x and dy that a layer keeps: the first, over all of its calls.
        attention: True or patterns, to add `<layer>.q`, `.k` and `.v` of a Hugging Face model's attention, with its
            scale, mask, window, soft cap and sinks.
        mask: How padding is left out of x and dy. True follows the `attention_mask` of a Hugging Face model and the
            key padding masks of torch's transformer layers. A tensor holds for every call: it is True at tokens, and
            has the shape of the inputs' leading axes. False keeps every row.

    Yields:
        Nothing. The file is written as the block ends.

    Examples:
        >>> import tempfile
        >>> import torch
        >>> import fewbits as fb
        >>> from safetensors.torch import load_file
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 4))
        >>> is_token = torch.tensor([[True, True, True], [True, False, False]])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     with fb.capture(model, f"{folder}/step.safetensors", mask=is_token):
        ...         model(torch.randn(2, 3, 8)).sum().backward()
        ...     {key: list(x.shape) for key, x in sorted(load_file(f"{folder}/step.safetensors").items())}
        {'0.dy': [4, 4], '0.w': [4, 8], '0.x': [4, 8]}
    """
    if not (is_whole(tokens) and tokens > 0):
        raise ValueError(f"tokens must be a positive integer, not {tokens!r}.")
    _check_mask(mask)
    file = _destination(path)
    with ExitStack() as undo:
        undo.enter_context(separate_experts(model))
        matrices = survey(model)
        asked = _asked(matrices, layers)
        reached = [each for each in asked if not _obstacle(each)]
        notices = list(_not_captured({each.name or UNNAMED: _obstacle(each) for each in asked if _obstacle(each)}))
        if not (reached or attention):
            advice = " ".join(notices) or "For attention, pass attention=True."
            raise ValueError(f"There is no plain linear layer or fused expert to capture. {advice}")
        _check_size(reached, tokens)
        if "torch._dynamo" in sys.modules:  # a compiled model would not notice new hooks
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        if mask is True:
            padding = undo.enter_context(watching_padding(model))
        else:
            padding = Padding(None if mask is False else mask.bool())
        chosen = {each.name or UNNAMED: each.layer for each in reached}
        products = undo.enter_context(watching(chosen, tokens, padding))
        calls: dict[str, Tensors] = {}
        if attention:
            patterns = "*" if attention is True else attention
            calls = undo.enter_context(_recording_attention(model, patterns, tokens, notices))
        yield
    recorded = {name: products[name].tensors() for name in chosen if name in products}
    saved = {name: tensors for name, tensors in recorded.items() if tensors}
    notices += _linear_notices(chosen, products, saved, tokens)
    if mask is not False:
        notices += _padding_notices(products, saved, padding)
    _save(file, saved | calls, matrices, notices)
    for notice in notices:
        warnings.warn(notice, stacklevel=3)
