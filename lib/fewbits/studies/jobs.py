"""Resumable sweeps: jobs run on local processes or on Dask, and each result is stored as it arrives."""

import contextlib
import dataclasses
import hashlib
import json
import multiprocessing
import os
import signal
import sys
import threading
import uuid
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

# Part of every key. Raise it with any change that can alter a stored result.
NUMERICS_VERSION = 1
_HEADER = b"fewbits-job-1 "

Job = Callable[..., bytes]  # called with the bytes that all jobs share, then its own arguments
Finished = Generator[tuple[str, bytes], None, None]


def _plain(value: Any) -> Any:
    """A dataclass without the fields that only describe it, or are None: a new optional field changes no key."""
    names = (each.name for each in dataclasses.fields(value) if each.name not in ("name", "evidence"))
    return {name: getattr(value, name) for name in names if getattr(value, name) is not None}


def job_key(*parts: Any) -> str:
    """A digest of numbers, strings and dataclasses, and of the numerics version."""
    return hashlib.sha256(json.dumps([NUMERICS_VERSION, *parts], default=_plain, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Store:
    """A file for each result: a line with its checksum, then its bytes."""

    folder: Path

    @classmethod
    def at(cls, cache: str) -> "Store":
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folder = home / "fewbits" if cache.lower() == "default" else Path(cache).expanduser()
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            if cache.lower() != "default":  # a folder that the user named is a mistake to mend before the run
                raise ValueError(f"Cannot keep results in {folder}: {error.strerror}. Choose another cache.") from None
        return cls(folder)

    @staticmethod
    def _first_line(key: str, result: bytes) -> bytes:
        return _HEADER + hashlib.sha256(key.encode() + result).hexdigest().encode()

    def get(self, key: str) -> bytes | None:
        """None if the entry is absent, unreadable or damaged."""
        try:
            line, _, result = (self.folder / f"{key}.job").read_bytes().partition(b"\n")
        except OSError:
            return None
        return result if line == self._first_line(key, result) else None

    def put(self, key: str, result: bytes) -> None:
        partial = self.folder / f".{uuid.uuid4().hex}.partial"
        try:
            partial.write_bytes(self._first_line(key, result) + b"\n" + result)
            partial.replace(self.folder / f"{key}.job")
        except OSError as error:
            fix = "Make room or choose another cache, so that a run can resume."
            raise OSError(error.errno, f"Cannot keep a result in {self.folder}: {error.strerror}. {fix}") from None
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()


def _work(job: Job, version: int, shared: bytes, arguments: tuple[Any, ...]) -> bytes:
    if version != NUMERICS_VERSION:
        raise RuntimeError("A worker has another version of fewbits. Install the same one everywhere.")
    torch.set_num_threads(1)  # so that a result does not depend on the number of workers
    return job(shared, *arguments)


def _exit_when_closed(lifeline: Connection) -> None:
    def wait() -> None:
        with contextlib.suppress(EOFError, OSError):
            lifeline.recv()
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


@contextlib.contextmanager
def _interrupts_held() -> Iterator[None]:
    """Processes started here inherit the blocked signal, so Ctrl-C never reaches them, even while they import."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _on_processes(job: Job, shared: bytes, jobs: Mapping[str, tuple[Any, ...]], workers: int) -> Finished:
    context = multiprocessing.get_context("spawn")
    # Workers exit when this pipe closes: when the sweep is interrupted, or this process is killed.
    lifeline, held = context.Pipe(duplex=False)
    count = min(workers or torch.get_num_threads(), len(jobs))
    with ProcessPoolExecutor(count, context, _exit_when_closed, (lifeline,)) as pool, lifeline, held:
        with _interrupts_held():
            keys = {pool.submit(_work, job, NUMERICS_VERSION, shared, own): key for key, own in jobs.items()}
        try:
            for future in as_completed(keys):
                yield keys[future], future.result()
        except BrokenProcessPool:
            raise RuntimeError(
                "A worker died, perhaps out of memory. Run again to resume, with fewer workers."
            ) from None


def _on_dask(job: Job, shared: bytes, jobs: Mapping[str, tuple[Any, ...]], address: str) -> Finished:
    try:
        import distributed
    except ImportError:
        raise ImportError("A scheduler address needs Dask. From the checkout: pip install '.[dask]'") from None
    with distributed.Client(address, timeout=15, set_as_default=False) as client, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        # A task, not scattered data, so that the scheduler can restore it when a worker dies.
        everywhere = client.submit(bytes, shared, pure=False)
        keys = {
            client.submit(_work, job, NUMERICS_VERSION, everywhere, own, pure=False): key for key, own in jobs.items()
        }
        for future in distributed.as_completed(keys, loop=client.loop):
            yield keys.pop(future), future.result()


@dataclass(frozen=True)
class Pool:
    """Where jobs run and results are kept. `scheduler` is `local` or a Dask address; `workers=0` is one per core."""

    store: Store
    scheduler: str = "local"
    workers: int = 0
    progress: Callable[[int, int], None] = lambda done, total: None
    _was_stored: dict[str, bool] = field(default_factory=dict, init=False, repr=False, compare=False)

    def origin(self) -> str:
        """A sentence for a report, if any result so far came from the store and not from this run."""
        stored = sum(self._was_stored.values())
        if not stored:
            return ""
        total = len(self._was_stored)
        which = f"All {total:,} jobs" if stored == total else f"{stored:,} of the {total:,} jobs"
        return f"{which} were stored by an earlier run; docs/training.md#kept-jobs says how to measure afresh."

    def has(self, key: str) -> bool:
        return self.store.get(key) is not None

    def run(self, job: Job, shared: bytes, jobs: Mapping[str, tuple[Any, ...]]) -> dict[str, bytes]:
        """The result for each key. Only this process touches the store, so workers need no shared disk."""
        results = {key: result for key in jobs if (result := self.store.get(key)) is not None}
        missing = {key: arguments for key, arguments in jobs.items() if key not in results}
        for key in jobs:
            self._was_stored.setdefault(key, key in results)
        self.progress(len(results), len(jobs))
        if not missing:
            return results
        if self.scheduler.lower() == "local":
            finished = _on_processes(job, shared, missing, self.workers)
        else:
            finished = _on_dask(job, shared, missing, self.scheduler)
        with contextlib.closing(finished):
            for key, result in finished:
                try:
                    self.store.put(key, result)
                except OSError as error:  # the result is still good
                    warnings.warn(str(error.strerror), stacklevel=2)
                results[key] = result
                self.progress(len(results), len(jobs))
        return results
