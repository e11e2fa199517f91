"""Running notebooks with papermill, and putting their reports in place whole."""

import logging
import os
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager

from ..files.text import read_text_file
from . import folders
from .catalogue import Notebook
from .index import index_page, linked_pages
from .pages import write_report

MAX_SOCKET_FOLDER = 80  # a socket's whole path may have about 100 characters
# One collection at exit closes the notebook's files. Python's further ones, over torch's modules, would take a second.
_KERNEL = """import atexit, gc
atexit.register(lambda: (gc.collect(), gc.freeze()))
from ipykernel.kernelapp import launch_new_instance
launch_new_instance()"""


class _ThisInterpreter(AsyncKernelManager):
    """Ignores installed kernel specs, which may name any other Python."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # Private sockets where possible: other users of a machine can listen to a kernel's TCP ports.
        self._sockets = tempfile.TemporaryDirectory()
        if os.name == "posix" and len(self._sockets.name) < MAX_SOCKET_FOLDER:
            self.transport = "ipc"
            self.ip = f"{self._sockets.name}/kernel"

    @property
    def kernel_spec(self) -> KernelSpec:
        # An interrupted kernel would log a traceback for the reply that it can no longer send.
        command = [sys.executable, "-P", "-c", _KERNEL, "--log-level=CRITICAL", "-f", "{connection_file}"]
        return KernelSpec(argv=command, language="python")


def _execute(notebook: Notebook, values: dict[str, Any], output: Path) -> tuple[nbformat.NotebookNode, str | None]:
    """The notebook as far as it ran, and what stopped it."""
    error = None
    logging.getLogger("papermill").setLevel(logging.ERROR)
    clean = output.with_name("source.ipynb")  # papermill reads no byte-order mark
    clean.write_text(read_text_file(notebook.path), encoding="utf-8")
    # papermill fills in braces in its paths.
    source, target = (str(path.resolve()).replace("{", "{{").replace("}", "}}") for path in (clean, output))
    try:
        papermill.execute_notebook(
            source,
            target,
            values,
            kernel_name="python3",
            language="python",
            progress_bar={"desc": notebook.name},
            kernel_manager_class=_ThisInterpreter,
        )
    except papermill.PapermillExecutionError as failure:
        error = f"{failure.ename}: {failure.evalue}"
    except RuntimeError as failure:  # the kernel died, or never started
        error = f"{type(failure).__name__}: {failure}"
    except KeyboardInterrupt:
        logging.getLogger("asyncio").setLevel(logging.CRITICAL)  # or it prints the abandoned cell's traceback
        raise
    executed = nbformat.read(output if output.exists() else clean, as_version=4)
    for key in ("input_path", "output_path"):
        executed.metadata.get("papermill", {}).pop(key, None)
    return executed, error


def run(notebook: Notebook, values: dict[str, Any], profile: str, out: Path) -> str | None:
    """Write a notebook's report under `out` and update the index. Returns the error, if it failed.

    A failed run goes to a folder of its own, so that the last good report stays.
    """
    with folders.scratch_in(out) as scratch:
        executed, error = _execute(notebook, values, scratch / "executed.ipynb")
        facts = {
            "name": notebook.name,
            "question": notebook.question,
            "profile": profile,
            "parameters": notebook.defaults | values,
            "finished": datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
            "error": error,
        }
        write_report(executed, facts, scratch / "report")
        with folders.lock(out):
            good = out / notebook.name
            failed = out / (notebook.name + folders.FAILED)
            folders.swap_in(scratch, [failed] if error else [good, failed])
            folders.replace_index(scratch, index_page(out))
            folders.replace_linked(scratch, linked_pages(out))
    return error
