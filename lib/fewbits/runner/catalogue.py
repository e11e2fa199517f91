"""The notebooks of the suite, and the parameters that a run gives each."""

import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
import yaml

from ..base.names import unknown
from ..files.bundled import DATA, NOTEBOOKS
from ..files.text import read_text_file
from ..reporting.parameters import ParameterError, assigned_literals, refuse_thousands
from ..reporting.resources import index_layout


def _normal(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def _answers_to(stem: str, name: str) -> bool:
    number, _, words = stem.partition("_")
    spellings = (_normal(stem), _normal(words), number, number.lstrip("0"))
    return _normal(name).removesuffix(".ipynb") in filter(None, spellings)


class OrdinaryNotebookError(ParameterError):
    """A notebook that was not written for `fewbits run`."""


@dataclass(frozen=True)
class Notebook:
    path: Path
    question: str
    defaults: dict[str, Any]
    validation: str  # the source of the cell that checks the parameters
    is_benchmark: bool = False  # it needs an idle machine, so the default profile leaves it out

    @classmethod
    def read(cls, path: Path) -> "Notebook":
        try:
            cells = nbformat.reads(read_text_file(path), as_version=4).cells
        except (OSError, ValueError, AttributeError, AssertionError, nbformat.ValidationError):
            raise ParameterError(f"{path.name} is not a readable notebook. Save it again from JupyterLab.") from None
        tagged = {tag: cell.source for cell in cells for tag in cell.metadata.get("tags", [])}
        if not {"parameters", "validation"} <= tagged.keys():
            raise OrdinaryNotebookError(f"{path.name} needs a cell tagged 'parameters' and one tagged 'validation'.")
        title = cells[0].source.partition("\n")[0].lstrip("#").strip() if cells[0].cell_type == "markdown" else ""
        try:
            defaults = assigned_literals(tagged["parameters"])
        except (SyntaxError, ValueError):
            raise ParameterError(f"The parameters cell of {path.name} must hold plain lines like `seed = 0`.") from None
        return cls(path, title or path.stem, defaults, tagged["validation"], is_benchmark="benchmark" in tagged)

    @property
    def name(self) -> str:
        return self.path.stem

    def answers_to(self, name: str) -> bool:
        return _answers_to(self.name, name)

    def validate(self, values: dict[str, Any]) -> dict[str, Any]:
        """The clean values. The notebook's own validation cell decides, so the rules are written once."""
        namespace = self.defaults | values
        try:
            exec(self.validation, namespace)
        except ParameterError as error:
            raise ParameterError(f"{self.name}: {error}") from None
        except Exception as error:  # an edited copy's cell may raise anything
            raise ParameterError(f"The validation cell of {self.name} raised {error!r}. Mend the cell.") from None
        return {name: namespace[name] for name in values}


NotebookRun = tuple[Notebook, dict[str, Any]]  # a notebook, and the values that it is given


def all_notebooks(folder: Path = NOTEBOOKS, wanted: Sequence[str] = ()) -> list[Notebook]:
    """Those that can be run. Another is left out, with a word on stderr, unless it is needed.

    It is needed if it is `wanted`, or if it is broken and none is named.
    """
    suite = []
    refusals = {}
    for path in sorted(folder.glob("[!.]*.ipynb")):
        try:
            suite.append(Notebook.read(path))
        except ParameterError as error:
            refusals[path.stem] = error
    unmet = [name for name in wanted if not any(notebook.answers_to(name) for notebook in suite)]
    for stem, refusal in refusals.items():
        is_broken = not isinstance(refusal, OrdinaryNotebookError)
        if stem in wanted or any(_answers_to(stem, name) for name in unmet) or (is_broken and not wanted):
            raise refusal
        print(f"fewbits: left out: {refusal}", file=sys.stderr)
    if not suite:
        raise ParameterError(f"There is no notebook to run in {folder}. `fewbits copy DIR` puts ours there.")
    return suite


def usual_names(profile: str, suite: Sequence[Notebook]) -> list[str]:
    """What a profile runs when no notebook is named."""
    return [notebook.name for notebook in suite if profile != "default" or not notebook.is_benchmark]


def find(name: str, suite: Sequence[Notebook]) -> Notebook:
    found = [each for each in suite if each.name == name] or [each for each in suite if each.answers_to(name)]
    if not found:
        raise ParameterError(unknown("notebook", name, [each.name for each in suite]))
    if len(found) > 1:
        raise ParameterError(f"{name} could mean {' or '.join(each.name for each in found)}. Give the whole name.")
    return found[0]


class _TextLoader(yaml.BaseLoader):
    """Leaves every scalar as text for the rules to read: YAML would take `off` for false. A bare null is None."""

    def construct_scalar(self, node: yaml.ScalarNode) -> Any:
        is_null = not node.style and node.value.lower() in ("null", "~")
        return None if is_null else super().construct_scalar(node)

    def construct_sequence(self, node: yaml.SequenceNode, deep: bool = False) -> list[Any]:
        if node.flow_style and all(isinstance(item, yaml.ScalarNode) and not item.style for item in node.value):
            source = str(node.start_mark.buffer)
            refuse_thousands(source[node.start_mark.pointer : node.end_mark.pointer])
        return super().construct_sequence(node, deep)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        return unique((self.construct_object(key), self.construct_object(value, True)) for key, value in node.value)


def unique(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """The pairs as a dict, with each name in its usual spelling. A repeated name is refused."""
    values = {}
    for name, value in pairs:
        if _normal(str(name)) in values:
            raise ParameterError(f"{name} is given twice. Keep one.")
        values[_normal(str(name))] = value
    return values


def read_parameter_file(path: str | Path) -> dict[str, Any]:
    """YAML or JSON: `name: value` for every notebook that has it, or under a notebook's name for it alone."""
    try:
        source = read_text_file(path)
        # YAML forbids tabs, and would not take a no-break space for a space.
        source = re.sub(r"[\t\u00a0]", lambda blank: "  " if blank[0] == "\t" else " ", source)
        values = yaml.load(source, _TextLoader)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise ParameterError(f"Cannot read the parameters in {path}. {error}") from None
    if not isinstance(values, dict | None):
        raise ParameterError(f"{path} must hold lines like `seed: 1`.")
    return values or {}


def profiles() -> dict[str, Path]:
    return {path.stem: path for path in sorted((DATA / "profiles").glob("*.yaml"))}


def _refuse_unknown(names: Iterable[str], chosen: Sequence[Notebook]) -> None:
    known = sorted({name for notebook in chosen for name in notebook.defaults})
    for name in names:
        if name not in known:
            raise ParameterError(unknown("parameter", name, known))


def _with_sections(layer: dict[str, Any], suite: Sequence[Notebook]) -> dict[str, Any]:
    """Each section under its notebook's full name. One whose lines are all commented out is empty."""
    parameters = {name for notebook in suite for name in notebook.defaults}
    result: dict[str, Any] = {}
    for name, value in layer.items():
        is_empty = value in ("", None) and any(notebook.answers_to(name) for notebook in suite)
        if name not in parameters and (is_empty or isinstance(value, dict)):
            owner = find(name, suite)
            if owner.name in result:
                raise ParameterError(f"The section of {owner.name} is given twice, once as {name}. Merge the two.")
            result[owner.name] = value or {}
            _refuse_unknown(result[owner.name], [owner])
        else:
            result[name] = value
    return result


def _values_for(notebook: Notebook, layer: dict[str, Any]) -> dict[str, Any]:
    section = layer.get(notebook.name)
    if isinstance(section, dict) and notebook.name not in notebook.defaults:
        layer = layer | section
    values = {name: value for name, value in layer.items() if name in notebook.defaults}
    for name, value in values.items():
        if value is None:
            raise ParameterError(f"{name} is null. Give it a value, or leave it out to keep its default.")
    return values


def _answers_first(notebooks: Sequence[Notebook]) -> list[Notebook]:
    """Each dispute's first answer, then its others, then the rest, so that the index is of use early."""
    answering = [dispute["notebooks"] for dispute in index_layout()["disputes"].values()]
    firsts = {names[0] for names in answering}
    others = {name for names in answering for name in names}
    return sorted(notebooks, key=lambda notebook: (notebook.name not in firsts, notebook.name not in others))


def notebook_runs(
    names: Sequence[str],
    profile: dict[str, Any],
    overrides: Sequence[dict[str, Any]],
    suite: Sequence[Notebook],
) -> list[NotebookRun]:
    """Each chosen notebook with its validated parameters, in the order to run them. Later overrides win.

    An override's names are checked. The profile's are not, since it serves any folder of notebooks.
    """
    wanted = [find(name, suite) for name in names]
    chosen = _answers_first([notebook for notebook in suite if notebook in wanted or not wanted])
    layers = [_with_sections(layer, suite) for layer in overrides]
    for layer in layers:
        _refuse_unknown([name for name, value in layer.items() if not isinstance(value, dict)], chosen)
    runs = []
    for notebook in chosen:
        values: dict[str, Any] = {}
        for layer in (profile, *layers):
            values |= _values_for(notebook, layer)
        runs.append((notebook, notebook.validate(values)))
    return runs


def swept_runs(
    parameter: str,
    values: Sequence[str],
    names: Sequence[str],
    profile: dict[str, Any],
    overrides: Sequence[dict[str, Any]],
    suite: Sequence[Notebook],
) -> dict[str, list[NotebookRun]]:
    """For each distinct value, the `notebook_runs` of the chosen notebooks that have the parameter."""
    by_value: dict[str, list[NotebookRun]] = {}
    for value in values:
        runs = notebook_runs(names, profile, [*overrides, {parameter: value}], suite)
        runs = [(notebook, settings) for notebook, settings in runs if parameter in notebook.defaults]
        if runs not in by_value.values():
            by_value[value.strip()] = runs
    return by_value
