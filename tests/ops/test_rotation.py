import pytest
import scipy.linalg
import torch
from hypothesis import given, strategies as st

import fewbits as fb
from support import assert_same_bits


@pytest.mark.parametrize("size", [2, 8, 16, 128])
def test_rotation_is_signs_then_sylvesters_matrix(size, backend):
    matrix = fb.hadamard(torch.eye(size), size, sign_seed=1, backend=backend)
    signs = matrix[:, :1].sign()
    assert_same_bits(matrix, signs * torch.from_numpy(scipy.linalg.hadamard(size)).float() * size**-0.5)
    assert size < 16 or 0 < (signs > 0).sum() < size


@given(size=st.sampled_from([2, 4, 8, 16, 32, 128, 4096]), shape=st.tuples(st.integers(0, 40), st.integers(0, 300)))
def test_backends_agree_in_any_layout_and_products_survive_padding(size, shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    expected = fb.hadamard(x, size, 7, backend="torch")
    for layout in (x, x.T.contiguous().T):
        assert_same_bits(fb.hadamard(layout, size, 7), expected)
    assert expected.shape[1] == -(-shape[1] // size) * size
    assert torch.allclose(expected @ expected.T, x @ x.T, atol=1e-3)
    assert torch.allclose(fb.hadamard(expected, size, 7, inverse=True)[:, : shape[1]], x, atol=1e-5)


def test_a_size_that_is_no_power_of_two_is_refused():
    with pytest.raises(ValueError, match="power of two"):
        fb.hadamard(torch.ones(48), 48)


def test_ms_eden_follows_its_definition(backend):
    x, reach = torch.randn(64, 256), 6 / (0.93 * 17 / 16)
    blocks, tensor_scale = x.view(64, 2, 8, 16), x.abs().max() / (256 * reach)
    first = fb.cast(blocks.abs().amax(-1, keepdim=True) / reach / tensor_scale, "e4m3")
    u = blocks / (first * tensor_scale)
    elements = fb.cast(u, "e2m1")
    ideal = (first * (u * u).sum((2, 3), True) / (u * elements).sum((2, 3), True)).view(64, 16)

    draws = [fb.quantize(x, "nvfp4", rounding="ms-eden", seed=seed, backend=backend) for seed in range(200)]
    assert torch.equal(draws[0].elements, elements.view(64, 256))
    assert torch.allclose(draws[0].tensor_scale, tensor_scale)
    scales = torch.stack([draw.scales for draw in draws])
    assert (scales / ideal - 1).abs().max() < 1 / 8  # a neighbour on the E4M3 grid
    assert (scales.mean(0) / ideal - 1).abs().max() < 0.02


@pytest.mark.parametrize("shape", [(3, 200), (2, 2, 128), (150,)])
def test_ms_eden_paths_agree_with_zero_tiny_and_spoiled_blocks(shape):
    x = torch.randn(shape)
    x.view(-1)[16:32], x.view(-1)[32:48], x.view(-1)[130:131] = 0, 1e-12, torch.nan
    expected = fb.quantize(x, "nvfp4", rounding="ms-eden", seed=1, backend="torch").dequantize()
    assert_same_bits(fb.fake_quantize(x, "nvfp4", rounding="ms-eden", seed=1), expected)
    flat, usual = expected.flatten(), [*range(16), *range(48, 128)]
    assert flat.isnan().nonzero().flatten().tolist() == list(range(128, 144))
    assert not flat[16:48].any()
    assert (flat - x.flatten())[usual].norm() < 0.15 * x.flatten()[usual].norm()


def test_ms_eden_is_unbiased_over_rotations_and_quieter_than_stochastic_rounding():
    x, draws = torch.randn(32, 512), 400

    def errors(rounding):
        for seed in range(draws):
            rounded = fb.fake_quantize(fb.hadamard(x, 128, seed), "nvfp4", rounding=rounding, seed=seed + draws)
            yield fb.hadamard(rounded, 128, seed, inverse=True) - x

    eden, stochastic = (torch.stack(list(errors(rounding))) for rounding in ("ms-eden", "stochastic"))
    assert eden.mean(0).square().mean().item() == pytest.approx(eden.square().mean().item() / draws, rel=0.1)
    assert eden.square().mean() < 0.6 * stochastic.square().mean()


def test_signs_can_be_spelled_or_named(backend):
    x, signs = torch.randn(5, 32), torch.tensor([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1])
    rotated = fb.hadamard(x, 16, "Transformer_Engine", backend=backend)
    assert_same_bits(rotated, fb.hadamard(x * signs.repeat(2), 16))
    assert torch.allclose(fb.hadamard(rotated, 16, "+++-+------+-+--", inverse=True), x, atol=1e-6)
    with pytest.raises(ValueError, match="has 16 signs"):
        fb.hadamard(x, 32, "transformer-engine")


def test_ms_eden_needs_1d_nvfp4():
    for scheme, block in (("mxfp4", None), ("nvfp4", (16, 16))):
        with pytest.raises(ValueError, match="ms-eden needs nvfp4"):
            fb.quantize(torch.ones(16, 128), scheme, block, rounding="ms-eden")


@pytest.mark.parametrize("shape", [(40, 64), (5, 50), (1024, 1040)])
@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4"])
def test_rotating_inside_the_quantizer_is_rotating_first_and_spares_the_input(shape, scheme):
    x = torch.randn(shape)
    before = x.clone()
    for each in (x, x.T):
        expected = fb.quantize(fb.hadamard(each, 16, 7, backend="torch"), scheme, backend="torch")
        assert_same_bits(fb.quantize(each, scheme, rotation=16, sign_seed=7).elements, expected.elements)
        assert_same_bits(fb.fake_quantize(each, scheme, rotation=16, sign_seed=7), expected.dequantize())
    assert_same_bits(x, before)
    with pytest.raises(ValueError, match="Give rotation too"):
        fb.quantize(x, scheme, sign_seed=7)


@pytest.mark.parametrize("size", [4, 16, 64])
def test_a_result_that_fits_does_not_overflow_on_the_way(size, backend):
    x = torch.randn(300, size)
    x[-1] = 0
    x[-1, :2] = 2.0**127
    expected = torch.cat([fb.hadamard(x[:-1], size), torch.tensor([[2.0**128 / size**0.5, 0] * (size // 2)])])
    for layout in (x, x.T.contiguous().T):
        assert_same_bits(fb.hadamard(layout, size, backend=backend), expected)
        for scheme in ("mxfp4", "nvfp4"):
            fused = fb.fake_quantize(layout, scheme, rotation=size, backend=backend)
            assert_same_bits(fused, fb.fake_quantize(expected, scheme))
    too_large = fb.hadamard(torch.full((size,), 2.0**127), size, backend=backend)
    assert too_large.tolist() == [torch.inf] + [0] * (size - 1)
