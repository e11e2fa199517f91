"""Reading models and text, on tiny models that transformers writes here."""

import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from safetensors.torch import save_file

from fewbits.files.text import read_text
from fewbits.studies.language.studied_model import evenly_spaced, open_model
from tiny_models import PASSAGE, save_model


@pytest.mark.parametrize("kind", ["gpt2", "gpt_bigcode", "llama"])
@pytest.mark.parametrize("form", ["folder", "shards", "file"])
def test_weights_are_read_the_right_way_round(tmp_path, kind, form):
    network = save_model(tmp_path, kind, **({"max_shard_size": "4KB"} if form == "shards" else {}))
    studied = open_model(str(tmp_path / "model.safetensors" if form == "file" else tmp_path))
    weights = dict(studied.weights())
    assert len(weights) == (14 if kind == "llama" else 8)
    for name, weight in weights.items():
        layer, identity = network.get_submodule(name), torch.eye(weight.shape[1])
        assert torch.allclose(layer(identity) - layer(0 * identity), weight.T, atol=1e-6)
    assert str(tmp_path) not in str([studied.name, studied.hashes])


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_traced_inputs_and_gradients_multiply_to_the_weight_gradient(tmp_path, kind):
    network, studied = save_model(tmp_path, kind), open_model(str(tmp_path))
    layers = studied.layers(5, PASSAGE, 64)
    ids = (torch.arange(40) % 3)[None]
    (network(ids, labels=ids).loss * 39).backward()
    assert len(layers) == 5
    for layer in layers:
        expected = network.get_submodule(layer.name).weight.grad
        product = layer.output_gradient.T @ layer.inputs
        assert torch.allclose(product, expected.T if kind == "gpt2" else expected, rtol=1e-3, atol=1e-5)
    assert studied.operand_label == "real"
    assert "gave 40 tokens" in studied.notices[0]


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_fused_experts_are_read_as_the_running_model_uses_them(tmp_path, kind):
    save_model(tmp_path, kind, save_original_format=False)
    studied = open_model(str(tmp_path))
    weights, layers = dict(studied.weights()), studied.layers(0, PASSAGE, 32)
    assert sum(".experts." in name for name in weights) == 4
    assert all(torch.equal(weights.pop(layer.name), layer.weight) for layer in layers)
    assert not weights and not studied.notices


def test_a_bare_file_gets_synthetic_activations_and_says_so(tmp_path):
    save_file({"w": torch.randn(8, 4), "zero": torch.zeros(4, 4), "experts": torch.ones(2, 4, 4)}, tmp_path / "W.bin")
    studied = open_model(str(tmp_path / "W.bin"))
    (layer,) = studied.layers(3, "default", 20)
    assert (layer.inputs.shape, layer.output_gradient.shape) == ((20, 4), (20, 8))
    assert studied.operand_label != "real"
    assert "1 all-zero matrices and 1 tensors of three axes" in studied.notices[0]
    assert "activations and gradients here are synthetic" in studied.notices[1]


def test_a_models_own_code_is_never_run(tmp_path):
    save_model(tmp_path, "llama")
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"model_type": "custom", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    studied = open_model(str(tmp_path))
    assert len(studied.layers(2, PASSAGE, 32)) == 2
    assert "its own code" in studied.notices[0]
    assert not (tmp_path / "ran").exists()


def truncated(folder):
    save_file({"w": torch.ones(8, 8)}, folder / "model.safetensors")
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda folder: torch.save({}, folder / "pytorch_model.bin"), "Pickled weights are never read"),
        (truncated, "not a whole safetensors file"),
        (lambda folder: save_file({"w": torch.ones(2, 2).byte()}, folder / "a.safetensors"), "already quantized"),
        (lambda folder: save_file({"w": torch.ones(2, 2) / 0}, folder / "a.safetensors"), "w holds NaN or infinity"),
        (lambda folder: save_file({"b": torch.ones(2)}, folder / "a.safetensors"), "no nonzero matrix"),
        (
            lambda folder: (folder / "model.safetensors.index.json").write_text('{"weight_map": {"w": "gone"}}'),
            "shard gone is missing",
        ),
        (lambda folder: folder.rmdir(), "no such file or folder"),
    ],
)
def test_a_model_that_cannot_be_read_is_an_error(tmp_path, make, message):
    make(tmp_path)
    with pytest.raises(ValueError, match=f"Cannot load the model.*{message}"):
        open_model(str(tmp_path))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_as_people_save_it(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("café\r\nnaïve\r".encode(encoding))
    assert read_text(str(tmp_path / "a.txt")) == ("a.txt", "café\nnaïve\n")


def test_unreadable_text_is_explained(tmp_path):
    (tmp_path / "a.txt").write_bytes("café".encode("cp1252"))
    with pytest.raises(ValueError, match="not UTF-8 at byte 3"):
        read_text(str(tmp_path / "a.txt"))
    with pytest.raises(FileNotFoundError, match="no file"):
        read_text("missing.txt")


@pytest.mark.parametrize(
    "sentence", ["模型的权重在量化之后会损失一些精度。", "重みを量子化すると精度が少し落ちる。", "น้ำหนักของแบบจำลอง"]
)
def test_a_passage_without_spaces_is_a_passage(tmp_path, sentence):
    for count in (2, 200):
        assert read_text(sentence * count) == ("the given passage", sentence * count)
    file = tmp_path / f"{sentence * 2}.txt"
    with pytest.raises(FileNotFoundError, match="or a passage of 20 words"):
        read_text(str(file))
    file.write_text("content")
    assert read_text(str(file)) == (file.name, "content")


@pytest.fixture
def hub(tmp_path):
    """Runs `locate` with the real client, against a server on this machine that has one gated model."""
    commit = "a" * 40

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, error, body = 404, "RepoNotFound", {}
            if "/resolve/" in self.path:
                status, error = 401, "GatedRepo"
            elif "/revision/v9" in self.path:
                error = "RevisionNotFound"
            elif "/org/gated/tree/" in self.path:
                status, body = 200, [{"type": "file", "path": "config.json", "size": 2, "oid": commit}]
            elif "/org/gated" in self.path:
                status, body = 200, {"id": "org/gated", "sha": commit, "siblings": [{"rfilename": "config.json"}]}
            self.send_response(status)
            self.send_header("X-Error-Code", "" if status == 200 else error)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode() * (self.command == "GET"))

        do_HEAD = do_GET

    def messages(*names):
        program = f"""from fewbits.files.hub import locate
for name in {names}:
    try: locate(name)
    except OSError as error: print(error)"""
        environment = {key: value for key, value in os.environ.items() if not re.search("^HF_|PROXY", key.upper())}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        environment |= {"HF_HUB_DISABLE_TELEMETRY": "1"}
        return subprocess.check_output([sys.executable, "-c", program], env=environment, text=True).splitlines()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield messages
        server.shutdown()


def test_the_hubs_refusals_say_what_to_do(hub):
    gated, private, revision, empty = hub("org/gated", "org/other", "org/gated@v9", "org/gated@")
    assert re.search("accept its terms at .*/org/gated, then log in with `hf auth login`", gated)
    assert "if the model is private, log in" in private
    assert "no branch, tag or commit 'v9'" in revision
    assert "After @" in empty


@pytest.mark.parametrize(("suffix", "revision"), [("", None), ("@v1.0", "v1.0"), ("@refs/pr/3", "refs/pr/3")])
def test_a_name_takes_a_revision(tmp_path, monkeypatch, suffix, revision):
    save_file({"w": torch.ones(2, 2)}, tmp_path / "model.safetensors")
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, revision, **_: asked.append((name, revision)) or tmp_path
    )
    assert open_model(f"org/model{suffix}").origin == f"org/model{suffix}"
    assert asked == [("org/model", revision)]


def test_evenly_spaced():
    assert [evenly_spaced("abcde", count) for count in (0, 1, 3, 9)] == [[*"abcde"], ["a"], [*"ace"], [*"abcde"]]


def test_a_files_layout_and_notices_reach_the_reader(tmp_path):
    save_file({role: torch.randn(1, 64, 2, 8) for role in "qkv"}, tmp_path / "own")
    assert "heads" in " ".join(open_model("default", tensors=str(tmp_path / "own")).notices)
    studied = open_model("default", tensors=str(tmp_path / "own"), layout="bshd")
    assert (next(studied.attention(1)).q.shape, studied.notices) == ((1, 2, 64, 8), [])
    with pytest.raises(ValueError, match="Give `tensors`"):
        open_model("synthetic", layout="bshd")
