"""The GGUF types whose rows each engine's CUDA backend can look up: `GGML_OP_GET_ROWS` in its `supports_op`."""

from dataclasses import dataclass

import gguf

from ...tools.checkpoints.gguf_fork_types import FORK_TYPES

SUPER_BLOCK = 256


@dataclass(frozen=True)
class Engine:
    as_of: str
    types: tuple[str, ...]
    whole_super_blocks: tuple[str, ...] = ()  # looked up only in rows that are a multiple of 256 long

    def lookups(self, width: int) -> list[str]:
        """The types that it can look up in a table whose rows hold `width` values."""
        if width % SUPER_BLOCK:
            return list(self.types)
        return [*self.types, *self.whole_super_blocks]


_LEGACY = ("F32", "F16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")
_K_QUANTS = ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")
_I_QUANTS = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_XS")
ENGINES = {
    "ik_llama.cpp": Engine("August 2026", _LEGACY),
    "llama.cpp": Engine("July 2026", (*_LEGACY, "BF16", "Q1_0", "Q2_0", *_K_QUANTS, *_I_QUANTS), ("IQ4_NL", "MXFP4")),
}
_NAMED_TYPES = [kind.name for kind in (*gguf.GGMLQuantizationType, *FORK_TYPES.values())]
ALL_TYPES = list(dict.fromkeys([*_NAMED_TYPES, *ENGINES["llama.cpp"].types]))
