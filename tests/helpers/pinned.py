"""What the two promises and the golden digests pin. `python tests/helpers/pinned.py` writes `released/digests.json`."""

import hashlib
import json
import math
from functools import partial

import numpy as np
import torch

import fewbits as fb
from support import ROOT

RELEASED = ROOT / "tests" / "released"
DEPTH = 328  # ends inside a step, a block and a promotion interval


def values(*shape, seed=0, exponents=(-9, 2)):
    """Float32 values made from hashed bytes, so that no generator or platform can change them."""
    raw = np.frombuffer(hashlib.shake_128(f"{shape} {seed}".encode()).digest(8 * math.prod(shape)), "<i4")
    significands, powers = raw[::2] >> 8, exponents[0] + raw[1::2] % (exponents[1] - exponents[0])
    x = np.ldexp(significands * (raw[1::2] % 23 > 0), powers.astype(np.int32) - 23)
    return torch.from_numpy(x.astype(np.float32)).view(shape)


def spoiled(x):
    x = x.clone()
    x[0, 1], x[1, 40], x[2, 70], x[3, :32], x[4, :32] = -math.nan, -math.inf, 3e38, 0, 1e-38
    return x


def digest(tensors):
    """Of shapes and bits, with all NaNs as one."""
    total = hashlib.sha256()
    for x in tensors:
        total.update(f"{x.dtype} {list(x.shape)}".encode() + x.masked_fill(x.isnan(), math.nan).numpy().tobytes())
    return total.hexdigest()[:16]


def _casts(name, backend):
    x = torch.cat([values(8, 80, exponents=(-30, 20)), spoiled(values(8, 80, exponents=(-140, 127)))])
    for rounding in ("nearest", "stochastic", "toward-zero"):
        yield from (fb.cast(x, name, rounding, saturate, seed=5, backend=backend) for saturate in (True, False))


def _quantizations(name, backend):
    scheme, x = fb.SCHEMES[name], values(36, 144)
    options = [{}, {"block": (16, 16)}, {"block": (3, 5)}, {"rounding": "stochastic", "seed": 1}]
    options += [{"rounding": "toward-zero"}, {"rotation": 32, "sign_seed": 2}]
    if scheme.is_two_level:
        options += [{"scale_rule": "four-over-six"}, {"scale_rule": "headroom"}, {"outer_block": (1, 128)}]
        options += [{"rounding": "ms-eden", "rotation": 128, "seed": 3}]
    else:
        options += [{"scale_rule": "ceil"} if scheme.scale_rule else {"target": 14}]
    for each in (x, x.T, spoiled(x), values(2, 5, 70), x[0]):
        for option in options:
            q = fb.quantize(each, name, **option, backend=backend)
            yield from (q.elements, q.scales, q.tensor_scale, fb.fake_quantize(each, name, **option, backend=backend))


def _ruled(name, backend):
    x = values(36, 144)
    for scheme in ("mxfp4", "mxint8") if fb.SCALE_RULES[name].powers_only else ("nvfp4", "nvint4"):
        yield fb.fake_quantize(x, scheme, scale_rule=name, backend=backend)


def _sums(name, backend):
    accumulator, gemm = fb.ACCUMULATORS[name], partial(fb.gemm, backend=backend)
    a, b, c = values(2, 5, DEPTH, seed=1), values(7, DEPTH, seed=2), fb.cast(values(5, 7), "e5m2")
    if accumulator.uses_blas:  # a BLAS may add in any order, so its sums must be exact
        a, b, c = (x.mul(4).round() for x in (a, b, c))
        yield from (gemm(a, b, name), gemm(a, b, name, c), gemm(a, b, name, c, 128))
        return
    formats = [format for path in accumulator.datapaths if not path.scale for format in path.inputs]
    for format in formats or [fb.FORMATS["bf16"]]:
        x, y, wild = (fb.cast(each, format, saturate=False) for each in (a, b, spoiled(b)))
        for right, addend, interval in ((y, None, None), (y, c, None), (y, c, 128), (wild, None, None)):
            yield gemm(x, right, name, addend, interval, a_format=format, b_format=format)
    for scheme in list(fb.SCHEMES.values())[:8]:  # the first release's, so that a new one changes no digest
        inner = [scheme.scale if scheme.scale_rule else None] * 2
        if not accumulator.datapaths or accumulator.datapath_for(scheme.element, scheme.element, *inner):
            x, y = (fb.quantize(each, scheme, target=None if scheme.scale_rule else 7) for each in (a, b))
            yield from (gemm(x, y, name), gemm(x, y, name, c, 64))


def training_step(layer):
    x = values(40, 48, seed=4).requires_grad_()
    layer.zero_grad()
    y = layer(x)
    y.backward(values(40, 24, seed=5))
    return y.detach(), x.grad, layer.weight.grad


def linear_layer():
    layer = torch.nn.Linear(48, 24, bias=False)
    layer.weight.data = values(24, 48, seed=3)
    return layer


def trained_by(name, _):
    for accumulator in ("exact", "ieee-fp32"):  # through `fake_quantize`, and through `quantize`
        layer = fb.convert(linear_layer(), f"{name} *.accumulator={accumulator}", seed=7)
        yield from (*training_step(layer), *training_step(layer))


CASES = {
    f"{kind} {name}": partial(compute, name)
    for kind, table, compute in (
        ("format", fb.FORMATS, _casts),
        ("scheme", fb.SCHEMES, _quantizations),
        ("scale rule", fb.SCALE_RULES, _ruled),
        ("accumulator", fb.ACCUMULATORS, _sums),
        ("recipe", fb.RECIPES, trained_by),
    )
    for name in table
}


if __name__ == "__main__":
    digests = {case: digest(compute("torch")) for case, compute in CASES.items()}
    (RELEASED / "digests.json").write_text(json.dumps(digests, indent=1) + "\n")
