"""What is seen of a running model's layers, against autograd."""

import pytest
import torch

from fewbits.files.hub import Layer, load_model
from fewbits.studies.language.studied_model import open_model
from tiny_models import save_model

TEXT = " ".join("abc"[index * index % 7 % 3] for index in range(1400))


def first_channels(layer):
    return Layer(layer.name, layer.weight[:5, :7], layer.inputs[:, :7], layer.output_gradient[:, :5])


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_thinned_layers_multiply_to_autograds_weight_gradient(tmp_path, kind):
    save_model(tmp_path, kind)
    layers = open_model(str(tmp_path)).layers(0, TEXT, 600, later_half=True, thin=first_channels)
    network, tokenizer = load_model(tmp_path)
    network.requires_grad_()
    for ids in torch.tensor(tokenizer(TEXT).input_ids[:600]).split(256):
        torch.nn.functional.cross_entropy(network(ids[None]).logits[0, :-1], ids[1:], reduction="sum").backward()
    assert len(layers) == {"llama": 7, "gpt2": 4}[kind]
    for layer in layers:
        assert ".1." in layer.name
        gradient = network.get_submodule(layer.name).weight.grad
        expected = (gradient.T if kind == "gpt2" else gradient)[:5, :7]
        assert (layer.output_gradient.T @ layer.inputs - expected).norm() < 1e-3 * expected.norm()


def test_a_short_text_is_not_repeated_to_fill_the_batch(tmp_path):
    save_model(tmp_path, "mixtral")
    studied = open_model(str(tmp_path))
    layers = studied.layers(0, TEXT, 4096, later_half=True)
    assert {len(layer.inputs) for layer in layers} == {1400}
    assert "1400 tokens, fewer than the 4096" in studied.notices[0]
    assert any("experts" in layer.name for layer in layers)
