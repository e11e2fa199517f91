"""The one reader of named tensors, on each kind of file."""

import gzip
import pickle
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from fewbits.files.tensors import open_tensors, read_tensors

X = torch.arange(6.0).view(2, 3)


@pytest.mark.parametrize("is_zip", [True, False])
def test_nothing_in_a_torch_file_is_dropped(tmp_path, is_zip):
    content = {"layer": {"x": X, "alpha": 0.1}, "steps": [X, {"n": 3}], "offs": (1, 2), "causal": True}
    notes = {"format": "e4m3", "dtype": torch.bfloat16, "bias": None, "empty": {}, "huge": 2**70}
    torch.save(content | notes, tmp_path / "own.pt", _use_new_zipfile_serialization=is_zip)
    opened = open_tensors(tmp_path / "own.pt")
    expected = {"layer.x": X.tolist(), "layer.alpha": 0.1, "steps.0": X.tolist(), "steps.1.n": 3}
    expected |= {"offs": [1, 2], "causal": True}
    assert {name: stored.whole().tolist() for name, stored in opened.tensors.items()} == expected
    assert opened.notes == notes
    assert read_tensors(tmp_path / "own.pt").keys() == expected.keys() | notes.keys()


@pytest.mark.parametrize(
    "save",
    [
        lambda path: save_file({"x": X}, path, {"format": "e4m3"}),
        lambda path: torch.save({"x": X, "format": "e4m3"}, path),
        lambda path: np.savez(path, x=X, format="e4m3"),
    ],
)
def test_every_kind_of_file_gives_the_same(tmp_path, save):
    save(tmp_path / "own.npz")
    opened = open_tensors(tmp_path / "own.npz")
    (stored,) = opened.tensors.values()
    assert (stored.name, stored.shape, opened.notes) == ("x", (2, 3), {"format": "e4m3"})
    assert torch.equal(stored.whole(), X)
    assert torch.equal(stored.take(np.array([1, 0])), X.flip(0))


def zip_of_other_files(stream):
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("model.safetensors", "")


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda stream: np.save(stream, X), r"it is a \.npy file"),
        (lambda stream: pickle.dump({"x": 1}, stream), "Python pickle"),
        (lambda stream: stream.write(b"version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda stream: stream.write(gzip.compress(b"tensors")), "gzip"),
        (lambda stream: stream.write(b"1.0, 2.0, 3.0\n"), "of no kind that is known"),
        (zip_of_other_files, r"neither an npz nor a \.pt"),
        (lambda stream: torch.save(X, stream), "holds a Tensor"),
        (lambda stream: torch.save({"a.b": X, "a": {"b": X}}, stream), r"two things in it are named 'a\.b'"),
        (lambda stream: torch.save({"a": X.to("meta")}, stream), "a is a sparse or a meta tensor"),
        (lambda stream: torch.save({"a": torch.ones(1).expand(2**31)}, stream), "limit of 2 GiB"),
    ],
)
def test_a_refusal_says_what_the_file_is(tmp_path, save, message):
    with (tmp_path / "own").open("wb") as stream:
        save(stream)
    with pytest.raises(ValueError, match=message) as caught:
        read_tensors(tmp_path / "own")
    assert "truncated" not in str(caught.value)


def test_a_note_is_not_lost_behind_a_tensor_of_its_name(tmp_path):
    save_file({"x": X}, tmp_path / "own", {"x": "e4m3"})
    with pytest.raises(ValueError, match="'x' names both"):
        read_tensors(tmp_path / "own")
