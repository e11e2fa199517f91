"""Calls that torch's ScaledBlas.cpp refuses for their scales, beside the nearest that it takes."""

import warnings

import pytest
import torch

import fewbits as fb

A = torch.ones(256, 256).to(torch.float8_e4m3fn)
ROWS = {"scale_a": torch.ones(256, 1), "scale_b": torch.ones(1, 256)}
SQUARES = {"scale_a": torch.ones(2, 2), "scale_b": torch.ones(2, 2)}
MI300 = {"gpu": "mi300", "a": A.to(torch.float8_e4m3fnuz), "b": A.to(torch.float8_e5m2fnuz)}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (SQUARES, "128×128 scales on both sides"),
        (SQUARES | {"scale_a": torch.ones(256, 2)}, None),
        (SQUARES | {"scale_b": torch.ones(2, 256)}, None),
        ({name: scale.bfloat16() for name, scale in ROWS.items()}, "row scales that are not float32"),
        ({"scale_a": torch.ones(()).half()}, "tensor scales that are not float32"),
        (ROWS, None),
        (MI300 | ROWS, "row scales with an E5M2 b on mi300"),
        (MI300 | ROWS | {"a": MI300["b"], "b": MI300["a"]}, None),
        (MI300, None),
    ],
)
def test_only_what_torch_refuses_is_warned_of(changes, reason):
    with warnings.catch_warnings(record=True, action="always") as caught:
        d = fb.scaled_mm(**{"a": A, "b": A, "scale_a": 1.0, "scale_b": 1.0, "out_dtype": torch.bfloat16} | changes)
    expected = [f"torch._scaled_mm rejects {reason}, so no GPU gives these bits."] if reason else []
    assert [str(each.message) for each in caught] == expected
    assert (d == 256).all()
