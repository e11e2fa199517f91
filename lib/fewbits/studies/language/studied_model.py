"""The model that a notebook studies: a real one, a file of its tensors, or a synthetic stand-in."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from ...files.captured import Captured, StoredLayer, looks_captured, read_captured
from ...files.captured_attention import Attention
from ...files.hashes import file_hashes
from ...files.hub import MIN_TOKENS, Layer, locate, why_not_runnable
from ...files.kinds import ARCHIVE, OLD_TORCH, kind_of_file
from ...files.safetensors_file import read_headers
from ...files.stored import Deferred, StoredTensor
from ...files.text import read_text
from ...files.weights import natural_order, read_weight, take_inventory, weight_files
from ..synthetic import draw, draw_weight
from .language_model import Source
from .tracing import trace_attention, trace_linears

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
STAND_IN_LAYERS = 8
STAND_IN_SIZE = 256

T = TypeVar("T")
AnyLayer = Layer | StoredLayer
AnyLayerT = TypeVar("AnyLayerT", bound=AnyLayer)


class LoadError(ValueError):
    """A model, a text or a file of tensors that cannot be used."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback."""
        return [str(self)]


@contextmanager
def _loading(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise LoadError(f"Cannot load {what}. {error}") from error


def evenly_spaced(items: Sequence[T], count: int) -> list[T]:
    """`count` of the items, from the first to the last; all of them if `count` is 0."""
    if not 0 < count < len(items):
        return list(items)
    return [items[round(index * (len(items) - 1) / max(count - 1, 1))] for index in range(count)]


def gaussian_layer(name: str, weight: torch.Tensor, tokens: int, seed: int) -> Layer:
    """`weight`, with Gaussian inputs and output gradient."""
    inputs = draw("Gaussian", (tokens, weight.shape[1]), seed, name, "inputs")
    return Layer(name, weight, inputs, draw("Gaussian", (tokens, weight.shape[0]), seed, name, "gradient"))


def _with_gaussian_gradient(layer: StoredLayer, seed: int) -> StoredLayer:
    shape = len(layer.inputs), layer.parts["w"].shape[0]
    load = partial(draw, "Gaussian", shape, seed, layer.name, "gradient")
    gradient = Deferred(f"{layer.name}.dy", "Gaussian", shape, 0, load)
    return replace(layer, parts=layer.parts | {"dy": gradient})


def has_gradient(layer: AnyLayer) -> bool:
    return isinstance(layer, Layer) or "dy" in layer.parts


def _some(names: Sequence[str]) -> str:
    first = ", ".join(names[:3])
    return f"{first} and {len(names) - 3} more" if len(names) > 3 else first


@dataclass
class StudiedModel:
    """Where layers come from. `notices` gathers what a reader must be told, `hashes` what was read."""

    name: str
    seed: int
    location: Path | None = None
    stored: list[StoredTensor] = field(default_factory=list)
    values: int = 0
    notices: list[str] = field(default_factory=list)
    hashes: dict[str, str] = field(default_factory=dict)
    traced: bool = False
    origin: str | None = None  # the name or path that was opened
    captured: Captured | None = None
    made_up: str | None = None  # what is Gaussian in the result of `layers`, beside real weights

    @property
    def label(self) -> str:
        """What figures and tables call the weights."""
        return "real" if self.location or self.captured else "stand-in"

    @property
    def operand_label(self) -> str:
        """What they call the result of `layers`."""
        return "real-weight" if self.label == "real" and not self.traced else self.label

    def describe(self, count: int) -> str:
        """For a figure's note, such as "14 layers of gpt2"."""
        caveat = f" (with Gaussian {self.made_up})" if self.made_up else ""
        noun = "layer" if count == 1 else "layers"
        return f"{count:,} {noun} of {self.name}{caveat}"

    def source(self) -> Source:
        """What any process needs to load the model and run it. An error if it cannot be run."""
        if self.location is None:
            return Source.of_stand_in(self.seed)
        if obstacle := why_not_runnable(self.location, self.values):
            raise LoadError(f"{self.name} cannot be run, because {obstacle}. Give a causal language model's folder.")
        return Source.of_folder(self.origin or str(self.location), self.location)

    def weights(self, count: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
        """The names and `[out, in]` weights of `count` evenly spaced linear layers and experts, or of all."""
        if self.captured:
            by_name = sorted(self._linear(self.captured), key=lambda layer: natural_order(f"{layer.name}.weight"))
            yield from ((layer.name, layer.weight) for layer in evenly_spaced(by_name, count))
        elif self.location:
            yield from ((stored.name, read_weight(stored)) for stored in evenly_spaced(self.stored, count))
        else:
            for index in evenly_spaced(range(STAND_IN_LAYERS), count):
                yield f"stand-in.{index}", draw_weight("heavy-tailed", STAND_IN_SIZE, "stand-in", self.seed, index)

    def layers(
        self,
        count: int,
        text: str,
        tokens: int,
        need_gradients: bool = True,
        later_half: bool = False,
        thin: Callable[[AnyLayer], AnyLayer] = lambda layer: layer,
    ) -> Sequence[AnyLayer]:
        """Layers with their inputs and output gradients: a file's, or on `text` if the model runs, or Gaussian.

        Args:
            count: How many, evenly spaced.
            text: As `read_text` takes it.
            tokens: The most rows of each. For a file, 0 is all.
            need_gradients: Without it, a file's layer may have none: ask `has_gradient`.
            later_half: Of a model that runs, choose among these layers only, which halves the backward pass.
            thin: Cuts a layer down to the channels to keep. It may be given the tokens a few at a time.
        """
        if self.captured:
            linear = self._linear(self.captured)
            if text.lower() != "default":
                self.notices.append(f"The layers come from {self.name}, so the parameter `text` is not used.")
            with _loading(f"the tensors {self.name!r}"):
                return list(map(thin, self._stored_layers(linear, count, tokens, need_gradients)))
        content = self._read(text)

        def choose(names: list[str]) -> list[str]:
            return evenly_spaced(names[len(names) // 2 :] if later_half else names, count)

        with _loading(f"the model {self.name!r}"):
            obstacle = why_not_runnable(self.location, self.values) if self.location else None
            if self.location and not obstacle:
                self.traced = True
                return self._usable(trace_linears(self.source(), content, tokens, choose, thin), tokens, "The text")
        if obstacle:
            self.made_up = "activations"
            self.notices.append(
                f"{self.name} cannot be run, because {obstacle}. Its weights are real, but its activations "
                "and gradients here are synthetic (Gaussian), and the text is not used."
            )
        return [thin(gaussian_layer(name, weight, tokens, self.seed)) for name, weight in self.weights(count)]

    def attention(self, count: int, tokens: int | None = None) -> Iterator[Attention]:
        """The q, k and v of `count` evenly spaced layers in the file, or of all."""
        with _loading(f"attention from {self.name!r}"):
            if not (self.captured and self.captured.attention):
                raise ValueError("It holds no q, k and v. Capture them with attention=True.")
            yield from (stored.read(tokens) for stored in evenly_spaced(self.captured.attention, count))

    def attention_on(self, count: int, text: str, tokens: int) -> list[Attention]:
        """The q, k and v of `count` evenly spaced layers, or of all, as the model reads the start of `text` at once."""
        content = self._read(text)
        source = self.source()
        with _loading(f"attention from {self.name!r}"):
            layers = trace_attention(source, content, tokens, lambda names: evenly_spaced(names, count))
        if (read := layers[0].q.shape[2]) < tokens:
            self.notices.append(f"The text and the model's context allow {read:,} of the {tokens:,} tokens asked for.")
        return layers

    def _read(self, text: str) -> str:
        with _loading("the text"):
            content = read_text(text)[1]
        self.hashes["text"] = hashlib.sha256(content.encode()).hexdigest()
        return content

    def _linear(self, captured: Captured) -> list[StoredLayer]:
        if not captured.layers:
            raise LoadError(f"{self.name} holds attention only. This notebook needs a linear layer's x and w.")
        return captured.layers

    def _stored_layers(self, layers: list[StoredLayer], count: int, tokens: int, need: bool) -> list[StoredLayer]:
        layers = [replace(layer, tokens=tokens or None) for layer in layers]
        without = [layer.name for layer in layers if not has_gradient(layer)]
        self.traced = not need or len(without) < len(layers)
        if not self.traced:
            self.made_up = "dY"
            self.notices.append(
                f"{self.name} has no dy, so the output gradients here are synthetic (Gaussian). Real ones have "
                "outliers, and may give other errors: capture a step with its backward pass."
            )
            layers = [_with_gaussian_gradient(layer, self.seed) for layer in evenly_spaced(layers, count)]
        elif without and need:
            self.notices.append(f"Left out, because they have no dy: {_some(without)}.")
            layers = list(filter(has_gradient, layers))
        elif without:
            self.notices.append(f"There is no dy for {_some(without)}, so only the forward pass is measured there.")
        return self._usable(evenly_spaced(layers, count), tokens, self.name)

    def _usable(self, layers: Sequence[AnyLayerT], tokens: int, giver: str) -> list[AnyLayerT]:
        """Without those on which a relative error would mean nothing, as on an expert that hardly any token chose."""

        def rows(layer: AnyLayer) -> int:
            operands = [layer.inputs, layer.weight]
            if has_gradient(layer):
                operands.append(layer.output_gradient)
            return len(layer.inputs) if all(each.any() for each in operands) else 0

        counts = {layer.name: rows(layer) for layer in layers}
        most = max(counts.values(), default=0)
        if not most:
            raise ValueError("In every chosen layer x, w or dy is all zero. Take more layers or tokens.")
        if most < tokens:
            self.notices.append(f"{giver} gave {most} tokens, fewer than the {tokens} asked for.")
        least = min(most, MIN_TOKENS)
        if idle := [name for name, count in counts.items() if count < least]:
            self.notices.append(f"Left out, for under {least} tokens or an all-zero x, w or dy: {_some(idle)}.")
        return [layer for layer in layers if counts[layer.name] >= least]


def _stand_in(seed: int, reason: str) -> StudiedModel:
    notice = f"{reason} Synthetic tensors stand in for a real model in this report."
    return StudiedModel("the synthetic stand-in", seed, notices=[notice])


def _open_files(name: str, location: Path, seed: int) -> StudiedModel:
    files = weight_files(location)
    if any(kind_of_file(file) in (ARCHIVE, OLD_TORCH) for file in files):
        raise ValueError("A model is read from safetensors only. If this holds layers' x and w, give it as `tensors`.")
    tensors = read_headers(files)[0]
    if looks_captured(tensors):
        raise ValueError("It holds captured tensors, not a model's weights. Give it as `tensors`.")
    inventory = take_inventory(tensors)
    studied = StudiedModel(name, seed, location, values=inventory.values)
    for stored in inventory.weights:
        weight = read_weight(stored)
        if not weight.isfinite().all():
            raise ValueError(f"{stored.name} holds NaN or infinity. Give a model with finite weights.")
        if weight.any():
            studied.stored.append(stored)
    if not studied.stored:
        raise ValueError("It has no nonzero matrix besides embeddings. Give a model with linear layers.")
    zero = len(inventory.weights) - len(studied.stored)
    stacked = inventory.stacks_left_out
    if zero or stacked:
        studied.notices.append(f"Left out of {name}: {zero} all-zero matrices and {stacked} tensors of three axes.")
    studied.hashes |= {f"{name}: {file}": digest for file, digest in file_hashes(files).items()}
    return studied


def _open_tensors(path: str, seed: int, layout: str | None) -> StudiedModel:
    captured = read_captured(path, layout)
    zero = [layer.name for layer in captured.layers if not layer.weight.any()]
    captured = replace(captured, layers=[layer for layer in captured.layers if layer.name not in zero])
    if not (captured.layers or captured.attention):
        raise ValueError("Every w in it is all zero.")
    studied = StudiedModel(captured.file.name, seed, hashes=file_hashes([captured.file]), captured=captured)
    studied.notices.extend(captured.notices)
    for what, names in {"for an all-zero w": zero, "as no layer's x, w, dy, q, k or v": captured.unused}.items():
        if names:
            studied.notices.append(f"Left out of {studied.name}, {what}: {_some(names)}.")
    if len(captured.layers) == 1:
        studied.notices.append("One layer gives no interval: these numbers describe that layer alone.")
    return studied


def open_model(model: str, seed: int = 0, tensors: str = "none", layout: str | None = None) -> StudiedModel:
    """Open the model that a notebook studies.

    Args:
        model: A Hugging Face name, a folder, a safetensors file, `synthetic` or `default`. Only `default` falls back
            to the stand-in when it cannot be fetched.
        seed: Of all that is synthetic.
        tensors: A file of layers' tensors, as `capture` writes, to be used in place of `model`; or `none`.
        layout: The order of the axes of that file's q, k and v, as for `read_captured`.
    """
    if tensors.lower() != "none":
        with _loading(f"the tensors {tensors!r}"):
            studied = _open_tensors(tensors, seed, layout)
        if model.lower() not in ("default", "synthetic"):
            studied.notices.append(f"The layers come from {studied.name}, not from the parameter `model`.")
        return studied
    if str(layout).lower() not in ("none", "auto"):
        raise LoadError(f"The layout {layout!r} is for the q, k and v of a file. Give `tensors`, or leave it unset.")
    if model.lower() == "synthetic":
        return _stand_in(seed, "No model was asked for.")
    is_default = model.lower() == "default"
    model = DEFAULT_MODEL if is_default else model
    with _loading(f"the model {model!r}"):
        try:
            location = locate(model)
            # Reports are passed around, so they name a local model without its folders.
            name = Path(model).expanduser().resolve().name if Path(model).expanduser().exists() else model
            return replace(_open_files(name, location, seed), origin=model)
        except OSError:
            if not is_default:
                raise
    return _stand_in(seed, f"The default model, {DEFAULT_MODEL}, could not be fetched.")
