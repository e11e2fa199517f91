"""ik_llama.cpp's own types of weights, which the `gguf` package lacks. They are named and sized here, not decoded.

The sizes are those of `type_traits` in its ggml.c, at commit 8337e4c.
"""

from typing import NamedTuple


class ForkType(NamedTuple):
    name: str
    block_values: int
    block_bytes: int
    leading_bytes: int  # of each row, for its own scale

    def row_bytes(self, length: int) -> int:
        return self.leading_bytes + length * self.block_bytes // self.block_values


_TABLE = """
31 Q4_0_4_4 32 18 0,        32 Q4_0_4_8 32 18 0,        33 Q4_0_8_8 32 18 0,        133 Q6_0 32 26 0,
134 IQ1_BN 64 13 2,         135 IQ2_BN 64 16 4,         137 IQ2_K 256 76 0,         138 IQ3_K 256 110 0,
139 IQ4_K 256 144 0,        140 IQ5_K 256 176 0,        141 IQ6_K 256 212 0,        144 IQ4_KS 256 136 4,
145 IQ2_KS 256 70 2,        146 IQ4_KSS 256 128 4,      151 Q8_KV 32 32 8,          152 IQ5_KS 256 168 4,
153 IQ2_KT 256 68 4,        154 IQ3_KT 256 100 4,       155 IQ4_KT 256 128 4,       156 IQ3_KS 256 102 2,
157 IQ2_KL 256 86 2,        158 IQ1_KT 256 56 4,        202 Q4_0_R8 32 18 0,        206 Q5_0_R4 32 22 0,
208 Q8_0_R8 32 34 0,        210 Q2_K_R4 256 84 0,       211 Q3_K_R4 256 110 0,      212 Q4_K_R4 256 144 0,
213 Q5_K_R4 256 176 0,      214 Q6_K_R4 256 210 0,      216 IQ2_XXS_R4 256 66 0,    217 IQ2_XS_R4 256 74 0,
218 IQ3_XXS_R4 256 98 0,    219 IQ1_S_R4 32 6 2,        220 IQ4_NL_R4 32 18 0,      221 IQ3_S_R4 256 110 0,
222 IQ2_S_R4 256 82 0,      223 IQ4_XS_R8 256 136 0,    229 IQ1_M_R4 32 7 2,        230 BF16_R16 1 2 0,
233 Q6_0_R4 32 26 0,        335 IQ2_BN_R4 64 16 4,      337 IQ2_K_R4 256 76 0,      338 IQ3_K_R4 256 110 0,
339 IQ4_K_R4 256 144 0,     340 IQ5_K_R4 256 176 0,     344 IQ4_KS_R4 256 136 4,    352 IQ5_KS_R4 256 168 4,
353 MXFP4_R8 32 17 0,       397 Q8_K_R16 256 258 0,     398 Q8_KV_R8 32 32 4,       399 Q8_K_R8 256 258 0
"""
FORK_TYPES = {
    int(number): ForkType(name, *map(int, sizes)) for number, name, *sizes in map(str.split, _TABLE.split(","))
}
