"""The kernels' bits do not depend on threads, processes or the instruction set."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fewbits as fb
from every_kernel import sample
from fewbits.studies import timing
from pinned import CASES, digest, spoiled, values
from support import ROOT, assert_same_bits, e4m3


def run_python(code, **environment):
    process = subprocess.run(
        [sys.executable, "-c", code],
        cwd=ROOT / "tests" / "helpers",
        env=os.environ | environment,
        capture_output=True,
    )
    assert process.returncode == 0, process.stderr.decode()


def test_one_thread():
    with timing.threads(1):
        assert_same_bits(sample(), sample("torch"))
        assert torch.get_num_threads() == 1


def test_calls_from_several_threads():
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(sample, ["numba"] * 8):
            assert_same_bits(result, sample("torch"))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_worker_survives():
    expected = sample()
    with multiprocessing.get_context("fork").Pool(1, torch.set_num_threads, (1,)) as pool:
        assert_same_bits(pool.apply_async(sample).get(120), expected)


def test_a_generic_cpu_with_five_threads():
    code = (
        "import torch, support; from every_kernel import sample; torch.set_num_threads(5)\n"
        "support.assert_same_bits(sample(), sample('torch'))"
    )
    run_python(code, NUMBA_CPU_NAME="generic", NUMBA_NUM_THREADS="5")


def test_a_second_process_compiles_nothing():
    sample()
    run_python(
        "import every_kernel; from fewbits.backends.numba.kernels import rounding, sums, tiles; every_kernel.sample()\n"
        "for kernel in (rounding.cast, tiles.run_share, sums.multiply):\n"
        "    assert kernel.stats.cache_hits and not kernel.stats.cache_misses, kernel"
    )


RIVAL = """import pathlib, sys, time, numpy as np
from fewbits.backends.numba.kernels.compiling import serial_kernel

@serial_kernel
def double(x):
    return x * 2

pathlib.Path(sys.argv[1] + ".ready").touch()
while len(list(pathlib.Path().glob("*.ready"))) < 2:
    time.sleep(0.001)
for dtype in (np.float32, np.int64):
    assert double(np.arange(3, dtype=dtype)).tolist() == [0, 2, 4]
print(sum(double.stats.cache_misses.values()))
"""


def test_two_first_runs_compile_each_signature_once(tmp_path):
    (tmp_path / "rival.py").write_text(RIVAL)
    rivals = [
        subprocess.Popen([sys.executable, "rival.py", name], cwd=tmp_path, stdout=subprocess.PIPE) for name in "ab"
    ]
    assert sum(int(rival.communicate(timeout=120)[0]) for rival in rivals) == 2


CACHED = """import numpy as np
from fewbits.backends.numba.kernels.compiling import serial_kernel

@serial_kernel
def double(x):
    return x * 2

assert double(np.arange(3)).tolist() == [0, 2, 4]
"""


def test_a_damaged_cache_is_compiled_again_and_mended(tmp_path):
    (tmp_path / "cached.py").write_text(CACHED)
    code = f"""import importlib, pathlib, cached
for pattern in ("*.nbc", "*.nbi"):
    (file,) = pathlib.Path({str(tmp_path)!r}).rglob(pattern)
    file.write_bytes(file.read_bytes()[:40])
    assert importlib.reload(cached).double.stats.cache_misses
    assert importlib.reload(cached).double.stats.cache_hits"""
    run_python(f"import sys; sys.path.append({str(tmp_path)!r})\n{code}", NUMBA_CACHE_DIR=str(tmp_path))


def test_kernels_run_where_no_cache_can_be_written():
    code = """from numba.core import caching
def refuse(self):
    raise PermissionError
caching._CacheLocator.ensure_cache_path = refuse
import fewbits as fb
assert fb.cast(2.4, "e2m1", backend="numba") == 2"""
    run_python(code)


def test_every_nan_is_the_positive_quiet_one(backend):
    x = spoiled(values(8, 160))
    x[5, :2], x[6, 0] = torch.inf, -500
    results = [fb.cast(each, name, saturate=False, backend=backend) for each in (x, e4m3(x)) for name in fb.FORMATS]
    results += [fb.hadamard(each, size, 1, backend=backend) for each in (x, x.T.contiguous().T) for size in (4, 32)]
    results.append(fb.hadamard(x, 16, 1, inverse=True, backend=backend))
    for scheme in fb.SCHEMES:
        q = fb.quantize(x, scheme, backend=backend)
        results += [
            torch.cat([q.elements.flatten(), q.scales.flatten()]),
            q.dequantize(),
            fb.fake_quantize(x, scheme, backend=backend),
        ]
    for result in results:
        assert result[result.isnan()].view(torch.int32).unique().tolist() == [0x7FC00000]
    codes = fb.quantize(x, "fp8-row", backend=backend).elements.to(torch.float8_e4m3fn).view(torch.uint8)
    assert codes[0].unique().tolist() == [127]


def test_results_do_not_depend_on_the_default_dtype(backend):
    def results():
        cases = ("format e8m0", "scheme nvfp4", "accumulator ada-mma-fp16", "accumulator fp32", "recipe quartet-2")
        return [digest(CASES[case](backend)) for case in cases]

    expected = results()
    torch.set_default_dtype(torch.float64)
    try:
        assert results() == expected
        assert fb.convert(torch.nn.Linear(4, 2), "nvidia-nvfp4")(torch.ones(3, 4)).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
