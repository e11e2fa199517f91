"""The schemes in which models are served, as data. `docs/recipes.md` compares each with compressed-tensors."""

from dataclasses import dataclass, replace

from ..base.display import Presets
from .schemes import SCHEMES, Scheme, get_scheme


@dataclass(frozen=True)
class Deployment:
    """How a server holds a linear layer's weights and inputs, rounded to nearest. Its name is also a recipe's.

    Args:
        name: compressed-tensors' name for it, after `ct-` where that name already means something else here.
        weights: The weights' scheme.
        inputs: The inputs' scheme, or None where they stay in 16 bits.
        llm_compressor: The `scheme` to give llm-compressor's `QuantizationModifier`.
        modelopt: The config in `modelopt.torch.quantization` with these formats and blocks, if it has one.
        differences: Sentences on what either library does otherwise, beyond the last bit.
        stored: The checkpoint's scheme, where the server rounds its weights a second time, into `weights`.
    """

    name: str
    weights: Scheme
    inputs: Scheme | None
    llm_compressor: str
    modelopt: str | None
    differences: str = ""
    stored: Scheme | None = None

    @property
    def bits_per_weight(self) -> float:
        """With the scales, for a large matrix. A 16-bit model's checkpoint keeps no scale in more than 16 bits."""
        rows, columns = self.weights.block
        if rows is None or columns is None:
            return float(self.weights.element.bits)
        return self.weights.element.bits + min(self.weights.scale.bits, 16) / (rows * columns)


_NVFP4 = SCHEMES["nvfp4"]
_MXFP4 = get_scheme("mxfp4", scale_rule="even")
_MXFP8 = get_scheme("mxfp8", scale_rule="ceil")
_FP8_ROW = SCHEMES["fp8-row"]
_FP8_SQUARES = get_scheme("fp8-block", block=(128, 128))
# compressed-tensors maps a block's largest magnitude to half the integers' whole range.
_INT4_GROUPS = replace(get_scheme("fp8-block", element="int4", target=7.5), name="int4-block")
_INT8_ROW = replace(get_scheme("fp8-row", element="int8", target=127.5), name="int8-row")

_ROWS = [
    Deployment("fp8-dynamic", _FP8_ROW, _FP8_ROW, "FP8_DYNAMIC", "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    Deployment("ct-fp8-block", _FP8_SQUARES, SCHEMES["fp8-block"], "FP8_BLOCK", None),
    Deployment(
        "ct-fp8-block-deepgemm",
        get_scheme(_FP8_SQUARES, scale_rule="ceil", min_amax=1e-4),
        get_scheme("fp8-block", scale_rule="ceil"),
        "FP8_BLOCK",
        None,
        "The checkpoint is ct-fp8-block's, which vLLM rounds again unless VLLM_USE_DEEP_GEMM_E8M0=0.",
        stored=_FP8_SQUARES,
    ),
    Deployment("ct-mxfp8", _MXFP8, _MXFP8, "MXFP8", "MXFP8_DEFAULT_CFG"),
    Deployment(
        "w8a8", _INT8_ROW, _INT8_ROW, "W8A8", None, "llm-compressor divides in BF16, which adds about 9% to the error."
    ),
    Deployment(
        "nvfp4",
        _NVFP4,
        _NVFP4,
        "NVFP4",
        "NVFP4_DEFAULT_CFG",
        "Both libraries fix the inputs' tensor scale by calibration; here it is measured at every call.",
    ),
    Deployment("nvfp4a16", _NVFP4, None, "NVFP4A16", "W4A16_NVFP4_CFG"),
    Deployment(
        "ct-mxfp4", _MXFP4, _MXFP4, "MXFP4", "MXFP4_DEFAULT_CFG", "ModelOpt rounds its scales up, as mxfp4-ceil does."
    ),
    Deployment("mxfp4a16", _MXFP4, None, "MXFP4A16", None),
    Deployment(
        "w4a16",
        _INT4_GROUPS,
        None,
        "W4A16",
        "INT4_BLOCKWISE_WEIGHT_ONLY_CFG",
        "ModelOpt scales a block's largest magnitude to 7, not 7.5.",
    ),
]


def _columns(row: Deployment) -> dict[str, object]:
    return {
        "weights": row.weights.summary(),
        "inputs": row.inputs.summary() if row.inputs else "16 bits",
        "bits": f"{row.bits_per_weight:.4g}",
        "llm-compressor": row.llm_compressor,
        "ModelOpt": row.modelopt or "",
    }


DEPLOYMENTS = Presets({row.name: row for row in _ROWS}, "Deployment schemes", _columns)
