"""Keeps a live notebook from reporting on values that an earlier run left in the kernel.

"Run All Cells" sends each cell on its own. After an error the kernel drops the cells that have arrived, and runs those
that come later. So the kernel itself must remember the error.
"""

import ast
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from typing import Any

from IPython.core.error import InputRejected
from IPython.core.getipython import get_ipython

from .refusal import INJECTED, ParameterError, names_set, refuse_strangers, sets_most

REFUSED = "mend the error above, and run again from the parameters cell."  # which gave the reason, once


class HeldBackError(ParameterError, InputRejected):
    """A cell, or its output, that would rest on a refusal or on a cell that failed."""

    def _render_traceback_(self) -> list[str]:
        return [f"Held back: {self}"]


@dataclass(frozen=True)
class _Cell:
    id: str | None
    sets: set[str]
    is_parameters: bool


def _calls_check(cell: ast.AST) -> bool:
    called = (ast.unparse(node.func) for node in ast.walk(cell) if isinstance(node, ast.Call))
    return any(name.rpartition(".")[2] == "check" for name in called)


class Guard:
    """Watches the cells of one kernel, from its first check of the parameters."""

    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.cell = _Cell(None, set(), False)  # the one that is running
        self.parameters: set[str] = set()
        self.listed: set[str] = set()  # those that the parameters cell has been seen to set
        self.dropped: set[str] = set()  # those that it then left out
        self.unread = ""  # why the parameters cell failed
        self.left_over: set[str] = set()  # names that no cell has set since the last check
        self.is_refused = False
        self.is_edited = False  # a parameter was set since the refusal
        self.failure = ""
        self.failed_cell = self.cell

    def watch(self, parameters: Collection[str]) -> None:
        self.parameters = set(parameters)
        if self not in self.shell.ast_transformers:
            cells = [source for source in self.shell.user_ns["In"] if not source.startswith(INJECTED)]
            self.listed = max((self.parameters.intersection(names_set(source)) for source in cells), key=len)
            self.shell.events.register("pre_run_cell", self.before_cell)
            self.shell.events.register("post_run_cell", self.after_cell)
            self.shell.ast_transformers.append(self)

    def refuse_old_values(self) -> None:
        """Refuse if a parameter holds anything but what the parameters cell now says."""
        if self.unread:
            raise ParameterError(f"The parameters cell failed ({self.unread}).")
        refuse_strangers(self.shell.user_ns["In"], sorted(self.parameters))
        if self.dropped:
            raise ParameterError(
                f"The parameters cell no longer sets {', '.join(sorted(self.dropped))}, which would keep an old value. "
                "A parameter cannot be renamed or left out."
            )

    def start_over(self) -> None:
        """The parameters have passed their check."""
        self.is_refused = False
        self.failure = ""
        self.left_over = set(self.shell.user_ns) - self.parameters

    def before_cell(self, info: Any) -> None:
        names = set(names_set(info.raw_cell))
        request = getattr(self.shell, "parent_header", None) or {}
        is_tagged = "parameters" in request.get("metadata", {}).get("tags", [])  # JupyterLab sends the tags
        looks_the_part = sets_most(names, self.parameters) and len(names) >= len(self.listed)
        self.cell = _Cell(info.cell_id, names, is_tagged or looks_the_part)
        is_same_cell = self.cell.id == self.failed_cell.id if self.cell.id else names >= self.failed_cell.sets
        if is_same_cell:
            self.failure = ""

    def visit(self, code: ast.AST) -> ast.AST:
        """IPython asks this before it runs a cell. One that reads refused parameters does not start."""
        if self.is_refused and not (self.is_edited or self.cell.is_parameters or _calls_check(code)):
            names = [node for node in ast.walk(code) if isinstance(node, ast.Name)]
            if any(name.id in self.parameters and isinstance(name.ctx, ast.Load) for name in names):
                raise HeldBackError(REFUSED)
        return code

    def after_cell(self, result: Any) -> None:
        error = result and (result.error_before_exec or result.error_in_exec)
        if error is None:
            self._note_success()
        elif not isinstance(error, HeldBackError):
            self._note_error(error)

    def _note_success(self) -> None:
        self.left_over -= self.cell.sets
        self.is_edited |= not self.parameters.isdisjoint(self.cell.sets)
        if self.cell.is_parameters:
            self.unread = ""
            self.listed |= self.cell.sets & self.parameters
            self.dropped = self.listed & self.parameters
        self.dropped -= self.cell.sets

    def _note_error(self, error: BaseException) -> None:
        kind = type(error).__name__
        stale = sorted(self.cell.sets & self.left_over)
        if self.cell.is_parameters:
            self.unread = kind
        if self.cell.is_parameters or isinstance(error, ParameterError):
            self.is_refused = True
            self.is_edited = False
        elif stale and not self.failure:
            self.failure = f"a cell failed ({kind}), so {stale[0]} may be left from an earlier run. Mend it and run it."
            self.failed_cell = self.cell


@cache
def guard_of(shell: Any) -> Guard:
    return Guard(shell)


def require_fresh_values() -> None:
    """Call this before showing a result. Outside a notebook that checks its parameters, it does nothing."""
    guard = guard_of(get_ipython())
    if guard.is_refused or guard.failure:
        raise HeldBackError(REFUSED if guard.is_refused else guard.failure)
