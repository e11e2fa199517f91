"""The parts of a recipe: how one operand is quantized, and how one GEMM is rotated and summed."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import torch

from ..base.checks import check_rotation_size
from ..base.names import look_up
from .accumulators import ACCUMULATORS, Accumulator, get_accumulator
from .formats import Format, get_format
from .kernels import Kernel
from .modes import NAMED_SIGNS, sign_pattern
from .schemes import Scheme, check_rounding, check_static_scale, get_scheme, unused_under_static_scale


def _choice(kind: str, name: str, *options: str) -> str:
    return look_up(kind, name, {option: option for option in options})


@dataclass(frozen=True, repr=False)
class QuantizerFunction:
    """A user's function in place of a scheme. It takes a float32 matrix whose last axis is summed, and returns one."""

    function: Callable[..., torch.Tensor]

    @property
    def name(self) -> str:
        function = self.function.func if isinstance(self.function, partial) else self.function
        return getattr(function, "__name__", type(function).__name__)

    @cached_property
    def takes_seed(self) -> bool:
        """Whether it has a parameter called `seed`."""
        function = self.function.forward if isinstance(self.function, torch.nn.Module) else self.function
        try:
            return "seed" in inspect.signature(function).parameters
        except ValueError:  # compiled functions, such as torch.round, have no signature
            return False

    def describe(self) -> str:
        return f"the function {self.name}"

    def summary(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<function {self.name}>"

    def __hash__(self) -> int:
        return hash(self.name)  # a callable object need not hash


def _scheme_or_function(value: object) -> Scheme | QuantizerFunction | None:
    if value is None or isinstance(value, QuantizerFunction):
        return value
    return QuantizerFunction(value) if callable(value) else get_scheme(value)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Treatment:
    """How one operand of a GEMM is quantized.

    Args:
        scheme: A `Scheme` or its name, with blocks along the summed axis. None leaves the operand in FP32. Or a
            function, which does its own scaling and rounding: it gets a float32 matrix with the summed axis last, and
            `seed=` if it takes one, and returns the dequantized values.
        rounding: `nearest`, `stochastic`, `toward-zero` or `ms-eden`.
        source: What a backward W or X is made from: the `original`, or the dequantized forward one (`requantized`).
        format: A format to cast to, after any rotation and before any scheme.
        scale: A static scale, in place of a measured one. It is every block's scale, or in a scheme like NVFP4 the
            tensor scale. A value is its element times the scale, and saturates beyond the largest.
        stored: A scheme in which the operand was stored. It is rounded to that, to nearest, before anything else.
    """

    scheme: Scheme | QuantizerFunction | None = None
    rounding: str = "nearest"
    source: str = "original"
    format: Format | None = None
    scale: float | None = None
    stored: Scheme | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "scheme", _scheme_or_function(self.scheme))
        object.__setattr__(self, "stored", None if self.stored is None else get_scheme(self.stored))
        object.__setattr__(self, "format", None if self.format is None else get_format(self.format))
        if self.function and self.scale is not None:
            raise ValueError(f"The function {self.function.name} chooses its own scales. Set scale to none.")
        object.__setattr__(self, "rounding", check_rounding(self.rounding, self.blocks))
        object.__setattr__(self, "source", _choice("source", self.source, "original", "requantized"))
        object.__setattr__(self, "scale", check_static_scale(self.scale, self.blocks))
        if self.scale is not None and self.rounding == "ms-eden":
            raise ValueError("ms-eden works by changing the scales, so it takes no static one.")

    @property
    def blocks(self) -> Scheme | None:
        """The scheme, unless it is a function."""
        return self.scheme if isinstance(self.scheme, Scheme) else None

    @property
    def function(self) -> QuantizerFunction | None:
        """The function that stands in for a scheme, if one does."""
        return self.scheme if isinstance(self.scheme, QuantizerFunction) else None

    @cached_property
    def draws(self) -> bool:
        """Whether quantizing the operand takes a seed."""
        if self.function:
            return self.function.takes_seed
        return self.rounding in ("stochastic", "ms-eden") and bool(self.scheme or self.format)

    @property
    def unused_fields(self) -> dict[str, str]:
        """The fields that have no effect here, each with the reason."""
        if self.scheme is None and self.format is None:
            return {"rounding": "the operand is unquantized. Give it a scheme"}
        if self.function:
            return {"rounding": f"the function {self.function.name} does its own rounding"}
        return unused_under_static_scale(self.scale, self.blocks)

    def describe(self) -> str:
        """The format, the scheme and any static scale, in one line."""
        steps = [self.stored.describe()] if self.stored else []
        if self.format:
            steps.append(self.format.name)
        if self.scheme:
            steps.append(self.scheme.describe())
        text = ", then ".join(steps) or "unquantized"
        return text if self.scale is None else f"{text}, static at {self.scale:g}"


@dataclass(frozen=True)
class Product:
    """One of a linear layer's three GEMMs.

    Args:
        accumulator: An `Accumulator` or its name.
        promote_every: How many products the tensor core sums between promotions.
        rotation: The width of a Hadamard rotation that both operands first pass through, or None.
        signs: The rotation's signs: `fixed` for the whole model and training run, `fresh` in every layer and step, or
            a pattern that `hadamard` takes.
    """

    accumulator: Accumulator = ACCUMULATORS["fp32"]
    promote_every: int | None = None
    rotation: int | None = None
    signs: str = "fresh"

    def __post_init__(self) -> None:
        object.__setattr__(self, "accumulator", get_accumulator(self.accumulator))
        if not re.fullmatch(r"[+-]+", str(self.signs)):
            object.__setattr__(self, "signs", _choice("kind of signs", self.signs, "fixed", "fresh", *NAMED_SIGNS))
        if self.rotation is not None:
            check_rotation_size(self.rotation)
            if not self.draws_signs:
                sign_pattern(self.signs, self.rotation)

    @cached_property
    def kernel(self) -> Kernel:
        """What sums the prepared operands."""
        return Kernel(self.accumulator, self.promote_every)

    @property
    def draws_signs(self) -> bool:
        """Whether the signs are random, and not spelled out."""
        return self.signs in ("fixed", "fresh")

    @property
    def unused_fields(self) -> dict[str, str]:
        """The fields that have no effect here, each with the reason."""
        return {} if self.rotation else {"signs": "the GEMM has no rotation. Give it one"}
