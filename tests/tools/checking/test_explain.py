from dataclasses import replace

import numpy as np
import pytest
import torch

import fewbits as fb
from fewbits.tools.checking.gemms.problem import Problem
from support import DTYPES, e4m3

HOPPER, BLACKWELL = "hopper-wgmma-fp32", "blackwell-tcgen05-fp32"


def pair(scheme, rows=(24, 20), depth=512, **options):
    """Rows and columns of differing sizes, so that their scales differ."""
    return [
        fb.quantize(
            torch.randn(count, depth) * torch.rand(count, 1).add(0.2) * torch.rand(depth).add(0.2), scheme, **options
        )
        for count in rows
    ]


def test_every_recording_is_traced_to_its_preset(shared):
    for file in sorted((shared / "gpu-vectors").glob("*.npz")):
        recording = np.load(file)
        a, b = (torch.from_numpy(recording[key]).to(DTYPES[str(recording["input"])])[:, None] for key in "ab")
        c, d = (torch.from_numpy(recording[key])[:, None, None] for key in "cd")
        ranking = fb.explain(a, b, d, c)
        perfect = ranking[ranking.matched == 1]
        assert str(recording["accumulator"]) in set(perfect.accumulator), file.name
        assert perfect.index.tolist() == list(range(len(perfect)))
        for row in perfect.itertuples():
            assert torch.equal(fb.gemm(a, b, row.accumulator, c, row.promote_every), d), file.name
        if file.name in ("h100-e4m3-fp32.npz", "h100-e5m2-fp32.npz"):
            assert not {"exact", "ada-mma-fp32", BLACKWELL} & set(perfect.accumulator)
        assert ranking.verdict[0].startswith(f"The output is consistent on these inputs with {perfect.accumulator[0]}")
        assert f": all {d.numel():,} outputs have its bits." in ranking.verdict[0]
        assert ("cannot tell it apart" in ranking.verdict[0]) == (len(perfect) > 1)


@pytest.mark.parametrize(
    ("scheme", "name", "interval", "output", "as_float32"),
    [
        ("fp8-tensor", HOPPER, None, torch.float32, False),
        ("fp8-row", "ada-mma-fp32", 64, torch.bfloat16, False),
        ("fp8-block", HOPPER, 128, torch.float16, True),
        ("nvfp4", BLACKWELL, None, torch.float32, False),
    ],
)
def test_scales_an_addend_and_a_rounded_output_are_allowed_for(scheme, name, interval, output, as_float32):
    (a, b), c = pair(scheme, (40, 40)), torch.randn(40)
    d = fb.gemm(a, b, name, c, interval).to(output)
    ranking = fb.explain(a, b, d.float() if as_float32 else d, c)
    assert (ranking.accumulator[0], ranking.promote_every[0], ranking.matched[0]) == (name, interval, 1)
    assert ranking.matched.iloc[-1] < 1


def test_it_says_when_the_data_cannot_decide():
    ones = e4m3(torch.ones(4, 64))
    ranking = fb.explain(ones, ones, torch.full((4, 4), 64.0))
    assert (ranking.matched == 1).all()
    assert "cannot tell it apart" in ranking.attrs["verdict"]


def swapped(q):
    return replace(q, elements=q.elements.unflatten(-1, (-1, 2)).flip(-1).flatten(-2))


def truncated(q, kept):
    return replace(q, elements=q.elements * (torch.arange(q.shape[-1]) < kept))


FAULTS = [
    ("nvfp4", BLACKWELL, lambda a, b: (a, swapped(b)), "swapped nibbles"),
    ("nvfp4", BLACKWELL, lambda a, b: (a, replace(b, tensor_scale=1 / b.tensor_scale)), "inverted scales"),
    ("fp8-row", HOPPER, lambda a, b: (replace(q, scales=1 / q.scales) for q in (a, b)), "scale of a and b"),
    ("fp8-block", HOPPER, lambda a, b: (replace(a, scales=a.scales.T.reshape(24, 4)), b), "transposed scales"),
    ("mxfp8", BLACKWELL, lambda a, b: (a, replace(b, scales=b.scales.view(16, 20).T)), "transposed scales"),
    ("fp8-tensor", HOPPER, lambda a, b: (truncated(a, 480), b), "the last 32 products are missing"),
    ("fp8-block", HOPPER, lambda a, b: (a, truncated(b, 511)), "the last 1 products are missing"),
]


@pytest.mark.parametrize("output", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("scheme", "name", "fault", "words"), FAULTS)
def test_planted_faults_are_named(scheme, name, fault, words, output):
    a, b = pair(scheme)
    ranking = fb.explain(a, b, fb.gemm(*fault(a, b), name).to(output))
    assert ranking.matched[0] < 1
    assert ranking.verdict[0].startswith("The output is wrong")
    assert words in ranking.verdict[0]


@pytest.mark.parametrize(("depth", "length"), [(1152, 384), (1024, 512)])
def test_a_split_of_k_is_named_and_is_no_fault(depth, length):
    a, b = e4m3(torch.randn(2, 16, depth))
    d = sum(fb.gemm(x, y, HOPPER) for x, y in zip(a.split(length, 1), b.split(length, 1), strict=True))
    verdict = fb.explain(a, b, d).verdict[0]
    assert f"K split into {depth // length} runs" in verdict
    assert "consistent on these inputs" in verdict


def test_scales_applied_in_turn_are_no_fault():
    a, b = pair("fp8-row")
    d = fb.gemm(e4m3(a.elements), e4m3(b.elements), HOPPER) * b.scales.T * a.scales
    assert "one after the other the output is consistent" in fb.explain(a, b, d).verdict[0]


def test_zeros_are_wrong_even_where_allclose_passes():
    a, b = (fb.quantize(torch.randn(8, 128) * 1e-6, "fp8-row") for _ in range(2))
    zeros = torch.zeros(8, 8)
    assert torch.allclose(zeros, fb.gemm(a, b, "exact"))
    assert fb.explain(a, b, zeros).matched[0] == 0
    for dtype in (torch.float32, torch.bfloat16):
        assert "wrong: it is all zeros" in fb.explain(a, b, zeros.to(dtype)).verdict[0]
    # FP16 holds nothing this small, and recorded GPUs return zeros there too. Such a test must still not pass.
    assert fb.diagnose(a, b, zeros.half()).status == "undecided"
    with pytest.warns(UserWarning, match="all-zero output would pass rtol=1e-05, atol=1e-08"):
        assert fb.tolerance(a, b, HOPPER, rtol=1e-5, atol=1e-8).exceeded_by(zeros).any()


def test_one_bad_tile_outside_the_sample_is_found_and_located():
    a, b = e4m3(torch.randn(2, 600, 1024))
    d = fb.gemm(a, b, HOPPER)
    d[301:303, 17:19] += 50
    diagnosis = fb.diagnose(a, b, d)
    assert diagnosis.sample.d.numel() < d.numel() / 10
    assert diagnosis.verdict.startswith("The output is wrong")
    assert "2 of 600 rows (301 to 302) and 2 of 600 columns (17 to 18)" in diagnosis.verdict


def test_unknown_but_sound_arithmetic_is_not_called_wrong():
    a, b = e4m3(torch.randn(2, 16, 512))
    d = fb.gemm(a, b, fb.ACCUMULATORS[HOPPER].with_kept_bits(15))
    assert fb.explain(a, b, d).verdict[0].startswith("No preset matches, but")


def test_a_cover_touches_every_row_and_column():
    problem = Problem(torch.ones(50, 8), torch.ones(70, 8), None, torch.ones(50, 70)).stacked()
    _, rows, columns = (torch.cat(axis).tolist() for axis in zip(*problem.cover(4000), strict=True))
    assert (sorted(rows), sorted(columns)) == (list(range(50)), list(range(70)))


def test_bad_arguments_are_explained():
    a, b = e4m3(torch.ones(3, 32)), e4m3(torch.ones(5, 32))
    with pytest.raises(ValueError, match=r"pass d\.mT"):
        fb.explain(a, b, torch.ones(5, 3))
    with pytest.raises(TypeError, match="as the kernel returned it"):
        fb.explain(a, b, torch.ones(3, 5).double())
