"""Finding and loading a model. No pickle is read and no remote code is run."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..models.survey import linear_layers
from .text import read_text_file

MAX_RUN_VALUES = 2 * 10**9  # 8 GB in float32
SEQUENCE_LENGTH = 256
MIN_TOKENS = 16


@dataclass(frozen=True)
class Layer:
    """A linear layer at work: `weight[N, K]`, `inputs[tokens, K]`, `output_gradient[tokens, N]`."""

    name: str
    weight: torch.Tensor
    inputs: torch.Tensor
    output_gradient: torch.Tensor


def locate(model: str) -> Path:
    """The local file or folder of a path, or of a Hugging Face `name` or `name@revision`, downloaded if need be."""
    path = Path(model).expanduser()
    if path.exists():
        return path
    name, at, revision = model.partition("@")
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) or model.lower().endswith((".safetensors", ".gguf")):
        raise FileNotFoundError("There is no such file or folder. Give one, or a Hugging Face name.")
    if at and not re.fullmatch(r"\w[\w.+-]*(/\w[\w.+-]*)*", revision):
        raise FileNotFoundError("After @ comes a branch, a tag or a commit of the model, like name@main.")
    return _download(name, revision)


def _advice(error: Exception, name: str, revision: str) -> str:
    from huggingface_hub import errors

    log_in = "log in with `hf auth login` or set HF_TOKEN"
    by_kind = {
        errors.GatedRepoError: f"It is gated: accept its terms at https://huggingface.co/{name}, then {log_in}.",
        errors.RevisionNotFoundError: f"It has no branch, tag or commit {revision!r}.",
        errors.RepositoryNotFoundError: f"Check the name, and if the model is private, {log_in}.",
    }
    for kind, advice in by_kind.items():
        if isinstance(error, kind) or isinstance(error.__cause__, kind):
            return advice
    return "Check the name and the network, or give a folder."


def _download(name: str, revision: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    patterns = ["*.safetensors", "*.json", "*.txt", "*.model"]
    try:
        with disable_progress_bars():
            folder = snapshot_download(
                name, revision=revision or None, allow_patterns=patterns, ignore_patterns=["*/*"]
            )
    except Exception as error:  # the client raises its own errors and those of its HTTP library
        refusal = f"It is not a local path, and Hugging Face did not give it ({type(error).__name__})."
        raise ConnectionError(f"{refusal} {_advice(error, name, revision)}") from error
    return Path(str(folder))


def _is_built_in(model_type: str | None) -> bool:
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    return model_type in CONFIG_MAPPING_NAMES


def why_not_runnable(location: Path, values: int) -> str | None:
    """What keeps a model of so many parameters from being run here, as a clause; None if nothing does."""
    if not (location / "config.json").is_file():
        return "it has no config.json" if location.is_dir() else "it is a bare weights file"
    try:
        config = json.loads(read_text_file(location / "config.json"))
        architectures = config.get("architectures") or []
    except (ValueError, AttributeError) as error:
        raise ValueError(f"config.json is not a JSON object ({error}). Fetch the model again.") from None
    if not any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in architectures):
        return "it is not a causal language model"
    if "auto_map" in config and not _is_built_in(config.get("model_type")):
        return "it needs its own code, which is never run"
    if not any((location / name).is_file() for name in ("tokenizer.json", "vocab.json", "tokenizer.model")):
        return "it has no tokenizer"
    if values > MAX_RUN_VALUES:
        return "it has over 2 billion parameters"
    return None


@contextmanager
def without_logs() -> Iterator[None]:
    """Packages probe optional ones as they load, and the warnings would put local paths into a report."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        yield
    finally:
        logging.disable(level)


def load_model(folder: Path) -> tuple[Any, Any]:
    """A causal language model in FP32, frozen, and its tokenizer."""
    with without_logs():
        import transformers

        transformers.logging.disable_progress_bar()
        options = {"trust_remote_code": False, "local_files_only": True}
        network, loading = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, use_safetensors=True, output_loading_info=True, **options
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
    if loading["missing_keys"]:
        raise ValueError(f"The model's files lack {min(loading['missing_keys'])}. Fetch it again.")
    return network.eval().requires_grad_(False), tokenizer


def block_linears(network: Any) -> dict[str, Any]:
    """The layers that `convert` reaches, but for the output head. Within `separate_experts`, the experts' too."""
    head = network.get_output_embeddings()
    return {name: module for name, module in linear_layers(network).items() if module is not head}


def check_token_count(ids: torch.Tensor) -> None:
    if len(ids) < MIN_TOKENS:
        raise ValueError(f"The text has {len(ids)} tokens. Give one with at least {MIN_TOKENS}.")
