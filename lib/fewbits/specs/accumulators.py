"""GPU matrix instructions and idealized accumulators, as data. `docs/arithmetic.md` defines the steps."""

import re
import warnings
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from ..base.display import Presets, html_table
from ..base.names import look_up, unknown
from .evidence import DEFINED_BY_USER, evidence_for, tie_evidence
from .formats import FORMATS, FP32, Format, get_format

KINDS = ("exact", "pairwise", "flooring", "flooring-halves")


@dataclass(frozen=True)
class Datapath:
    """How an instruction sums the products of some formats.

    A step aligns its products and the running sum to their largest exponent, truncates each, and adds them exactly.

    Args:
        inputs: The formats that it takes, which may be mixed.
        products: The products to a step.
        fraction_bits: The bits below the largest exponent that a term keeps.
        mantissa_bits: The bits that an FP32 result keeps.
        two_passes: Whether the inputs are widened to FP16, and an instruction is two steps from zero followed by an
            IEEE addition of the running sum.
        evidence: What stands behind the model. A changed copy has none.
        rounding: `nearest` or `toward-zero`, for a step's result. The default is toward zero in FP32, and to nearest
            in any other format.
        scale: The format of the block scales that the instruction applies itself.
        scale_block: The values to each such scale.
        exact_blocks: Whether each block's products are summed exactly first, and aligned by the scales alone.
        zero_exponent: Replaces the accumulator's.
        kind: One of AMD's steps instead, which sum into FP32. `exact` (one rounding) and `pairwise` (a tree of FP32
            additions) align nothing. `flooring` aligns the products apart from the running sum, and `flooring-halves`
            does so for even and odd positions apart.
    """

    inputs: tuple[Format, ...]
    products: int
    fraction_bits: int
    mantissa_bits: int = 23
    two_passes: bool = False
    evidence: str = field(default=DEFINED_BY_USER, compare=False)
    rounding: str | None = None
    scale: Format | None = None
    scale_block: int | None = None
    exact_blocks: bool = False
    zero_exponent: int | None = None
    kind: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "inputs", tuple(get_format(format) for format in self.inputs))
        object.__setattr__(self, "exact_blocks", bool(self.exact_blocks))
        if not (1 <= self.products <= 256 and 1 <= self.fraction_bits <= 40 and 1 <= self.mantissa_bits <= 23):
            raise ValueError("A step takes 1 to 256 products, 1 to 40 fraction bits and 1 to 23 mantissa bits.")
        if self.two_passes and self.products % 2:
            raise ValueError("Two passes take their products in pairs, so `products` must be even.")
        if self.rounding not in (None, "nearest", "toward-zero"):
            raise ValueError(f"rounding must be 'nearest', 'toward-zero' or None, not {self.rounding!r}.")
        if self.kind is not None:
            self._check_kind()
        if self.scale is not None or self.scale_block is not None or self.exact_blocks:
            self._check_scales()
        tie_evidence(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()  # older pickles hold None for False

    def _check_kind(self) -> None:
        if self.kind not in KINDS:
            raise ValueError(unknown("kind of step", self.kind, KINDS))
        if self.two_passes or self.rounding or self.scale or self.products.bit_count() > 1:
            raise ValueError(f"A step of kind {self.kind} takes 2^n products, and no two_passes, rounding or scale.")
        if self.kind == "flooring-halves" and self.products == 1:
            raise ValueError("Two halves need at least two products.")
        if self.zero_exponent is not None:
            warnings.warn(f"zero_exponent does nothing in a step of kind {self.kind}.", stacklevel=4)
        if self.mantissa_bits != FP32.mantissa_bits and not self.aligns:
            warnings.warn(f"mantissa_bits does nothing in a step of kind {self.kind}.", stacklevel=4)

    def _check_scales(self) -> None:
        if self.scale is None or not self.scale_block or self.scale_block < 8 or self.two_passes:
            raise ValueError("A block-scaled datapath needs a scale, a scale_block of 8 or more, and one pass.")
        one_power = self.scale.powers_only and self.scale_block == self.products
        if self.products % self.scale_block or not (self.exact_blocks or one_power):
            raise ValueError("A step must be whole exact blocks, or one block with a power-of-two scale.")

    @property
    def width(self) -> int:
        """Products to an instruction."""
        return 2 * self.products if self.two_passes else self.products

    @property
    def aligns(self) -> bool:
        """Whether terms are cut to `fraction_bits`, which otherwise means nothing."""
        return self.kind not in ("exact", "pairwise")


@dataclass(frozen=True)
class Accumulator:
    """A way to sum the products of a GEMM. `ACCUMULATORS` holds the presets.

    Args:
        name: What messages and tables call it.
        output: The format in which the sum is held.
        datapaths: A tensor core's ways to take a step. The first that takes the operands is used.
        zero_exponent: A running sum of zero is aligned as 2 to this power.
        method: `tensor-core`, `ieee` (rounded after every addition), or torch's matmul in `float64` or `float32`.
        promote_every: The default for `gemm`'s argument of that name.
    """

    name: str
    output: Format
    datapaths: tuple[Datapath, ...] = ()
    zero_exponent: int = -133
    method: Literal["tensor-core", "ieee", "float64", "float32"] = "tensor-core"
    promote_every: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "output", get_format(self.output))
        object.__setattr__(self, "datapaths", tuple(map(self._adopted, self.datapaths)))
        if self.method not in ("tensor-core", "ieee", "float64", "float32"):
            raise ValueError(f"method must be tensor-core, ieee, float64 or float32, not {self.method!r}.")
        needs_fp32 = self.uses_blas or any(path.kind for path in self.datapaths)
        if not self.output.has_infinity or (needs_fp32 and self.output != FP32):
            raise ValueError(f"{self.name} cannot accumulate in {self.output.name}. Use fp32.")
        if (self.method == "tensor-core") != bool(self.datapaths):
            raise ValueError("A tensor-core accumulator needs at least one datapath, and no other takes any.")
        if not -300 <= self.zero_exponent <= self.output.min_exponent:
            raise ValueError(f"zero_exponent must lie between -300 and {self.output.min_exponent}.")

    def _adopted(self, path: Datapath) -> Datapath:
        """A datapath's evidence also depends on the accumulator's format and zero."""
        evidence = evidence_for(path.evidence, "accumulator", (self.output, self.zero_exponent))
        return path if evidence is path.evidence else replace(path, evidence=evidence)

    @property
    def uses_blas(self) -> bool:
        return self.method in ("float64", "float32")

    @property
    def keeps_float32(self) -> bool:
        """Whether a float32 operand stays whole. Hardware with a TF32 instruction reads it as TF32."""
        return bool(self.datapath_for(FP32, FP32)) and not self.datapath_for(FORMATS["tf32"], FORMATS["tf32"])

    @property
    def nan_bits(self) -> int:
        """The GPU's NaN, as an int32: 0xFFC00000 as recorded on AMD's CDNA3, and otherwise NVIDIA's 0x7FFFFFFF."""
        is_cdna3 = any(path.kind in ("flooring", "flooring-halves") for path in self.datapaths)
        return 0xFFC00000 - 2**32 if is_cdna3 else 0x7FFFFFFF

    @property
    def evidence(self) -> str:
        """What stands behind the model, for each kind of input."""
        lines = [f"{_inputs(path)}: {path.evidence}" for path in self.datapaths]
        return "; ".join(lines) or "idealized: a definition, not a model of hardware"

    def datapath_for(
        self, a: Format, b: Format, a_scale: Format | None = None, b_scale: Format | None = None
    ) -> Datapath | None:
        """The first datapath that takes these elements, under these block scales."""
        fitting = (path for path in self.datapaths if path.scale == a_scale == b_scale)
        return next((path for path in fitting if a in path.inputs and b in path.inputs), None)

    def with_kept_bits(self, bits: int) -> "Accumulator":
        """A hypothetical variant that keeps `bits` fraction bits, and as many in an FP32 result (23 at most)."""
        if not any(path.aligns for path in self.datapaths):
            raise ValueError(f"{self.name} aligns nothing. Start from a tensor core, like hopper-wgmma-fp32.")
        changed = (
            replace(path, fraction_bits=bits, mantissa_bits=min(bits, 23), evidence="none: hypothetical")
            if path.aligns
            else path
            for path in self.datapaths
        )
        return replace(self, name=f"{self.name}-{bits}-bits", datapaths=tuple(changed))

    def _repr_html_(self) -> str:
        rows = [
            (_inputs(path), path.products, path.fraction_bits if path.aligns else f"{path.kind} sum", path.evidence)
            for path in self.datapaths
        ]
        header = ("inputs", "products to a step", "bits kept", "evidence") if rows else ()
        return html_table(f"Accumulator {self.name}", rows or [(self.evidence,)], header)


def _described(formats: tuple[Format, ...], scale: Format | None) -> str:
    names = "/".join(format.name for format in formats)
    return f"{names} with {scale.name} block scales" if scale else names


def _inputs(path: Datapath) -> str:
    return _described(path.inputs, path.scale)


_SIMULATED = "equals MMA-Sim, no recording"
_SPOT_CHECKED = "equals MMA-Sim, and {} single results from a B200: too few to pin the model"
_ON_MI300X = "equals MMA-Sim, and {} single results recorded on an MI300X"
_FP8 = "e4m3 e5m2"
_FP8_TO_FP4 = "e4m3 e5m2 e3m2 e2m3 e2m1"


class _Row(NamedTuple):
    """One kind of input to an NVIDIA instruction."""

    inputs: str
    products: int
    fraction_bits: int
    mantissa_bits: int
    two_passes: bool
    fp32_gpus: str  # on which it was recorded with FP32 accumulation; "" for none
    fp16_gpus: str | None  # the same with FP16; None where the hardware lacks the pairing


def _wide_inputs(products: int, fraction_bits: int, gpus: str = "") -> list[_Row]:
    return [
        _Row("fp16", products, fraction_bits, 23, False, gpus, gpus),
        _Row("bf16", products, fraction_bits, 23, False, gpus, None),
        _Row("tf32", products // 2, fraction_bits, 23, False, gpus, None),
    ]


# The exponents of zero for FP32 and FP16 accumulation, then the rows.
_INSTRUCTIONS: dict[str, tuple[int, int, list[_Row]]] = {
    "volta-mma": (-131, -19, [_Row("fp16", 4, 23, 23, False, "V100", "V100")]),
    "ampere-mma": (-132, -20, _wide_inputs(8, 24, "A100, A2")),
    "ada-mma": (-132, -20, [*_wide_inputs(8, 24, "Ada, L40S"), _Row(_FP8, 16, 13, 13, False, "Ada, L40S", "Ada")]),
    "hopper-mma": (-133, -21, [*_wide_inputs(16, 25, "H100, H200"), _Row(_FP8, 16, 25, 23, True, "", "H100, H200")]),
    "hopper-wgmma": (-133, -21, [*_wide_inputs(16, 25), _Row(_FP8, 32, 13, 13, False, "H100, H200", "")]),
    "blackwell-mma": (-133, -21, [*_wide_inputs(16, 25, "B200"), _Row(_FP8, 16, 25, 23, True, "B200", "B200")]),
    "blackwell-tcgen05": (-133, -21, [*_wide_inputs(16, 25), _Row(_FP8_TO_FP4, 32, 25, 23, False, "", "")]),
}


def _formats(names: str) -> tuple[Format, ...]:
    return tuple(FORMATS[name] for name in names.split())


def _block_scaled(inputs: str, scale: str, products: int, bits: int, block: int, zero: int, results: int) -> Datapath:
    return Datapath(
        _formats(inputs),
        products,
        bits,
        evidence=_SPOT_CHECKED.format(results),
        scale=FORMATS[scale],
        scale_block=block,
        exact_blocks=block < products,
        zero_exponent=zero,
    )


_BLOCK_SCALED = {
    "blackwell-tcgen05-fp32": [
        _block_scaled("e2m1", "e4m3", 64, 35, block=16, zero=-139, results=4),
        _block_scaled("e2m1", "e8m0", 64, 35, block=16, zero=-139, results=3),
        _block_scaled(_FP8_TO_FP4, "e8m0", 32, 25, block=32, zero=-133, results=2),
    ]
}
# How many results of Blackwell's tcgen05 were recorded, by output and inputs. Over half are special values.
_TCGEN05_RESULTS = {
    "blackwell-tcgen05-fp32": {"fp16": 7, "bf16": 7, "tf32": 8, _FP8_TO_FP4: 18},
    "blackwell-tcgen05-fp16": {_FP8_TO_FP4: 2},
}

# AMD's matrix cores. Each row: inputs, products, the kind of step, and evidence. CDNA2's BF16 is its `_1k` form.
_FUSED_FP32 = ("fp32", 1, "exact", _SIMULATED)
_MFMA = {
    "cdna1": [_FUSED_FP32, ("fp16", 4, "exact", _SIMULATED), ("bf16", 2, "exact", _SIMULATED)],
    "cdna2": [_FUSED_FP32, ("fp16", 4, "pairwise", _SIMULATED), ("bf16", 4, "pairwise", _SIMULATED)],
    "cdna3": [
        _FUSED_FP32,
        ("fp16", 8, "flooring", _ON_MI300X.format(20)),
        ("bf16", 8, "flooring", _ON_MI300X.format(20)),
        ("tf32", 4, "flooring", _ON_MI300X.format(20)),
        ("e4m3fnuz e5m2fnuz", 16, "flooring-halves", _ON_MI300X.format(84)),
    ],
}


def _nvidia_evidence(preset: str, row: _Row, gpus: str) -> str:
    results = _TCGEN05_RESULTS.get(preset, {}).get(row.inputs)
    if results:
        return _SPOT_CHECKED.format(results)
    if gpus:
        return f"recorded on {gpus}"
    return "inferred from related recordings, no oracle" if row.two_passes else _SIMULATED


def _nvidia_preset(instruction: str, output: str, zero_exponent: int, rows: list[_Row]) -> Accumulator:
    name = f"{instruction}-{output}"
    paths = []
    for row in rows:
        gpus = row.fp32_gpus if output == "fp32" else row.fp16_gpus
        if gpus is not None:
            step = row.products, row.fraction_bits, row.mantissa_bits, row.two_passes
            paths.append(Datapath(_formats(row.inputs), *step, _nvidia_evidence(name, row, gpus)))
    return Accumulator(name, FORMATS[output], (*paths, *_BLOCK_SCALED.get(name, [])), zero_exponent)


def _presets() -> list[Accumulator]:
    presets = []
    for instruction, (fp32_zero, fp16_zero, rows) in _INSTRUCTIONS.items():
        presets.append(_nvidia_preset(instruction, "fp32", fp32_zero, rows))
        presets.append(_nvidia_preset(instruction, "fp16", fp16_zero, rows))
    for architecture, steps in _MFMA.items():
        paths = (
            Datapath(_formats(inputs), products, 24, evidence=evidence, kind=kind)
            for inputs, products, kind, evidence in steps
        )
        presets.append(Accumulator(f"{architecture}-mfma-fp32", FP32, tuple(paths)))
    return [
        *presets,
        Accumulator("exact", FP32, method="float64"),
        Accumulator("fp32", FP32, method="float32"),
        *(Accumulator(f"ieee-{name}", FORMATS[name], method="ieee") for name in ("fp16", "bf16", "fp32")),
    ]


def _columns(accumulator: Accumulator) -> dict[str, str]:
    formats = dict.fromkeys(format.name for path in accumulator.datapaths for format in path.inputs)
    scales = dict.fromkeys(path.scale.name for path in accumulator.datapaths if path.scale)
    return {"method": accumulator.method, "inputs": " ".join(formats) or "any", "block scales": " ".join(scales)}


ACCUMULATORS = Presets({accumulator.name: accumulator for accumulator in _presets()}, "Accumulators", _columns)


def get_accumulator(accumulator: str | Accumulator) -> Accumulator:
    """The accumulator of that name."""
    if isinstance(accumulator, Accumulator):
        return accumulator
    if re.search(r"cdna[-_ ]?4|gfx950|mi35[05]", str(accumulator), re.IGNORECASE):
        raise ValueError(
            "CDNA4 (MI350, MI355) is not emulated: we know of no model or recording of its step width, kept bits or "
            "rounding. Use 'exact' for the ideal product, or identify() to probe the GPU itself."
        )
    return look_up("accumulator", accumulator, ACCUMULATORS)


def require_datapath(
    accumulator: Accumulator, a: Format, b: Format, a_scale: Format | None, b_scale: Format | None
) -> Datapath:
    """The datapath for these operands, or an error that says what would work."""
    path = accumulator.datapath_for(a, b, a_scale, b_scale)
    if path is None:
        able = [
            name
            for name, other in ACCUMULATORS.items()
            if other.datapath_for(a, b, a_scale, b_scale) or not other.datapaths
        ]
        raise ValueError(
            f"{accumulator.name} cannot multiply {_described((a,), a_scale)} by {_described((b,), b_scale)}: both "
            f"operands must be {', or '.join(map(_inputs, accumulator.datapaths))}. "
            f"Convert them, or use one of: {', '.join(able)}."
        )
    return path
