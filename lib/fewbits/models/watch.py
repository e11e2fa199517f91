"""What quantizing does to each operand of a converted model, during any training loop."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import _disable_current_modes

from ..base.checks import is_whole
from ..ops.hadamard import hadamard
from ..ops.linear import Prepared, Stream, prepare, unrotated
from ..ops.products.operands import values_of
from ..ops.quantize import Quantized
from ..specs.recipe_parts import Product, Treatment
from ..specs.recipes import Recipe
from .experts import expert_linears
from .layer_names import named_modules
from .quantized_forward import QuantizedForward, conversion_of

if TYPE_CHECKING:
    import pandas as pd

MEASURES = ("error", "flushed", "saturated", "mismatch")
_AS_ROOTS = ("error", "mismatch")  # ratios of sums of squares
_ROUNDING_SLACK = 1 + 2**-20  # a block's largest value may pass its own scale's reach by FP32's rounding

Ratios = dict[str, tuple[float, float]]  # a measure's numerator and denominator, which add up over a step's calls


class Health:
    """What `watch` has recorded so far."""

    def __init__(self) -> None:
        self._ratios: dict[tuple[int, str, str], Ratios] = defaultdict(dict)

    def _add(self, step: int, layer: str, operand: str, ratios: Ratios) -> None:
        totals = self._ratios[step, layer, operand]
        for measure, (part, whole) in ratios.items():
            part_so_far, whole_so_far = totals.get(measure, (0, 0))
            totals[measure] = part_so_far + part, whole_so_far + whole

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each recorded `step`, `layer` and `operand`, with the measures that `watch` describes."""
        import pandas as pd

        rows = [(*key, *(_value(name, ratios) for name in MEASURES)) for key, ratios in self._ratios.items()]
        return pd.DataFrame(rows, columns=["step", "layer", "operand", *MEASURES])

    def __repr__(self) -> str:
        steps = {step for step, _, _ in self._ratios}
        return f"<Health of {len(steps)} steps: see its .table>"


def _value(measure: str, ratios: Ratios) -> float:
    if measure not in ratios:
        return math.nan
    part, whole = ratios[measure]
    if part == 0:  # even of a tensor of zeros
        return 0.0
    ratio = part / whole if whole else math.inf
    return math.sqrt(ratio) if measure in _AS_ROOTS else ratio


@contextmanager
def watch(model: nn.Module, every: int = 1) -> Iterator[Health]:
    """Record what quantizing does to each operand of a converted model's linear layers. It changes no bit.

    A step is all the passes between two updates of the weights, counted from 0. Only passes that go backward count.

    Args:
        model: A model that `convert` has converted, or part of one.
        every: Steps 0, `every`, 2 × `every` and so on are recorded. On the others no operand is read.

    Yields:
        A `Health`, whose `table` has a row for each step, layer and operand (such as `fprop_x`). `error` is the
        relative RMS error of quantizing it, `flushed` the share of its nonzero values that became zero, and
        `saturated` the share of its values beyond their scale's reach (NaN under a function of your own).
        `mismatch`, on `dgrad_w`'s rows, is ‖backward W − forward W‖ / ‖W‖.

    Examples:
        >>> import torch
        >>> import fewbits as fb
        >>> model = fb.convert(torch.nn.Linear(32, 16), "nvfp4-1d")
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        >>> with fb.watch(model, every=2) as health:
        ...     for _ in range(4):
        ...         optimizer.zero_grad()
        ...         model(torch.randn(8, 32)).sum().backward()
        ...         _ = optimizer.step()
        >>> health.table.step.unique().tolist()
        [0, 2]
    """
    if not (is_whole(every) and every > 0):
        raise ValueError(f"every must be a positive whole number of steps, not {every!r}.")
    names = _watchable(model)
    health = Health()
    clock = _Clock(model)

    def watcher(conversion: QuantizedForward) -> _Call | None:
        if not torch.is_grad_enabled():
            return None
        step = clock.step_at(conversion)
        return None if step % every else _Call(health, step, names[conversion], conversion.recipe)

    with register_optimizer_step_post_hook(clock.note_optimizer):
        for conversion in names:
            conversion.watcher = watcher
        try:
            yield health
        finally:
            for conversion in names:
                conversion.watcher = None


def _watchable(model: nn.Module) -> dict[QuantizedForward, str]:
    """The name of each converted layer, or an error if they cannot be watched."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    names: dict[QuantizedForward, str] = {}
    for name, module in named_modules(model):
        experts = {f"{name}.{key}".removeprefix("."): layer for key, layer in expert_linears(module).items()}
        for layer_name, layer in {name: module, **experts}.items():
            if conversion := conversion_of(layer):
                names.setdefault(conversion, layer_name)
    if not names:
        raise ValueError("The model has no converted linear layer to watch. Call fb.convert(model, recipe) first.")
    for conversion, name in names.items():
        if conversion.watcher:
            raise ValueError(f"{name or 'The layer'} is being watched already. End that watch first.")
        if conversion.recipe.dose:
            raise ValueError(
                f"A dose mixes the operands of two recipes, so watch each of them: {conversion.recipe.name}."
            )
    return names


class _Clock:
    """Counts the updates of a model's weights. However many optimizers share one, it counts once."""

    def __init__(self, model: nn.Module) -> None:
        self.parameters = {id(each): each for each in model.parameters()}
        self.step = 0
        self.was_updated = False
        self.has_optimizer = False
        self.first_layer: QuantizedForward | None = None
        self.sums: list[float] | None = None

    def note_optimizer(self, optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
        if any(id(each) in self.parameters for group in optimizer.param_groups for each in group["params"]):
            self.has_optimizer = True
            self.was_updated = self.first_layer is not None

    def step_at(self, layer: QuantizedForward) -> int:
        """The step to which this call of a layer belongs."""
        self.first_layer = self.first_layer or layer
        if layer is self.first_layer and not self.has_optimizer:
            self._note_weights()
        if self.was_updated:
            self.step += 1
            self.was_updated = False
        return self.step

    def _note_weights(self) -> None:
        """An update that is written by hand shows only in the weights. Sharded ones are not read."""
        trained = [each for each in self.parameters.values() if each.requires_grad and type(each) is nn.Parameter]
        with _disable_current_modes():
            sums = [each.detach().sum(dtype=torch.float64).item() for each in trained]
        self.was_updated = self.sums is not None and sums != self.sums
        self.sums = sums


class _Call:
    """Observes one call of a layer. Its forward operands wait for a backward one, so that only training counts."""

    def __init__(self, health: Health, step: int, layer: str, recipe: Recipe) -> None:
        self.health = health
        self.step = step
        self.layer = layer
        self.recipe = recipe
        self.waiting: dict[str, Ratios] = {}
        self.forward_weight: torch.Tensor | None = None
        self.weight_squares = 0.0

    def __call__(self, operand: str, given: torch.Tensor, prepared: Prepared, stream: Stream) -> None:
        gemm = operand.partition("_")[0]
        with _disable_current_modes():  # selective checkpointing counts operations, and must not count these
            self.waiting[operand] = self._measure(operand, gemm, given, prepared, stream)
        if gemm != "fprop":
            for name, ratios in self.waiting.items():
                self.health._add(self.step, self.layer, name, ratios)
            self.waiting = {}
        if operand in ("dgrad_w", "wgrad_x"):
            self.forward_weight = None  # this call lives as long as its loss does

    def _measure(self, operand: str, gemm: str, given: torch.Tensor, prepared: Prepared, stream: Stream) -> Ratios:
        product: Product = getattr(self.recipe, gemm)
        treatment: Treatment = getattr(self.recipe, operand)
        after = values_of(prepared)
        before = hadamard(given, product.rotation, stream.sign_seed(gemm, product)) if product.rotation else given
        is_nonzero = before != 0
        ratios: Ratios = {
            "error": (_squares(after - before), _squares(before)),
            "flushed": (_count(is_nonzero & (after == 0)), _count(is_nonzero)),
        }
        if treatment.blocks:
            quantized = prepare(given, operand, gemm, self.recipe, stream, keep_scales=True)
            assert isinstance(quantized, Quantized)
            ratios["saturated"] = _count(_is_saturated(before, quantized)), before.numel()
        elif not treatment.function:
            largest = treatment.format.largest if treatment.format else math.inf
            ratios["saturated"] = _count(before.abs() > largest), before.numel()

        if operand == "fprop_w":
            self.forward_weight = unrotated(after, given.shape[1], gemm, self.recipe, stream)
            self.weight_squares = _squares(given)
        elif operand == "dgrad_w" and self.forward_weight is not None:
            backward_weight = unrotated(after, given.shape[1], gemm, self.recipe, stream).T
            ratios["mismatch"] = _squares(backward_weight - self.forward_weight), self.weight_squares

        return ratios


def _is_saturated(x: torch.Tensor, quantized: Quantized) -> torch.Tensor:
    """Where `x` lies beyond the largest element under its scale. A scale of zero only flushes."""
    largest = torch.full_like(quantized.elements, quantized.scheme.element.largest)
    reach = replace(quantized, elements=largest).dequantize()
    return (x.abs() > reach * _ROUNDING_SLACK) & (reach > 0)


def _squares(x: torch.Tensor) -> float:
    return torch.linalg.vector_norm(x, dtype=torch.float64).item() ** 2


def _count(mask: torch.Tensor) -> int:
    return int(mask.count_nonzero())
