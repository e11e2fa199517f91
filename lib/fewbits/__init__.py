"""Low-precision arithmetic with the GPU's own bits, on a CPU. `__init__.pyi` lists the public names."""

import lazy_loader

# Each name is imported at its first use, so that the command line does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
