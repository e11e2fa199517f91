"""How each producer stores a quantized weight in safetensors. `docs/files.md` says how each row was checked."""

from dataclasses import dataclass

from ...files.safetensors_file import FLOATS
from ...specs.formats import FORMATS

FP8_FORMATS = {f"F8_{name.upper()}": FORMATS[name] for name in ("e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz")}


@dataclass(frozen=True)
class Encoding:
    """A scheme, and the dtypes that its parts may have. Elements in any dtype but FP8's are packed E2M1."""

    scheme: str
    element_dtypes: tuple[str, ...]
    scale_dtypes: tuple[str, ...]


NVFP4 = Encoding("nvfp4", ("U8", "F4"), ("F8_E4M3", "U8"))
MXFP4 = Encoding("mxfp4", ("U8", "I8", "F4"), ("F8_E8M0", "U8"))
MXFP8 = Encoding("mxfp8", tuple(FP8_FORMATS), ("F8_E8M0", "U8"))
FP8 = Encoding("fp8-block", tuple(FP8_FORMATS), (*FLOATS, "F8_E8M0", "U8"))
MLX_NVFP4 = Encoding("nvfp4", ("U32",), ("U8",))
MLX_MXFP4 = Encoding("mxfp4", ("U32",), ("U8",))
MLX_MXFP8 = Encoding("mxfp8", ("U32",), ("U8",))


@dataclass(frozen=True)
class Layout:
    """`elements`, `scales` and `global_scale` are the endings of its tensors' names. "" is the layer's own name."""

    name: str
    encoding: Encoding
    elements: str
    scales: str
    global_scale: str | None = None
    global_divides: bool = False
    block_keys: tuple[str, ...] = ()  # the settings that give the block, where the scheme does not fix it
    needs: tuple[str, str] | None = None  # a setting, and how its value starts
    transposed: bool = False  # stored as [experts, K, N]
    split_rows: bool = False  # the last axis is stored as [blocks, bytes]
    is_fused: bool = True  # its loaders join q, k and v, under one global scale if they have any

    @property
    def parts(self) -> set[str]:
        return {self.elements, self.scales, self.global_scale or self.scales}


_MODELOPT = ("weight_scale", "weight_scale_2")
_TORCHAO = ("qdata", "scale")
_PACKED = ("weight_packed", "weight_scale")
_LLAMA4 = ("model_type", "llama4")
_AO_NVFP4 = ("_type", "NVFP4Tensor")
_DEEPSEEK = ("weight_block_size",)

LAYOUTS = (
    Layout("ModelOpt NVFP4", NVFP4, "weight", *_MODELOPT, block_keys=("group_size",)),
    Layout("ModelOpt NVFP4 experts", NVFP4, "", *_MODELOPT, block_keys=("group_size",), transposed=True),
    Layout("ModelOpt FP8 experts", FP8, "", "weight_scale", needs=_LLAMA4, transposed=True),
    Layout("compressed-tensors NVFP4", NVFP4, *_PACKED, "weight_global_scale", global_divides=True),
    Layout("compressed-tensors MXFP4", MXFP4, *_PACKED),
    # ModelOpt, compressed-tensors and Quark agree on these three.
    Layout("MXFP4", MXFP4, "weight", "weight_scale"),
    Layout("MXFP8", MXFP8, "weight", "weight_scale"),
    Layout(
        "FP8", FP8, "weight", "weight_scale", block_keys=(*_DEEPSEEK, "block_structure", "block_size", "group_size")
    ),
    Layout("DeepSeek FP8", FP8, "weight", "weight_scale_inv", block_keys=_DEEPSEEK),
    Layout("Mistral FP8", FP8, "weight", "qscale_weight", block_keys=_DEEPSEEK),
    Layout("DeepSeek MXFP4", MXFP4, "weight", "weight_scale_inv"),
    Layout("DeepSeek V4 FP8", FP8, "weight", "scale", block_keys=_DEEPSEEK),
    Layout("DeepSeek V4 MXFP4", MXFP4, "weight", "scale"),
    Layout("transformers FP8 experts", FP8, "", "scale_inv", block_keys=_DEEPSEEK),
    Layout("transformers MXFP4 experts", MXFP4, "", "scale_inv"),
    Layout("gpt-oss MXFP4", MXFP4, "blocks", "scales", split_rows=True),
    Layout("torchao FP8", FP8, *_TORCHAO, block_keys=("block_size",), needs=("_type", "Float8Tensor")),
    Layout("torchao NVFP4", NVFP4, *_TORCHAO, "per_tensor_scale", needs=_AO_NVFP4, is_fused=False),
    Layout("torchao NVFP4", NVFP4, *_TORCHAO, needs=_AO_NVFP4),
    Layout("torchao MXFP4", MXFP4, *_TORCHAO, needs=("_data", "float4_e2m1fn_x2")),
    Layout("torchao MXFP8", MXFP8, *_TORCHAO, needs=("_type", "MXTensor")),
    Layout("MLX NVFP4", MLX_NVFP4, "weight", "scales", needs=("mode", "nvfp4"), is_fused=False),
    Layout("MLX MXFP4", MLX_MXFP4, "weight", "scales", needs=("mode", "mxfp4"), is_fused=False),
    Layout("MLX MXFP8", MLX_MXFP8, "weight", "scales", needs=("mode", "mxfp8"), is_fused=False),
)
# Parts of layouts that are not read. Each changes what the rest of its layer means.
FOREIGN_PARTS = {"weight_zero_point", "weight_g_idx", "global_scale", "scale_weight", "zero_point", "biases"}
