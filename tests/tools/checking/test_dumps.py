import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import fewbits as fb
from fewbits.tools.checking.dumps import read_dump
from fewbits.tools.checking.reading import read_call
from support import assert_same_bits, e4m3

HOPPER = "hopper-wgmma-fp32"


def save(folder, kind, content):
    path = folder / f"dump.{kind}"
    if kind == "safetensors":
        notes = {key: value for key, value in content.items() if isinstance(value, str)}
        save_file({key: value.contiguous() for key, value in content.items() if key not in notes}, path, notes)
    elif kind == "npz":
        np.savez(path, **content)
    else:
        torch.save(content, path)
    return path


def product(dump, accumulator=HOPPER):
    call = read_call(dump.arguments, guessing=False)
    return fb.gemm(*call.operands, accumulator, call.c, a_format=call.a.format, b_format=call.b.format)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("kind", "storage"),
    [
        ("safetensors", "fp8"),
        ("safetensors", "bytes"),
        ("pt", "fp8"),
        ("pt", "float32"),
        ("npz", "bytes"),
        ("npz", "float32"),
    ],
)
@pytest.mark.parametrize(("scheme", "block"), [("fp8-tensor", None), ("fp8-row", None), ("fp8-block", (128, 128))])
def test_fp8_as_people_save_it(tmp_path, kind, storage, transposed, scheme, block):
    a, b, c = (
        fb.quantize(torch.randn(5, 300), scheme),
        fb.quantize(torch.randn(130, 300), scheme, block),
        torch.randn(130),
    )
    stored = {"fp8": e4m3, "bytes": lambda x: e4m3(x).view(torch.uint8), "float32": lambda x: x}[storage]
    turn = (lambda x: x.T) if transposed else (lambda x: x)
    d = fb.gemm(a, b, HOPPER, c)
    content = {"A": stored(a.elements), "B": turn(stored(b.elements)), "Out": d, "bias": c}
    content |= {"scale_A": a.scales.squeeze(), "B_Scale": turn(b.scales)} | (
        {} if storage == "fp8" else {"Format": "E4M3"}
    )
    dump = read_dump(save(tmp_path, kind, content))
    assert_same_bits(product(dump), d)
    assert_same_bits(dump.arguments.d, d)


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("raw", [False, True])
def test_packed_fp4(tmp_path, scheme, raw):
    operands = {side: fb.quantize(torch.randn(rows, 128), scheme) for side, rows in (("a", 4), ("b", 6))}
    content = {"d": fb.gemm(*operands.values(), "blackwell-tcgen05-fp32")}
    scale_dtype = torch.float8_e4m3fn if scheme == "nvfp4" else torch.float8_e8m0fnu
    for side, q in operands.items():
        packed, scales = fb.pack_fp4(fb.encode(q.elements, "e2m1")), fb.encode(q.scales, q.scheme.scale)
        content[side] = packed if raw else packed.view(torch.float4_e2m1fn_x2)
        content[f"{side}_scale"] = scales if raw else scales.view(scale_dtype)
        content |= {f"{side}_tensor_scale": q.tensor_scale} if scheme == "nvfp4" else {}
    dump = read_dump(save(tmp_path, "pt", content), format="e2m1" if raw else None)
    assert_same_bits(product(dump, "blackwell-tcgen05-fp32"), content["d"])


def test_ml_dtypes_arrays_in_an_npz(tmp_path):
    a, b = e4m3(torch.randn(3, 64)), e4m3(torch.randn(5, 64))
    d = fb.gemm(a, b, HOPPER).bfloat16()
    arrays = {key: x.float().numpy().astype(ml_dtypes.float8_e4m3fn) for key, x in (("x", a), ("w", b))}
    dump = read_dump(save(tmp_path, "npz", arrays | {"y": d.float().numpy().astype(ml_dtypes.bfloat16)}), "e4m3")
    assert torch.equal(dump.arguments.d, d)
    assert torch.equal(product(dump).bfloat16(), d)


A, B, D = e4m3(torch.randn(3, 64)), e4m3(torch.randn(5, 64)), torch.ones(3, 5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": A.view(torch.uint8)}, "names no format. Set `format`"),
        ({"a": torch.randn(3, 64), "format": "e4m3"}, "not e4m3"),
        ({"b": e4m3(torch.ones(64, 64)), "d": torch.ones(3, 64)}, "Set `b_layout`"),
        ({"d": torch.ones(4, 5)}, "does not give d"),
        ({"d": None}, "needs a matrix named one of: d y out"),
        ({"x": A}, "Both 'a' and 'x'"),
        ({"a_scale": torch.ones(3, 4)}, "set `block`"),
        ({"weight_scale_inv": torch.ones(1)}, "What 'weight_scale_inv' scales is unclear"),
        ({"a_original": torch.ones(3, 32)}, "Lay it out like a"),
        ({"a": A[0]}, r"is \[64\], but must be a matrix"),
        ({"output_scale": 0.5}, "What 'output_scale' scales is unclear"),
        ({"alpha": "half"}, "must be a number"),
        ({"beta": 2}, "there is no c"),
        ({"scheme": "nvfp4"}, "has no scales"),
        ({"rounding": "stochastic"}, "no scheme is named"),
        ({"format": "e2m1"}, "not e2m1"),
    ],
)
def test_an_ambiguous_dump_says_what_to_specify(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        read_dump(save(tmp_path, "pt", {"a": A, "b": B, "d": D} | changes)).check()


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("kind", ["pt", "npz"])
def test_objects_are_never_unpickled(tmp_path, kind):
    with pytest.raises(ValueError, match="Cannot read"):
        read_dump(save(tmp_path, kind, {"a": Trap(tmp_path / "ran")}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["safetensors", "npz", "pt"])
def test_a_truncated_file_is_explained(tmp_path, kind):
    path = save(tmp_path, kind, {"d": D})
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match="not a whole safetensors"):
        read_dump(path)
