"""What a GEMM kernel chooses besides its instruction, as data."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ..base.checks import is_whole
from ..base.display import Presets, html_table
from ..base.integers import ceil_div
from ..base.names import look_up, unknown
from .accumulators import Accumulator, get_accumulator
from .evidence import DEFINED_BY_USER, tie_evidence
from .formats import FP32, Format, get_format

MAX_SPLIT = 1024
# Each choice, with the words that describe it. The first is the usual one.
SCALINGS = {
    "together": "",
    "a-first": "the two scales applied one after the other",
    "b-first": "the two scales applied one after the other",
    "each-run": "each run scaled before it is added",
}
REDUCTIONS = {"in-order": "", "pairwise": "the runs added pairwise", "in-place": "the total rounded after each run"}
BIASES = {
    None: "",
    "last": "",
    "fused": "c added in one operation with a scale",
    "after-rounding": "c added after the output is rounded",
}


@dataclass(frozen=True)
class Kernel:
    """Everything that a GEMM kernel chooses, and that changes its bits. `run_kernel` runs one.

    Args:
        accumulator: The instruction.
        promote_every: The products after which the accumulator restarts, and its sum joins an FP32 total. None leaves
            it to the accumulator, or to the operands' FP32 block scales.
        split_k: The runs among which K's tiles are shared. Each starts from zero.
        tile: The length of those tiles.
        interleaved: Whether a run takes every `split_k`-th tile, and not consecutive ones.
        reduction: How the runs are added, in FP32: `in-order`, `pairwise`, or `in-place`, which rounds the total to
            `partials` after each.
        scaling: Whether two scales multiply a sum `together`, as their product, or in turn: `a-first`, `b-first`.
            With `each-run`, the product of tensor or row scales multiplies each run.
        output: The format of the result.
        bias: Where the addend comes: `last`, `fused` with the last scale, or `after-rounding` to `output`. With None
            it starts the sum, where nothing prevents that.
        partials: The format in which a run is stored.
        widen: A format to which both operands are first converted, with the scales that an instruction would apply.
        folded: Whether all their other scales go into the widened operands too.
        evidence: What stands behind the model. A changed copy has none.
        packs_scales: Whether FP32 block scales that are powers of two go inside Blackwell's MXFP8 instruction, as
            E8M0, in place of promotions. FP4 then takes that instruction too. Other scales give a warning.
    """

    accumulator: Accumulator
    promote_every: int | None = None
    split_k: int = 1
    tile: int = 128
    interleaved: bool = False
    reduction: str = "in-order"
    scaling: str = "together"
    output: Format = FP32
    bias: str | None = None
    partials: Format = FP32
    widen: Format | None = None
    folded: bool = False
    evidence: str = field(default=DEFINED_BY_USER, compare=False)
    packs_scales: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "accumulator", get_accumulator(self.accumulator))
        object.__setattr__(self, "output", get_format(self.output))
        object.__setattr__(self, "partials", get_format(self.partials))
        if self.widen is not None:
            object.__setattr__(self, "widen", get_format(self.widen))
        for kind, known in (("scaling", SCALINGS), ("reduction", REDUCTIONS), ("bias", BIASES)):
            if getattr(self, kind) not in known:
                raise ValueError(unknown(kind, getattr(self, kind), filter(None, known)))
        if not (is_whole(self.split_k) and 1 <= self.split_k <= MAX_SPLIT):
            raise ValueError(f"split_k must be a whole number from 1 to {MAX_SPLIT}, not {self.split_k!r}.")
        if self.split_k > 1 and not (is_whole(self.tile) and self.tile > 0):
            raise ValueError(f"tile must be a positive whole number, not {self.tile!r}.")
        for name in ("interleaved", "folded", "packs_scales"):
            if getattr(self, name) not in (None, False, True):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        object.__setattr__(self, "packs_scales", bool(self.packs_scales))
        if self.folded and not self.widen:
            raise ValueError("Scales are folded into widened operands. Give widen too, like widen='bf16'.")
        tie_evidence(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()  # older pickles hold None for False

    def __hash__(self) -> int:
        # A search looks up thousands, and hashing each format of each datapath would take most of its time.
        return hash((self.accumulator.name, self.promote_every, self.split_k, self.tile, self.scaling, self.bias))

    @cached_property
    def is_torch_matmul(self) -> bool:
        """Whether it sums by torch's float32 matmul, and does nothing else."""
        if self.accumulator.method != "float32" or self.split_k > 1 or self.widen:
            return False
        is_promoted = self.promote_every is not None or self.accumulator.promote_every is not None
        return not is_promoted and self.output == self.partials == FP32

    def groups(self) -> list[tuple[int, ...]]:
        """The runs in the order of their addition. Those of one group are added to each other first."""
        last = self.split_k - 1
        if self.reduction != "pairwise" or last == 0:
            return [(run,) for run in range(self.split_k)]
        half = ceil_div(self.split_k, 2)
        pairs = [(run, run + half) if run + half < last else (run,) for run in range(half)]
        return [(last,), *pairs]

    @property
    def sums(self) -> str:
        """The instruction and its promotion, in words."""
        name = self.accumulator.name
        return f"{name} promoted every {self.promote_every}" if self.promote_every else name

    @property
    def choices(self) -> list[str]:
        """In words, what else differs from `gemm`'s usual way."""
        found = []
        if self.widen:
            widened = f"the operands widened to {self.widen.name.upper()}"
            found.append(f"{widened} and their scales folded in" if self.folded else widened)
        if self.packs_scales:
            found.append("power-of-two scales applied inside the instruction")
        if self.split_k > 1:
            order = "interleaved" if self.interleaved else "consecutive"
            found.append(f"K split into {self.split_k} runs of {order} tiles of {self.tile}")
        if self.partials != FP32:
            found.append(f"{self.partials.name.upper()} partial sums")
        found += [REDUCTIONS[self.reduction], SCALINGS[self.scaling], BIASES[self.bias]]
        return [choice for choice in found if choice]

    def _repr_html_(self) -> str:
        rows = [("sums", self.sums), *(("with", choice) for choice in self.choices), ("output", self.output.name)]
        return html_table("Kernel", [*rows, ("evidence", self.evidence)])


_HOPPER = "hopper-wgmma-fp32"
_ADA = "ada-mma-fp32"
_ON_ADA = {"tile": 64, "interleaved": True}
_CUBLAS = "cuBLASLt 12.8.3, recorded on an {} with tensor scales; the bias is not verified"
_H100 = _CUBLAS.format("H100 PCIe")
_RTX = _CUBLAS.format("RTX 4060")
_READ = "read from {}; no recording"
# Each row: accumulator, promotion interval, other choices, evidence.
_LIBRARIES: dict[str, tuple[Any, int | None, dict[str, Any], str]] = {
    "cublas-h100": (_HOPPER, 128, {}, _H100),
    "cublas-h100-fast": (_HOPPER, None, {}, _H100),
    "cublas-ada": (_ADA, 128, _ON_ADA, _RTX),
    "cublas-ada-fast": (_ADA, None, _ON_ADA, _RTX),
    "torch-rowwise": (_HOPPER, 128, {"scaling": "b-first"}, _READ.format("RowwiseScaledMM.cu")),
    "torch-rowwise-fast": (_HOPPER, None, {"scaling": "b-first"}, _READ.format("RowwiseScaledMM.cu")),
    "deepgemm-hopper": (_HOPPER, 128, {}, _READ.format("sm90_fp8_gemm_1d2d.cuh and its 1d1d twin")),
    "deepgemm-blackwell": (
        "blackwell-tcgen05-fp32",
        None,
        {"packs_scales": True},
        _READ.format("sm100_fp8_fp4_gemm_1d1d.cuh and smxx_layout.cuh"),
    ),
    "vllm-cutlass": (_HOPPER, None, {"scaling": "b-first", "bias": "fused"}, _READ.format("its Hopper epilogues")),
    "vllm-cutlass-small-m": (
        _HOPPER,
        None,
        {"scaling": "a-first", "bias": "fused"},
        _READ.format("its Hopper dispatch for M up to 64"),
    ),
    "vllm-cutlass-block": (_HOPPER, 128, {}, "assumed to be DeepGEMM's order; not verified"),
    "vllm-triton": (
        _HOPPER,
        None,
        {"scaling": "a-first", "bias": "after-rounding"},
        _READ.format("triton_scaled_mm.py"),
    ),
    "vllm-triton-block": (_HOPPER, 128, {"scaling": "a-first"}, _READ.format("fp8_utils.py")),
}
_KERNELS = {
    name: Kernel(accumulator, interval, **{"bias": "last", **choices}, evidence=evidence)
    for name, (accumulator, interval, choices, evidence) in _LIBRARIES.items()
}
KERNELS = Presets(
    _KERNELS, "Kernels", lambda kernel: {"sums": kernel.sums, "scaling": kernel.scaling, "bias": kernel.bias}
)


def get_kernel(kernel: str | Kernel, **changes: Any) -> Kernel:
    """The kernel of that name, with `changes` to its fields."""
    kernel = kernel if isinstance(kernel, Kernel) else look_up("kernel", kernel, KERNELS)
    return replace(kernel, **changes) if changes else kernel
