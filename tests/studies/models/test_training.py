"""The training sweep: the same table however it is run."""

import contextlib
import errno
import json
import math
import os
import pickle
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import distributed
import numpy as np
import pandas as pd
import psutil
import pytest
import safetensors.torch
import torch
from scipy import stats

import fewbits as fb
from fewbits.files.corpus import Corpus, read_corpus
from fewbits.studies.contrasts import beating_all, contrasts, detectable_effect
from fewbits.studies.jobs import Pool, Store, job_key
from fewbits.studies.models.training import ARMS, arm_recipe, safe_fp16_target, train_all
from fewbits.studies.models.transformer import Run, Shape, split_corpus, train

CORPUS = Corpus("pangram", b"pack my box with five dozen liquor jugs. " * 900)
BASE = Run(Shape(32, 1, 16, 4), seed=0, steps=25, rate=0.01, held_out_batches=2)
RUNS = {
    ("branched", arm, seed): replace(
        BASE, seed=seed, recipe=arm_recipe(arm), earlier=replace(BASE, seed=seed, decay=False)
    )
    for arm in ("nvfp4-2d", "nvfp4-requant-sr")
    for seed in range(4)
}


def assert_same_tables(actual, expected):
    for first, second in zip(actual, expected, strict=True):
        pd.testing.assert_frame_equal(first, second, check_exact=True)


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return train_all(RUNS, CORPUS, Pool(Store(tmp_path_factory.mktemp("local")), workers=2))


@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
def test_a_killed_sweep_resumes_and_recomputes_a_damaged_entry(local, tmp_path):
    (tmp_path / "input").write_bytes(pickle.dumps((RUNS, CORPUS)))
    code = (
        "import pickle, time; from fewbits.studies import jobs, training\n"
        "def pause(done, total): time.sleep(600 * ((done, total) == (3, 8)))\n"
        "training.train_all(*pickle.load(open('input', 'rb')), jobs.Pool(jobs.Store.at('.'), 'local', 1, pause))"
    )
    process = subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path)
    wait_until(lambda: len(list(tmp_path.glob("*.job"))) == 4 + 3 or process.poll() is not None)
    workers = psutil.Process(process.pid).children()
    process.send_signal(signal.SIGKILL)
    process.wait()

    def has_ended(worker):
        with contextlib.suppress(psutil.NoSuchProcess):
            return worker.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(lambda: all(map(has_ended, workers)))
    damaged = min(tmp_path.glob("*.job"), key=lambda path: path.stat().st_size)
    content = damaged.read_bytes()
    damaged.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    counts = []
    resumed = train_all(RUNS, CORPUS, Pool(Store(tmp_path), workers=1, progress=lambda *count: counts.append(count)))
    assert counts[:2] == [(4, 4), (2, 8)]
    assert_same_tables(resumed, local)


def test_dask_gives_the_same_table_when_a_worker_is_killed(local, tmp_path):
    def dask(folder, *arguments):
        (tmp_path / folder).mkdir()
        command = [sys.executable, "-m", "dask", *arguments, "--host", "127.0.0.1", "--no-dashboard"]
        return subprocess.Popen(command, cwd=tmp_path / folder, stderr=subprocess.DEVNULL)

    file, http = tmp_path / "scheduler.json", ["--dashboard-address", "127.0.0.1:0"]
    processes = [dask("scheduler", "scheduler", "--port", "0", "--scheduler-file", str(file), *http)]
    try:
        wait_until(lambda: file.exists() and file.read_text().endswith("}"))
        address = json.loads(file.read_text())["address"]
        processes += [dask(name, "worker", address, "--nthreads", "1", "--no-nanny", *http) for name in "ab"]
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=300)

        def kill_midway(done, total):
            if (done, total) == (1, 8):
                processes[1].kill()

        result = train_all(RUNS, CORPUS, Pool(Store.at(str(tmp_path / "store")), address, progress=kill_midway))
        assert processes[1].wait(60) != 0
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert_same_tables(result, local)


def test_a_full_disk_keeps_stored_results_and_the_error_names_the_cache(tmp_path, monkeypatch):
    store, write_bytes = Store(tmp_path), Path.write_bytes
    store.put("key", b"first")

    def fill_up(path, content):
        write_bytes(path, content[:8])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    with pytest.raises(OSError, match=rf"{tmp_path.name}: No space left on device\. Make room") as caught:
        store.put("key", b"second")
    assert caught.value.errno == errno.ENOSPC
    assert (store.get("key"), [path.name for path in tmp_path.iterdir()]) == (b"first", ["key.job"])


def test_a_cache_that_cannot_be_written_costs_no_result(local, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    first = dict(list(RUNS.items())[:1])
    with pytest.warns(UserWarning, match="Cannot keep a result"):
        results, _ = train_all(first, CORPUS, Pool(Store.at("default"), workers=1))
    assert results.loss.tolist() == local[0].loss[:1].tolist()


@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
def test_ctrl_c_while_a_worker_starts_prints_nothing(tmp_path):
    (tmp_path / "sweep.py").write_text(
        "import pathlib, time\n"
        "if __name__ != '__main__':\n"
        "    pathlib.Path('importing').touch()\n"
        "    time.sleep(1)\n"
        "from fewbits.studies.jobs import Store, Pool\n"
        "if __name__ == '__main__':\n"
        "    try:\n"
        "        Pool(Store.at('.'), workers=1).run(bytes, b'', {'key': ()})\n"
        "    except KeyboardInterrupt:\n"
        "        raise SystemExit(130)\n"
    )
    process = subprocess.Popen(
        [sys.executable, "sweep.py"],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_until((tmp_path / "importing").exists)
    os.killpg(process.pid, signal.SIGINT)
    assert (process.communicate(timeout=300)[1].decode(), process.returncode) == ("", 130)


def test_the_model_learns_and_quantized_weights_flip(local):
    results, curves = local
    assert results.loss.max() < stats.entropy(np.bincount(list(CORPUS.content)))  # so it uses the context
    assert results.loss.nunique() == len(RUNS)
    assert 0 < curves.flipped.mean() < 1


def test_a_branch_continues_exactly_where_its_checkpoint_stopped():
    half = replace(BASE, steps=5, decay=False)
    stored = safetensors.torch.load(safetensors.torch.save(train(half, CORPUS.content)))
    continued = train(replace(half, earlier=half), CORPUS.content, stored)
    assert continued["held_out"] == train(replace(half, steps=10), CORPUS.content)["held_out"]


def test_a_diverged_run_is_a_result():
    overflowing = fb.get_recipe("unquantized *.scheme=fp8-row *.accumulator=hopper-wgmma-fp16")
    result = train(replace(BASE, recipe=overflowing), CORPUS.content)
    assert (result["diverged_at"], math.isnan(result["held_out"])) == (0, True)
    safe = overflowing.changed({"*.target": safe_fp16_target(128)})
    assert train(replace(BASE, steps=2, recipe=safe), CORPUS.content)["diverged_at"] == -1


def test_a_key_follows_the_numbers_and_not_the_names():
    run = RUNS["branched", "nvfp4-2d", 0]
    assert job_key(run) == job_key(replace(run, recipe=fb.RECIPES["nvidia-nvfp4"]))
    others = [
        replace(run, rate=0.02),
        replace(run, earlier=None),
        *(replace(run, recipe=arm_recipe(arm)) for arm in ARMS),
    ]
    assert len({job_key(other) for other in others}) == len(others)
    assert job_key(run, "one corpus") != job_key(run, "another")


def test_held_out_bytes_are_never_trained_on():
    training, held_out = split_corpus(bytes(chunk for chunk in range(40) for _ in range(1024)))
    assert held_out.unique().tolist() == [0, 10, 20, 30]
    assert not torch.isin(training, held_out).any()


def test_a_folder_is_read_in_order_without_its_binary_and_hidden_files(tmp_path):
    (tmp_path / "b.txt").write_bytes(b"\xef\xbb\xbf" + b"b\r\n" * 20000)
    (tmp_path / "a.txt").write_text("a")
    (tmp_path / "image.png").write_bytes(b"\x89PNG\0")
    (tmp_path / ".secret").write_text("hidden")
    corpus = read_corpus(str(tmp_path))
    assert (corpus.content, corpus.left_out) == (b"a\n" + b"b\n" * 20000, 1)
    with pytest.raises(ValueError, match="at least 32 KiB"):
        read_corpus(str(tmp_path / "a.txt"))
    assert Path(json.__file__).read_bytes()[:200] in read_corpus("default").content


def test_intervals_allow_for_the_number_of_comparisons():
    losses = np.random.default_rng(0).normal(size=(3, 6)) + np.array([[0], [9], [0]])
    losses[2, 0] = math.nan
    results = pd.DataFrame(
        [(arm, seed, losses["abc".index(arm), seed]) for arm in "abc" for seed in range(6)],
        columns=["arm", "seed", "loss"],
    )
    table = contrasts(results, [("b", "a"), ("c", "a"), ("absent", "a")])
    expected = stats.ttest_rel(losses[1], losses[0]).confidence_interval(0.975)
    assert (table.low[0], table.high[0]) == pytest.approx(expected)
    assert table.verdict.tolist() == ["higher", "diverged"]


def test_the_detectable_effect_is_found_four_times_in_five():
    samples = np.random.default_rng(0).normal(detectable_effect(2, 6, alpha=0.01), 2, (20000, 6))
    assert (stats.ttest_1samp(samples, 0, axis=1).pvalue < 0.01).mean() == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize(("shifts", "winner"), [((1, 0, 2), "b"), ((0, 0, 2), None), ((1, 0, math.nan), None)])
def test_a_winner_clearly_beats_every_other(shifts, winner):
    noise = np.random.default_rng(0).normal(0, 0.01, (3, 8))
    noise -= noise.mean(1, keepdims=True)
    rows = [(arm, seed, shifts[i] + noise[i, seed]) for i, arm in enumerate("abc") for seed in range(8)]
    pairs = contrasts(pd.DataFrame(rows, columns=["arm", "seed", "loss"]), [("b", "a"), ("c", "a"), ("c", "b")])
    assert beating_all(pairs) == winner
