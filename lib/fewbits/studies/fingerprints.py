"""Digests that change whenever a computation's code or inputs do, and are the same in every process."""

import ast
import dataclasses
import dis
import hashlib
import io
import pickle
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch

from ..files.bundled import PACKAGE

_COMPUTE_NOTHING = ("reporting", "runner")
_INSTALLED = {"site-packages", "dist-packages"}
_BOOKKEEPING = {"__dict__", "__weakref__", "__slotnames__", "__firstlineno__", "__doc__", "_abc_impl"}


def _digest_of_files(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in sorted(files))).hexdigest()


@cache
def library_digest() -> str:
    """Of the source of every part of fewbits that can change a result."""
    files = PACKAGE.rglob("*.py")
    return _digest_of_files(file for file in files if file.relative_to(PACKAGE).parts[0] not in _COMPUTE_NOTHING)


def _imports_of(file: Path) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError:  # nothing can have imported it
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module


def _source_files(package: str) -> list[Path]:
    """Those of a top-level module or package of the user's own. An installed or absent one has none."""
    spec = None if package == "__main__" else find_spec(package)
    places = [Path(place) for place in spec.submodule_search_locations or [spec.origin or ""]] if spec else []
    own = [place for place in places if not _INSTALLED.intersection(place.parts)]
    return [file for place in own for file in (place.rglob("*.py") if place.is_dir() else [place])]


@cache
def _installed_versions() -> dict[str, list[str]]:
    from importlib.metadata import packages_distributions, version

    return {package: [version(name) for name in names] for package, names in packages_distributions().items()}


def _versions_of(modules: Iterable[str]) -> dict[str, Any]:
    """What stands for each module's code: its package's version, or its source and what that imports."""
    versions: dict[str, Any] = {"fewbits": library_digest(), "torch": str(torch.__version__)}
    waiting = list(modules)
    while waiting:
        package = waiting.pop().partition(".")[0]
        if package in versions or package in sys.stdlib_module_names:
            continue
        files = _source_files(package)
        versions[package] = _digest_of_files(files) if files else _installed_versions().get(package)
        waiting += [name for file in files if file.suffix == ".py" for name in _imports_of(file)]
    return dict(sorted(versions.items()))


def _is_importable(definition: type | FunctionType) -> bool:
    """Whether a worker finds it by name. Any other is sent whole."""
    found: Any = sys.modules.get(definition.__module__) if definition.__module__ != "__main__" else None
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is definition


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


class _Describer(pickle.Pickler):
    """Pickles without what differs between processes: addresses, file names, line numbers and the order of sets."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, protocol=5)
        self.modules: set[str] = set()

    def persistent_id(self, value: Any) -> Any:
        if type(value) is str:  # pickle tells equal strings apart by their addresses
            return value.encode(errors="surrogatepass")
        if isinstance(value, set | frozenset):
            return sorted(map(fingerprint, value))
        if isinstance(value, torch.Tensor):
            content = value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
            return [str(value.dtype), list(value.shape), value.requires_grad, hashlib.sha256(content.data).digest()]
        if isinstance(value, torch.Generator):
            return [value.get_state()]
        return None

    def _parts_of_function(self, function: FunctionType) -> list[Any]:
        names = {"LOAD_GLOBAL": set[str](), "LOAD_NAME": set[str](), "IMPORT_NAME": self.modules}
        for instruction in _instructions(function.__code__):
            if instruction.opname in names and instruction.argval:
                names[instruction.opname].add(instruction.argval)
        read = sorted((names["LOAD_GLOBAL"] | names["LOAD_NAME"]) & function.__globals__.keys())
        variables = {name: function.__globals__[name] for name in read}
        enclosed = [cell.cell_contents for cell in function.__closure__ or ()]
        return [function.__code__, function.__defaults__, function.__kwdefaults__, vars(function), variables, enclosed]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType) and _is_importable(value):
            self.modules.add(value.__module__)
            return NotImplemented
        parts: list[Any]
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            parts = [value.__name__]
        elif isinstance(value, CodeType):
            parts = [value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable]
        elif isinstance(value, FunctionType):
            parts = self._parts_of_function(value)
        elif isinstance(value, type):
            members = {name: member for name, member in vars(value).items() if name not in _BOOKKEEPING}
            parts = [value.__name__, value.__bases__, members]
        elif dataclasses.is_dataclass(value) and vars(type(value)).get("__module__", "").startswith("fewbits."):
            parts = [type(value), *(getattr(value, field.name) for field in dataclasses.fields(value))]  # no caches
        elif type(value) in cloudpickle.Pickler.dispatch_table:  # properties, methods, read-only dicts
            return cloudpickle.Pickler.dispatch_table[type(value)](value)
        else:
            return NotImplemented
        return list, (), None, iter(parts)  # the items come after the object is known, so they may refer to it


def fingerprint(value: Any) -> str:
    """A SHA-256 of `value`, and of all the code and variables that it reaches.

    A function or class from a cell or a script counts by its bytecode and by the variables that it reads. A module of
    the user's own counts by its source, fewbits too, and an installed package by its version. Files that the code
    opens, and the environment, do not count.
    """
    stream = io.BytesIO()
    describer = _Describer(stream)
    describer.dump(value)
    stream.write(repr(_versions_of(describer.modules)).encode())
    return hashlib.sha256(stream.getvalue()).hexdigest()
