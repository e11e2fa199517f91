"""Files written by their producers' own code where that runs on a CPU, and by hand otherwise."""

import json
import re
import tracemalloc
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
from compressed_tensors.compressors.nvfp4 import NVFP4PackedCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import fewbits as fb
from fewbits.files.gguf_types import row_bytes
from fewbits.files.safetensors_file import DTYPES
from fewbits.files.tensors import read_tensors
from fewbits.studies.language.studied_model import open_model
from fewbits.studies.topics.audit.sample_checkpoint import modelopt_tensors, write_sample
from fewbits.tools.checkpoints.audit.audit import audit
from support import assert_same_bits, e4m3, values_of, write, write_gguf

TYPES = gguf.GGMLQuantizationType


def by_compressed_tensors(layer, w, global_scale=None):
    scheme, blocks = preset_name_to_scheme("NVFP4A16", ["Linear"]), w.unflatten(1, (-1, 16))
    global_scale = generate_gparam(w.min(), w.max()) if global_scale is None else torch.tensor([global_scale])
    scale, _ = calculate_qparams(blocks.amin(-1), blocks.amax(-1), scheme.weights, global_scale)
    state = {"weight": w, "weight_scale": scale, "weight_global_scale": global_scale}
    state = NVFP4PackedCompressor.compress(state, scheme)
    return {f"{layer}.{key}": value for key, value in state.items()}, NVFP4PackedCompressor.decompress(state, scheme)


def test_compressed_tensors(tmp_path):
    w = torch.randn(24, 64)
    tensors, theirs = by_compressed_tensors("up", w)
    checkpoint = fb.read_checkpoint(write(tmp_path, tensors))
    assert list(checkpoint) == ["up.weight"]
    # Their decoder works in BF16.
    assert torch.allclose(values_of(checkpoint, "up.weight"), theirs["weight"].float(), rtol=2**-7, atol=0)
    assert audit(checkpoint, fb.read_checkpoint(write(tmp_path, {"up.weight": w}, "reference")))[1].empty


def test_compressed_tensors_global_scale_divides(tmp_path):
    tensors = {
        "l.weight_packed": torch.full((1, 8), 0x77, dtype=torch.uint8),
        "l.weight_scale": e4m3([[448]]),
        "l.weight_global_scale": torch.tensor([2688.0]),
    }
    assert fb.read_checkpoint(write(tmp_path, tensors))["l.weight"].dequantize().tolist() == [[1] * 16]


def test_modelopt_in_shards_with_a_scale_apart_from_its_weight(tmp_path):
    tensors = {
        "l.weight": torch.full((2, 8), 0x71, dtype=torch.uint8),
        "l.weight_scale": e4m3([[2], [4]]),
        "l.weight_scale_2": torch.tensor(0.5),
        "l.bias": torch.ones(2).bfloat16(),
    }
    for index, (key, tensor) in enumerate(tensors.items()):
        write(tmp_path, {key: tensor}, f"{index}.safetensors")
    shards = {key: f"{index}.safetensors" for index, key in enumerate(tensors)}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    checkpoint = fb.read_checkpoint(tmp_path)
    assert values_of(checkpoint, "l.weight").tolist() == [[0.5, 6] * 8, [1, 12] * 8]
    assert torch.equal(checkpoint["l.bias"], tensors["l.bias"])
    (tmp_path / "1.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"1\.safetensors is missing, and l\.weight_scale"):
        fb.read_checkpoint(tmp_path)


def test_gpt_oss_equals_transformers(tmp_path):
    blocks, scales = torch.randint(256, (3, 5, 2, 16)).byte(), torch.randint(120, 130, (3, 5, 2)).byte()
    checkpoint = fb.read_checkpoint(write(tmp_path, {"experts.down_blocks": blocks, "experts.down_scales": scales}))
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    assert_same_bits(values_of(checkpoint, "experts.down.weight"), expected)


def test_deepseek_fp8_written_by_transformers(tmp_path):
    w = torch.randn(128, 256) * torch.logspace(-2, 0, 256)
    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=(64, 128)))
    tensors = Fp8Quantize(quantizer).convert({"l.weight": w})
    checkpoint = fb.read_checkpoint(write(tmp_path, tensors, weight_block_size=[64, 128]))
    assert torch.allclose(values_of(checkpoint, "l.weight"), w, rtol=1 / 16, atol=1e-4)
    assert audit(checkpoint, fb.read_checkpoint(write(tmp_path, {"l.weight": w}, "reference")))[1].empty


def test_deepseek_block_size_comes_from_the_config(tmp_path):
    tensors = {"l.weight": e4m3(torch.ones(130, 128)), "l.weight_scale_inv": torch.tensor([[1.0], [2.0]])}
    with pytest.raises(ValueError, match=r"l\.weight: its block size is not given"):
        fb.read_checkpoint(write(tmp_path, tensors))
    checkpoint = fb.read_checkpoint(write(tmp_path, tensors, weight_block_size=[128, 128]))
    assert values_of(checkpoint, "l.weight")[:, 0].tolist() == [1] * 128 + [2] * 2


GGUF_KINDS = ["F32", "F16", "BF16", "Q8_0", "Q6_K", "Q5_K", "Q5_1", "Q5_0", "Q4_K", "Q4_1", "Q4_0", "Q3_K", "Q2_K"]
GGUF_KINDS += ["IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4"]


@pytest.mark.parametrize("kind", GGUF_KINDS)
def test_gguf_types_equal_the_gguf_package(tmp_path, kind):
    raw = np.random.default_rng(0).integers(1, 0x7B, (2, 3, row_bytes(kind, 256)), dtype=np.uint8)
    if kind == "MXFP4":
        raw[..., 1::17] |= 0x88  # negative elements
    checkpoint = fb.read_checkpoint(write_gguf(tmp_path / "m.gguf", {"t.weight": (raw, kind)}))
    assert isinstance(checkpoint["t.weight"], fb.Quantized) == kind.endswith("FP4")
    assert torch.equal(values_of(checkpoint, "t.weight"), torch.from_numpy(gguf.dequantize(raw, TYPES[kind])))


@pytest.mark.parametrize("scale", [[0.5], [0.5, 4]])
def test_gguf_nvfp4_with_a_global_scale_and_in_shards(tmp_path, scale):
    raw, scale = np.random.default_rng(0).integers(1, 0x7E, (2, 3, 72), dtype=np.uint8), np.float32(scale)
    write_gguf(tmp_path / "m.gguf", {"t.weight": (raw, "NVFP4"), "t.scale": (scale, "F32")}, split_max_tensors=1)
    first, second = sorted(tmp_path.iterdir())
    expected = gguf.dequantize(raw, TYPES.NVFP4) * scale[:, None, None]
    assert torch.equal(values_of(fb.read_checkpoint(first), "t.weight"), torch.from_numpy(expected))
    second.unlink()
    with pytest.raises(FileNotFoundError, match=r"00002-of-00002\.gguf is missing"):
        fb.read_checkpoint(first)


@pytest.mark.parametrize(
    ("number", "layout", "size"),
    # IQ4_K has 4.5 bits a value. IQ4_KS has 4.25, and a float32 scale for each row.
    [(139, "GGUF IQ4_K", 8 * 288), (144, "GGUF IQ4_KS", 8 * (272 + 4)), (999, "GGUF type 999", 8 * 288)],
)
def test_a_forks_types_have_their_sizes(tmp_path, number, layout, size):
    tensors = {"token_embd.weight": (np.zeros((8, 288), np.uint8), "Q4_K"), "b": (np.ones(8, np.float32), "F32")}
    path = write_gguf(tmp_path / "m.gguf", tensors)
    described = np.uint64([512, 8]).tobytes()
    path.write_bytes(path.read_bytes().replace(*(described + np.uint32(n).tobytes() for n in (TYPES.Q4_K, number))))
    entry = fb.read_checkpoint(path, strict=False).entries["token_embd.weight"]
    assert (entry.layout, entry.stored_bytes) == (layout, size)
    with pytest.raises(ValueError, match="the gguf package"):
        fb.read_checkpoint(path)


def test_a_lookup_reads_only_its_rows(tmp_path):
    rows, header = 2**24, {}
    header["t.weight"] = {"dtype": "F16", "shape": [rows, 512], "data_offsets": [0, rows * 1024]}
    text = json.dumps(header).encode()
    with (tmp_path / "sparse").open("wb") as file:  # 17 GB of holes
        file.write(len(text).to_bytes(8, "little") + text)
        file.seek((rows - 1) * 1024, 1)
        file.write(np.ones(512, np.float16).tobytes())
    tracemalloc.start()
    checkpoint = fb.read_checkpoint(tmp_path / "sparse")
    assert checkpoint.rows("t.weight", [0, rows - 1]).sum(1).tolist() == [0, 512]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6
    with pytest.raises(IndexError, match="from 0 to"):
        checkpoint.rows("t.weight", [rows])
    with pytest.raises(ValueError, match="over the limit"):
        checkpoint["t.weight"]
    (tmp_path / "sparse").unlink()


GOOD = modelopt_tensors("l", fb.quantize(torch.ones(4, 32), "nvfp4", backend="torch"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"l.weight_scale": None}, r"l\.weight_scale is missing"),
        ({"l.weight_scale_2": None}, r"l\.weight_scale_2 is missing"),
        ({"l.weight": None}, r"l\.weight_scale(_2)?: unknown layout"),
        ({"l.weight_scale": e4m3(torch.ones(2, 4))}, r"l\.weight: wrong scale shape.*need \[4, 2\]"),
        ({"l.weight_scale": torch.ones(4, 2)}, r"l\.weight: unknown layout"),
        ({"m.qweight": torch.ones(4, 4).int()}, r"m\.qweight: unknown layout"),
        ({"m.weight": torch.ones(4, 4).char()}, r"m\.weight: unknown layout"),
        ({"l.comfy_quant": torch.ones(4).byte()}, "ComfyUI"),
    ],
)
def test_nothing_is_guessed(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        fb.read_checkpoint(
            write(tmp_path, {key: value for key, value in (GOOD | changes).items() if value is not None})
        )


CODES = torch.randint(64, (64, 2)).byte()
NF4_STATE = {"l.weight.absmax": torch.ones(4), "l.weight.quant_map": torch.ones(16)}
NF4_STATE["l.weight.quant_state.bitsandbytes__nf4"] = torch.ones(80).byte()
GROUPED = {"l.qweight": torch.ones(4, 4).int(), "l.qzeros": torch.ones(1, 4).int(), "l.scales": torch.ones(1, 32)}


@pytest.mark.parametrize(
    ("tensors", "method", "name"),
    [
        ({"l.weight": CODES.view(-1, 1)} | NF4_STATE, None, "bitsandbytes NF4"),
        ({"l.weight": CODES.view(torch.bfloat16)} | NF4_STATE, None, "bitsandbytes NF4"),
        ({"l.weight": CODES.view(torch.bfloat16)}, "bitsandbytes", "bitsandbytes 4-bit"),
        (
            {"l.weight": CODES.char(), "l.SCB": torch.ones(64), "l.weight_format": CODES[0, 0]},
            None,
            "bitsandbytes INT8",
        ),
        (GROUPED, "awq", "AWQ"),
        (GROUPED, "GPTQ", "GPTQ"),
        (GROUPED | {"l.g_idx": torch.zeros(32).int()}, None, "GPTQ"),
        (GROUPED, None, "AWQ or GPTQ"),
        (
            {"l.weight_packed": CODES.int(), "l.weight_scale": torch.ones(64, 1)},
            None,
            "compressed-tensors packed integers",
        ),
        ({"l.weight": CODES.char(), "l.weight_scale": torch.ones(64, 1)}, "compressed-tensors", "INT8"),
        (
            {"l.weight": CODES.to(torch.uint32), "l.scales": torch.ones(64, 1), "l.biases": torch.ones(64, 1)},
            None,
            "MLX affine integers",
        ),
    ],
)
def test_integer_layouts_are_refused_by_name(tmp_path, tensors, method, name):
    path = write(tmp_path, tensors | {"l.bias": torch.ones(8)}, quant_method=method)
    with pytest.raises(ValueError, match=f"stored as {name}, which is not read"):
        fb.read_checkpoint(path)
    table, flags = audit(fb.read_checkpoint(path, strict=False))
    assert table.format.tolist() == ["F32", name]
    assert flags.flag.tolist() == ["unknown layout"]


def test_bitsandbytes_codes_in_bf16_are_no_model_to_study(tmp_path):
    with pytest.raises(ValueError, match="already quantized, as bitsandbytes NF4"):
        open_model(str(write(tmp_path, {"l.weight": CODES.view(torch.bfloat16)} | NF4_STATE)))


@pytest.mark.parametrize("block", [(None, None), (1, None), (32, 64)])
def test_mistrals_fp8_goes_by_its_own_config(tmp_path, block):
    q = fb.quantize(torch.randn(64, 128), "fp8-block", block)
    tensors = {"layers.0.attention.wo.weight": e4m3(q.elements), "output.weight": torch.ones(8, 128)}
    tensors |= {"layers.0.attention.wo.qscale_weight": q.scales.squeeze(), "tok_embeddings.weight": torch.ones(8, 128)}
    settings = {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}
    if block[1]:
        settings |= {"qscheme_act": "BLOCK", "qscheme_weight": "BLOCK", "block_size_out": 32, "block_size_in": 64}
    else:
        tensors["layers.0.attention.wo.qscale_act"] = torch.tensor(0.01)
    (tmp_path / "params.json").write_text(json.dumps({"quantization": settings}))
    path = write(tmp_path, tensors, "consolidated.safetensors", quant_algo="of the other copy")
    checkpoint = fb.read_checkpoint(path)
    assert_same_bits(values_of(checkpoint, "layers.0.attention.wo.weight"), q.dequantize())
    assert audit(checkpoint)[1].empty


def test_a_shard_is_missed_without_an_index_too(tmp_path):
    write(tmp_path, GOOD, "model-00001-of-00002.safetensors")
    with pytest.raises(FileNotFoundError, match=r"model-00002-of-00002\.safetensors is missing"):
        fb.read_checkpoint(tmp_path)


def test_comfyui_is_known_by_its_metadata_too(tmp_path):
    with pytest.raises(ValueError, match="ComfyUI"):
        fb.read_checkpoint(write(tmp_path, GOOD, metadata={"_quantization_metadata": "{}"}))


@pytest.fixture(params=["safetensors", "gguf"])
def small_file(request, tmp_path):
    if request.param == "gguf":
        return write_gguf(tmp_path / "m.gguf", {"l.weight": (np.arange(32, dtype=np.float32).reshape(4, 8), "F32")})
    return write(tmp_path, modelopt_tensors("l", fb.quantize(torch.randn(4, 32), "nvfp4")))


def test_a_file_cut_anywhere_is_an_error(small_file):
    whole = small_file.read_bytes()
    for cut in range(len(whole)):
        small_file.write_bytes(whole[:cut])
        with pytest.raises(ValueError, match=r"l\.weight.*truncated" if cut == len(whole) - 1 else "truncated"):
            fb.read_checkpoint(small_file)


def by_the_formats_own_package(path):
    if path.suffix == ".gguf":
        (tensor,) = gguf.GGUFReader(path).tensors
        return torch.tensor(tensor.data).float()
    parts = load_file(path)
    elements = fb.decode(fb.unpack_fp4(parts["l.weight"]), "e2m1")
    return elements * (parts["l.weight_scale"].float() * parts["l.weight_scale_2"]).repeat_interleave(16, 1)


def test_a_changed_byte_is_refused_or_read_as_the_formats_own_package_reads_it(small_file):
    whole, refused = small_file.read_bytes(), set()
    for position in range(len(whole)):
        changed = b"\x7f" if small_file.suffix == ".gguf" else b"9"
        small_file.write_bytes(whole[:position] + changed + whole[position + 1 :])
        try:
            checkpoint = fb.read_checkpoint(small_file)
        except ValueError as error:
            assert re.search(rf"{small_file.name}|weight|unknown layout", str(error))
            refused.add(position)
        else:
            (name,) = checkpoint
            assert_same_bits(values_of(checkpoint, name), by_the_formats_own_package(small_file))
    assert refused >= set(range(8))
    assert not refused & set(range(len(whole) - 76, len(whole)))  # the values themselves


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=list(DTYPES))
def test_every_dtype_is_found_where_safetensors_put_it(tmp_path, dtype):
    def drawn(*shape):
        return torch.randint(2 if dtype == torch.bool else 256, (*shape, 8)).byte().view(dtype)

    tensors = {
        "z": drawn(2, 3),
        "a": torch.tensor(1.5).double(),
        "none": torch.ones(0, 2),
        "b": drawn(),
        "c": e4m3([3]),
    }
    read = read_tensors(write(tmp_path, tensors))
    assert read.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert (read[name].dtype, read[name].shape) == (tensor.dtype, tensor.shape)
        assert not tensor.numel() or torch.equal(*(x.flatten().view(torch.uint8) for x in (read[name], tensor)))


def test_every_planted_fault_is_flagged_and_nothing_else(tmp_path):
    planted = write_sample(tmp_path, 0)
    checkpoint = fb.read_checkpoint(tmp_path / "sample.safetensors", strict=False)
    tensors, flags = audit(checkpoint, fb.read_checkpoint(tmp_path / "reference.safetensors"))
    assert set(planted.items()) <= set(zip(flags.tensor, flags.flag, strict=True))
    assert set(flags.tensor) == set(planted)
    sound = tensors.iloc[0]
    assert sound.error == pytest.approx(sound.our_error) == pytest.approx(0.095, abs=0.005)
    assert set(planted.values()) - set(audit(checkpoint)[1].flag) == {"swapped nibbles", "inverted global scale"}


@pytest.mark.parametrize(
    "sample", [torch.randn, lambda *shape: torch.rand(*shape) * 2 - 1, lambda *s: torch.randn(*s) ** 3]
)
@pytest.mark.parametrize("size", [0.02, 0.0156, 3])
def test_clean_files_are_not_flagged(tmp_path, sample, size):
    w = sample(300, 512) * size
    w[7] = 0
    mx, fp8 = fb.quantize(w, "mxfp4"), fb.quantize(w, "fp8-block", (128, 128))
    tensors = modelopt_tensors("a", fb.quantize(w, "nvfp4"))
    tensors |= modelopt_tensors("b", fb.quantize(w, "nvfp4", scale_rule="four-over-six"))
    tensors |= {
        "c_blocks": fb.pack_fp4(fb.encode(mx.elements, "e2m1")).view(300, 16, 16),
        "c_scales": fb.encode(mx.scales, "e8m0"),
    }
    tensors |= {
        "d.weight": e4m3(fp8.elements),
        "d.weight_scale_inv": fp8.scales,
        "steps": torch.tensor(3),
        "none": torch.ones(0),
    }
    checkpoint = fb.read_checkpoint(write(tmp_path, tensors, weight_block_size=[128, 128]))
    table, flags = audit(
        checkpoint, fb.read_checkpoint(write(tmp_path, {f"{n}.weight": w.clone() for n in "abcd"}, "w"))
    )
    assert flags.empty, flags
    assert table.our_error.count() == 4


@pytest.mark.parametrize(("up_scale", "flagged"), [(1000.0, 0), (2000.0, 2)])
def test_fused_layers_need_one_global_scale(tmp_path, up_scale, flagged):
    w = torch.randn(8, 64) / 4
    tensors = (
        by_compressed_tensors("mlp.gate_proj", w, 1000.0)[0] | by_compressed_tensors("mlp.up_proj", w, up_scale)[0]
    )
    assert audit(fb.read_checkpoint(write(tmp_path, tensors)))[1].flag.tolist() == ["unequal fused scales"] * flagged


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_torch_file_is_no_damaged_checkpoint(tmp_path, is_zip):
    torch.save({"x": torch.ones(2)}, tmp_path / "own.pt", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(ValueError, match=r"is not a safetensors file: it is .*\.pt file"):
        fb.read_checkpoint(tmp_path / "own.pt")
