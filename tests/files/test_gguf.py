"""GGUF's encoders and headers."""

import numpy as np
import pytest
import torch

from fewbits.files.gguf_file import read_gguf
from fewbits.files.gguf_types import decode_rows, encode_rows
from support import write, write_gguf


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0", "Q5_K"])
def test_encoders_round_trip(kind):
    x = torch.randn(8, 256)
    packed = encode_rows(x, kind)
    if packed is None:
        pytest.skip("llama.cpp is not installed")
    assert (decode_rows(packed, kind) - x).norm() < 0.1 * x.norm()


def test_a_header_gives_each_tensors_type_shape_and_bytes(tmp_path):
    raw = np.arange(2 * 34, dtype=np.uint8).reshape(2, 34)
    tensor = read_gguf(write_gguf(tmp_path / "m.gguf", {"t.weight": (raw, "Q8_0")}))["t.weight"]
    assert (tensor.kind, tensor.shape) == ("Q8_0", (2, 32))
    assert (tensor.region.read() == raw).all()
    with pytest.raises(ValueError, match="not a GGUF file: it is a safetensors file"):
        read_gguf(write(tmp_path, {"t.weight": torch.ones(2)}))
