"""The error of a bad request, and the slips that it is raised for in the cells that a kernel has run."""

import ast
import difflib
import re
import symtable
from collections.abc import Collection, Sequence

from ..base.names import unknown

INJECTED = "# Parameters\n"  # how papermill starts its cell


class ParameterError(ValueError):
    """A request that is refused before anything runs."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback."""
        return [f"Refused: {self}"]


def names_set(source: str, unread: bool = False) -> list[str]:
    """The global names that a cell assigns or defines; if `unread`, only those that it does not use itself."""
    try:
        symbols = symtable.symtable(source, "cell", "exec").get_symbols()
    except (SyntaxError, ValueError):
        return re.findall(r"^(\w+) *=", source, re.MULTILINE)
    return [each.get_name() for each in symbols if each.is_assigned() and not (unread and each.is_referenced())]


def sets_most(assigned: Collection[str], known: Collection[str]) -> bool:
    """Whether a cell sets most of the parameters, as the parameters cell does."""
    return len(set(known).intersection(assigned)) > len(known) / 2


def _refuse_misspelt(names: Sequence[str], candidates: Collection[str], likeness: float) -> None:
    for name in names:
        for meant in difflib.get_close_matches(name.lower(), candidates, 1, likeness):
            raise ParameterError(
                f"{name!r} is not a parameter: write {meant!r}, and run again from the parameters cell."
            )


def _settings(source: str) -> list[str]:
    """The names, other than constants, to which a cell gives plain values."""
    try:
        statements = [each for each in ast.parse(source).body if isinstance(each, ast.Assign)]
    except SyntaxError:
        return []
    plain = [each for each in statements if not any(isinstance(node, ast.Name) for node in ast.walk(each.value))]
    return [name.id for each in plain for name in each.targets if isinstance(name, ast.Name) and not name.id.isupper()]


def refuse_strangers(history: Sequence[str], known: Collection[str]) -> None:
    """Refuse a name that is set like a parameter and is none.

    This reads IPython's history back to the parameters cell, since the namespace would still hold a corrected slip.
    """
    unset = set(known)  # by any cell after the one in hand
    for cell in reversed(history[:-1]):  # the last is the check itself
        assigned = names_set(cell)
        strangers = [name for name in names_set(cell, unread=True) if name not in known]
        if cell.startswith(INJECTED):  # papermill only warns of an unknown name
            if strangers:
                raise ParameterError(unknown("parameter", strangers[0], known))
        elif sets_most(assigned, known):
            _refuse_misspelt(strangers, unset.difference(assigned), 0.4)
            if strangers:
                raise ParameterError(
                    f"{unknown('parameter', strangers[0], known)} To add one, give it a rule in the cell that checks "
                    "them. Set any other name in a later cell."
                )
            return
        else:
            _refuse_misspelt([name for name in _settings(cell) if name not in known], unset, 0.75)
            unset.difference_update(assigned)
