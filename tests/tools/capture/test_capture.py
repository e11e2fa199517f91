"""`capture` against autograd's own gradients, and the notebooks on its files."""

import copy
import re
import zipfile

import nbformat
import numpy as np
import pytest
import torch
import transformers
from matplotlib.figure import Figure
from safetensors.torch import load_file, save, save_file
from torch import nn
from torch.utils.checkpoint import checkpoint

import fewbits as fb
from fewbits.files.captured import read_captured
from fewbits.reporting import plots, report
from fewbits.studies.language.studied_model import LoadError, has_gradient, open_model
from support import ROOT, assert_same_bits
from tiny_models import CONFIGS, PASSAGE, save_model

IDS = (torch.arange(40) % 3)[None]  # the passage


@pytest.fixture
def file(tmp_path):
    return tmp_path / "own.safetensors"


def mlp():
    return nn.Sequential(nn.Linear(8, 12), nn.ReLU(inplace=True), nn.Linear(12, 4))


def layer(tokens=20, **changes):
    parts = {"x": torch.randn(tokens, 8), "w": torch.randn(6, 8), "dy": torch.randn(tokens, 6)} | changes
    return {key: value for key, value in parts.items() if value is not None}


def named(**layers):
    return {f"{name}.{role}": value for name, parts in layers.items() for role, value in parts.items()}


STEPS = {
    "plain": lambda model, x: model(x).square().sum().backward(),
    "accumulated": lambda model, x: [model(part).square().sum().backward() for part in x.split(1)],
    "called twice": lambda model, x: sum(model(part).square().sum() for part in x.split(2)).backward(),
    "two losses": lambda model, x: [y.square().sum().backward(retain_graph=True) for y in [model(x)] * 2],
    "after a forward pass": lambda model, x: (model(x + 1), model(x).square().sum().backward()),
    **{
        f"checkpointed {reentrant}": lambda model, x, reentrant=reentrant: [
            checkpoint(model, part, use_reentrant=reentrant).square().sum().backward() for part in x.split(2)
        ]
        for reentrant in (False, True)
    },
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_captured_tensors_multiply_to_the_gradient_and_the_step_keeps_its_bits(file, step):
    model, x = mlp(), torch.randn(4, 5, 8, requires_grad=True)
    twin = copy.deepcopy(model)
    step(twin, x)
    with fb.capture(model, file, tokens=20):
        step(model, x)
        torch.optim.SGD(model.parameters(), 1).step()
    saved = load_file(file)
    assert_same_bits(saved["0.x"], x.detach().flatten(0, 1))
    for name in "02":
        ours, theirs = model.get_submodule(name), twin.get_submodule(name)
        assert_same_bits(ours.weight.grad, theirs.weight.grad)
        assert_same_bits(saved[f"{name}.w"], theirs.weight.detach())
        assert torch.allclose(saved[f"{name}.dy"].T @ saved[f"{name}.x"], theirs.weight.grad, atol=1e-4)
        assert not ours._forward_hooks


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_the_cap_keeps_the_first_tokens(file, step):
    model, x = mlp(), torch.randn(4, 5, 8, requires_grad=True)
    with fb.capture(model, file), fb.capture(model, file.with_name("few"), "2", tokens=13):
        step(model, x)
    whole, few = load_file(file), load_file(file.with_name("few"))
    assert set(few) == {"2.x", "2.w", "2.dy"}
    assert all(torch.equal(value, whole[key][:13]) for key, value in few.items())


def test_a_converted_and_compiled_model_under_autocast(file):
    model, x = fb.convert(mlp(), "nvidia-nvfp4"), torch.randn(32, 8)
    with fb.capture(model, file), torch.autocast("cpu"):
        (y := model(x)).sum().backward()
    saved = load_file(file)
    assert saved["2.x"].dtype == saved["2.dy"].dtype == torch.bfloat16
    assert torch.equal(model[2](saved["2.x"]), y)
    compiled = torch.compile(mlp(), backend="eager")
    compiled(x)
    with fb.capture(compiled, file):
        compiled(x).sum().backward()
    assert len(load_file(file)) == 6


def test_what_capture_misses_is_said(file):
    model, x = mlp(), torch.randn(3, 8)
    with pytest.warns(UserWarning, match="got no gradient"), fb.capture(model, file):
        model(x)
    assert set(load_file(file)) == {"0.x", "0.w", "2.x", "2.w"}
    with pytest.warns(UserWarning, match="2 .* saw no token"), fb.capture(model, file), torch.no_grad():
        model[0](input=x)
    with pytest.raises(ValueError, match="nothing was saved"), fb.capture(model, file):
        pass
    with pytest.raises(ZeroDivisionError), fb.capture(model, file):
        model(x).sum().item() / 0
    assert set(load_file(file)) == {"0.x", "0.w"}
    assert not model[0]._forward_hooks


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.pt", {}, "NAME.safetensors"),
        ("gone/a", {}, "no folder"),
        ("a", {"tokens": 0}, "positive integer"),
        ("a", {"tokens": 10**10}, "over the limit of 16"),
        ("a", {"layers": ["mlp"]}, "matches no"),
        ("a", {"layers": []}, "attention=True"),
    ],
)
def test_a_bad_request_is_refused_before_the_step(tmp_path, name, options, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        fb.capture(mlp(), tmp_path / name, **options).__enter__()


@pytest.mark.parametrize("metadata", [None, {"format": "pt"}, {"layers": "12"}, "no safetensors file"])
@pytest.mark.parametrize("is_written_inside", [False, True])
def test_a_file_that_capture_did_not_write_is_never_replaced(file, metadata, is_written_inside):
    model = mlp()
    mine = metadata.encode() if isinstance(metadata, str) else save(model.state_dict(), metadata)
    if not is_written_inside:
        file.write_bytes(mine)
    with pytest.raises(FileExistsError, match="did not write it"), fb.capture(model, file):
        assert is_written_inside, "the step must not start"
        model(torch.randn(3, 8)).sum().backward()
        file.write_bytes(mine)
    assert file.read_bytes() == mine


def test_an_empty_file_or_an_earlier_releases_capture_is_replaced(file):
    model = mlp()
    for content in (b"", (ROOT / "tests/released/db166db/tensors.safetensors").read_bytes()):
        file.write_bytes(content)
        with fb.capture(model, file):
            model(torch.randn(3, 8)).sum().backward()
        assert [each.name for each in read_captured(file).layers] == ["0", "2"]


def test_the_manuals_plain_torch_writes_what_capture_does(file):
    (example,), own = re.findall(r"```python\n(.*?)```", (ROOT / "docs/own-tensors.md").read_text(), re.DOTALL), {}
    exec(example, own)
    with fb.capture(own["model"], file):
        own["model"](own["tensors"]["0.x"].view(4, 32, 64)).square().mean().backward()
    torch.testing.assert_close(load_file(file), own["tensors"], rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("recipe", [None, "unquantized"])
def test_each_experts_tensors_multiply_to_its_gradient(file, kind, recipe):
    network = transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]())
    twin = copy.deepcopy(network)
    twin(IDS, labels=IDS).loss.backward()
    with fb.capture(fb.convert(network, recipe) if recipe else network, file, "experts"):
        network(IDS, labels=IDS).loss.backward()
    layers = read_captured(file).layers
    assert len(layers) == 4
    for each in layers:
        module, index, projection = each.name.rsplit(".", 2)
        stacked = getattr(twin.get_submodule(module), projection)
        w, dw = (x[int(index)].T if kind == "gpt_oss" else x[int(index)] for x in (stacked, stacked.grad))
        assert torch.equal(each.weight, w)
        assert (each.output_gradient.T @ each.inputs - dw).norm() < 1e-4 * dw.norm()


def test_captured_attention_gives_the_next_layers_input(file):
    network = transformers.AutoModelForCausalLM.from_config(CONFIGS["llama"]())
    with fb.capture(network, file, "layers.1.*.o_proj", tokens=24, attention="layers.1"), torch.no_grad():
        network(torch.randint(8, (3, 40)))
    studied = open_model("default", tensors=str(file))
    (seen,), (after,) = studied.attention(0), studied.captured.layers
    assert (seen.name, seen.q.shape, seen.is_causal) == ("model.layers.1.self_attn", (1, 2, 24, 8), True)
    out = nn.functional.scaled_dot_product_attention(seen.q, seen.k, seen.v, is_causal=True, scale=seen.scale)
    assert torch.allclose(out[0].transpose(0, 1).flatten(1), after.inputs, atol=1e-6)


def test_attention_by_hand(file):
    q, k = torch.randn(4, 6, 8), torch.randn(2, 30, 8)
    save_file({"Q": q, "K": k, "V": -k}, file)
    studied = open_model("default", tensors=str(file))
    (seen,) = studied.attention(1, tokens=5)
    assert (seen.scale, seen.is_causal) == (None, None)
    assert torch.equal(seen.q[0], q[:, 1:]) and torch.equal(seen.v[0], -k)
    with pytest.raises(LoadError, match="attention only"):
        studied.layers(1, "default", 16)


def zipped_again(tensors, path):
    torch.save(tensors, plain := path.with_name("plain"))
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, source.read(name))


def save_npz(tensors, path):
    with path.open("wb") as stream:
        np.savez_compressed(stream, **{key: np.asfortranarray(value, ">f8") for key, value in tensors.items()})


WRITERS = {
    "safetensors": save_file,
    "pt": lambda tensors, path: torch.save(
        {key: nn.Parameter(x.mT.contiguous().mT) for key, x in tensors.items()}, path
    ),
    "nested": lambda tensors, path: torch.save({"a": {key[2:]: x for key, x in tensors.items()}}, path),
    "zipped again": zipped_again,
    "npz": save_npz,
    "spelling": lambda tensors, path: save_file(
        {f"\ufeff a.{key[2:].upper()} ": x for key, x in tensors.items()}, path
    ),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
@pytest.mark.parametrize("name", ["own.pt", "own.safetensors"])
def test_every_kind_of_file_gives_the_same_layer_and_is_no_model(tmp_path, write, name):
    parts = layer(x=torch.randn(4, 5, 8))
    write(named(a=parts), tmp_path / name)
    (found,) = open_model("default", tensors=str(tmp_path / name)).layers(3, "default", 16)
    assert found.name == "a"
    assert_same_bits(found.inputs, parts["x"].flatten(0, 1)[:16])
    assert_same_bits(found.weight, parts["w"])
    assert_same_bits(found.output_gradient, parts["dy"][:16])
    with pytest.raises(LoadError, match=r"ive it as `tensors`"):
        open_model(str(tmp_path / name))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (layer(w=torch.ones(8, 6)), r"x \[20, 8\], w \[8, 6\], dy \[20, 6\].*Save w transposed"),
        (layer(dy=torch.ones(19, 6)), r"dy \[19, 6\]"),
        (layer(x=torch.ones(4, 5, 8), dy=torch.ones(5, 4, 6)), "do not fit"),
        (layer(0), "no empty axis"),
        (layer(w=None), "but no w"),
        (layer(X=torch.ones(1)), "Two keys name x"),
        (layer(x=torch.ones(20, 8) / 0), "x holds NaN or infinity"),
        (layer(w=torch.ones(6, 8).to(torch.float8_e4m3fn)), "Save unquantized values"),
        (layer(w=torch.ones(1).expand(2**15, 2**15), x=torch.ones(1, 2**15), dy=None), r"limit of 2\^28"),
        (layer(w=torch.zeros(6, 8)), "all zero"),
        (layer(dy=torch.zeros(20, 6)), "all zero"),
        (layer(dy=nn.Identity()), "never unpickled"),
        ({"fc.weight": torch.ones(2, 2)}, "It holds fc.weight.*go in `model`"),
        ({"q": torch.ones(3, 4, 8), "k": torch.ones(2, 4, 8), "v": torch.ones(2, 4, 8)}, r"q \[3, 4, 8\]"),
    ],
)
def test_a_file_that_cannot_be_used_is_a_plain_error(tmp_path, tensors, message):
    torch.save(tensors, tmp_path / "own.pt")
    with pytest.raises(LoadError, match=message) as caught:
        open_model("default", tensors=str(tmp_path / "own.pt")).layers(1, "default", 16)
    assert caught.value._render_traceback_() == [str(caught.value)]


def test_layers_without_dy_or_tokens_are_named(file):
    save_file(named(a=layer(), b=layer(dy=None), c=layer(3), d=layer(w=torch.zeros(6, 8))) | {"step": IDS}, file)
    studied = open_model("default", tensors=str(file))
    assert [each.name for each in studied.layers(0, "default", 16)] == ["a"]
    assert [notice.rpartition(": ")[2] for notice in studied.notices] == ["d.", "step.", "b.", "c."]
    assert list(map(has_gradient, studied.layers(0, "default", 16, need_gradients=False))) == [True, False]


@pytest.fixture
def run(monkeypatch):
    """Runs a notebook in this process, without drawing. Returns its tables, and all that it says."""
    records = []
    monkeypatch.setattr(report, "display", lambda *_, metadata, **__: records.append(metadata["fewbits"]))
    monkeypatch.setattr(report, "_png", lambda _: "")
    monkeypatch.setattr(plots, "panels", lambda *_, **__: Figure())
    small = {"size": 64, "repeats": 2, "layers": 3, "tokens": 32, "draws": 2, "rows": 4, "depths": [256]}

    def run(number, **values):
        records.clear()
        (path,), namespace = ROOT.glob(f"notebooks/{number}_*.ipynb"), {}
        for cell in nbformat.read(path, as_version=4).cells:
            if cell.cell_type == "code" and "live" not in (tags := cell.metadata.get("tags", [])):
                exec(cell.source, namespace)
                if "parameters" in tags:
                    namespace |= {name: value for name, value in (small | values).items() if name in namespace}
        tables = {each["name"]: each["csv"] for each in records if "csv" in each and each["name"] != "provenance"}
        return tables, " ".join(each.get(part, "") for each in records for part in ("text", "alt", "answer"))

    return run


@pytest.mark.parametrize(("number", "kind"), [("02", "llama"), ("03", "mixtral"), ("03", "gpt2")])
def test_a_captured_step_gives_the_tables_of_the_live_model(tmp_path, file, run, number, kind):
    network, ids = save_model(tmp_path / "model", kind), IDS[0, :32]
    with fb.capture(network, file):
        nn.functional.cross_entropy(network(ids[None]).logits[0, :-1], ids[1:], reduction="sum").backward()
        torch.optim.AdamW(network.parameters()).step()
    live = run(number, model=str(tmp_path / "model"), text=" ".join(PASSAGE.split()[:32]))[0]
    from_file = run(number, tensors=str(file))[0]
    assert live == from_file
    assert any("\nreal," in table for table in live.values())


def test_one_layer_without_dy_gets_an_answer_that_says_what_was_made_up(file, run):
    save_file({"x": torch.randn(32, 64), "w": torch.randn(48, 64)}, file)
    said = run("03", tensors=str(file))[1]
    assert "on 1 layer of own.safetensors (with Gaussian dY)" in said
    assert "requantizing with nearest rounding" in said
    also = run("04", tensors=str(file))[1]
    assert "has no dy" in also and "(with Gaussian dY)" in also
    assert "unknown" not in said + also
