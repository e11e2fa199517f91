"""Opening pickles of releases whose modules had other names. As with any pickle, open only files that you trust."""

import pickle
from typing import IO, Any

_MODULES = {
    "fewbits.accumulators": "fewbits.specs.accumulators",
    "fewbits.attention_layers": "fewbits.models.attention_layers",
    "fewbits.attention_recipes": "fewbits.specs.attention_recipes",
    "fewbits.blocks": "fewbits.ops.quantize",
    "fewbits.experts": "fewbits.models.experts",
    "fewbits.formats": "fewbits.specs.formats",
    "fewbits.gemm_kernels": "fewbits.specs.kernels",
    "fewbits.kernels.rounding": "fewbits.specs.formats",
    "fewbits.layers": "fewbits.models.quantized_forward",
    "fewbits.recipes": "fewbits.specs.recipes",
    "fewbits.schemes": "fewbits.specs.schemes",
}


class Unpickler(pickle.Unpickler):
    """Looks each class up under its module's present name."""

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(_MODULES.get(module, module), name)


def load(file: IO[bytes], **options: Any) -> Any:
    """`pickle.load`, for a pickle of any release.

    For a file of `torch.save`, use `torch.load(path, pickle_module=fewbits.migrate, weights_only=False)`.

    Args:
        file: Open for reading, in binary.
        **options: As for `pickle.load`.

    Returns:
        What was stored.
    """
    return Unpickler(file, **options).load()
