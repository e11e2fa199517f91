"""Loading a causal language model in any process, and turning text into its tokens."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from ...files.hashes import file_hashes
from ...files.hub import check_token_count, load_model, locate, without_logs
from ...files.weights import weight_files
from ...models.convert import revert
from ...ops.cast import derive_seed
from ..synthetic import generator

CHARACTERS_READ = 2**19  # of a text, unless more tokens are wanted than these could give
CHARACTERS_A_TOKEN = 16  # more than any tokenizer needs, on average
_CONFIG_AND_TOKENIZER = (".json", ".txt", ".model", ".tiktoken")


def _digest(folder: Path) -> str:
    """Of the names and contents of all files that decide what the model computes from a text."""
    settings = [file for file in folder.iterdir() if file.suffix.lower() in _CONFIG_AND_TOKENIZER and file.is_file()]
    hashes = file_hashes([*settings, *weight_files(folder)])
    return hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest()


def _loader_versions() -> str:
    return " ".join(f"{package} {version(package)}" for package in ("transformers", "tokenizers"))


def _random_llama(digest: str) -> Any:
    """The stand-in for a model that runs: frozen, with a token for each byte."""
    with without_logs(), torch.random.fork_rng(devices=[]):
        import transformers

        torch.manual_seed(derive_seed(digest))
        sizes = {"hidden_size": 128, "intermediate_size": 320, "num_hidden_layers": 3, "num_attention_heads": 4}
        config = transformers.LlamaConfig(vocab_size=256, initializer_range=0.08, **sizes)
        return transformers.LlamaForCausalLM(config).eval().requires_grad_(False)


def _byte_tokenizer(text: str, **_: Any) -> dict[str, list[int]]:
    """Called as a real tokenizer is."""
    return {"input_ids": list(text.encode())}


@dataclass(frozen=True)
class Source:
    """Enough for any process to load a model, and for a job's key to tell it from every other."""

    name: str | None  # None for the stand-in
    digest: str  # of the weights, the config and the tokenizer
    loader: str = field(default_factory=_loader_versions)  # the model's code is transformers'

    @classmethod
    def of_stand_in(cls, seed: int) -> "Source":
        return cls(None, f"stand-in {seed}")

    @classmethod
    def of_folder(cls, name: str, folder: Path) -> "Source":
        """`name` is the path or the Hugging Face name that led to `folder`."""
        return cls(name, _digest(folder))

    def load(self) -> tuple[Any, Any]:
        """The network, frozen and in FP32, and its tokenizer."""
        if self.loader != _loader_versions():
            raise RuntimeError(f"A worker has {_loader_versions()}. Install {self.loader} on every machine.")
        if self.name is None:
            return _random_llama(self.digest), _byte_tokenizer
        folder = locate(self.name)
        if _digest(folder) != self.digest:
            raise RuntimeError(
                "Other weights, another config or another tokenizer are now under the model's name. "
                "Give every machine the same files, and leave them alone during a run."
            )
        return load_model(folder)


def load(source: Source) -> tuple[Any, Callable[[str], list[int]]]:
    """The network, and a function that turns text into its tokens, with no special ones."""
    network, tokenizer = source.load()
    return network, lambda text: tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


_resident = lru_cache(maxsize=1)(load)


def resident_network(source: Source) -> Any:
    """A worker's copy, kept between jobs, without the last job's recipe."""
    network, _ = _resident(source)
    return revert(network)


def resident_tokenizer(source: Source) -> Callable[[str], list[int]]:
    _, tokenize = _resident(source)
    return tokenize


def longest_context(network: Any, wanted: int) -> int:
    """`wanted` tokens, or as many as the model has positions for."""
    return min(wanted, getattr(network.config, "max_position_embeddings", wanted))


def sample_sequences(
    tokenize: Callable[[str], list[int]], text: str, tokens: int, context: int, seed: int
) -> torch.Tensor:
    """`[sequences, context]`: separate stretches of `text`, drawn at random. A short text gives at least two."""
    ids = torch.tensor(tokenize(text[: max(CHARACTERS_READ, CHARACTERS_A_TOKEN * tokens)]), dtype=torch.int64)
    check_token_count(ids)
    context = min(context, len(ids) // 2, tokens // 2)
    stretches = ids[: len(ids) // context * context].view(-1, context)
    order = torch.randperm(len(stretches), generator=generator("sequences", seed))
    return stretches[order[: tokens // context]]
