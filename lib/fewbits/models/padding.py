"""Goes once attention_layers.py has its own `unseen`."""

from typing import Any

from torch.utils._python_dispatch import _disable_current_modes


def unseen() -> Any:
    """A context for work on the side. Selective checkpointing counts operations, and must not count these."""
    return _disable_current_modes()
