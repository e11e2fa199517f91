"""Each kernel written out for one KV head, from its own source: NumPy, ml_dtypes, and `gemm`'s torch backend."""

import math

import ml_dtypes
import numpy as np
import torch

import fewbits as fb

f32, f64 = np.float32, np.float64


def e4m3(x):
    return np.clip(x, -448, 448).astype(ml_dtypes.float8_e4m3fn).astype(f32)


def e2m1(x):
    return np.clip(x, -6, 6).astype(ml_dtypes.float4_e2m1fn).astype(f32)


def fp8_sum(a, b, accumulator, c=None):
    a, b = (torch.tensor(x).to(torch.float8_e4m3fn) for x in (a, b))
    return fb.gemm(a, b, accumulator, None if c is None else torch.tensor(c), backend="torch").numpy()


def fp4_sum(a, b, c):
    """`gemm` would add `c` last, for the sake of a tensor scale that these kernels do not have."""
    from fewbits.backends import reference
    from fewbits.ops.products.plans import plan
    from fewbits.specs.kernels import Kernel

    a, b = (fb.Quantized(*map(torch.tensor, x), torch.ones(()), fb.SCHEMES["nvfp4"]) for x in (a, b))
    work = plan(Kernel(fb.ACCUMULATORS["blackwell-tcgen05-fp32"]), a, b, None, (None, None))
    return reference.sum_products(work.a, work.b, torch.tensor(c)[None], work.step)[0].numpy()


def nvfp4(x, unrounded=False):
    elements, scales = np.zeros_like(x), np.zeros((len(x), math.ceil(x.shape[1] / 16)), f32)
    for row, block in np.ndindex(scales.shape):
        values = x[row, 16 * block : 16 * block + 16]
        ideal = np.abs(values).max() / f32(6)
        scales[row, block] = e4m3(ideal)
        divisor = ideal if unrounded else scales[row, block]
        if divisor > 2.0**-127:
            elements[row, 16 * block : 16 * block + 16] = e2m1(values * (1 / divisor))
    return elements, scales


def mean(x, count):
    return (x.astype(f64).sum(0) / count).astype(f32)


class Softmax:
    """The running maximum and row sum. Scores are logarithms to base 2."""

    def __init__(self, seen, factor):
        self.seen, self.factor = seen, factor
        self.highest, self.sum = np.full((len(seen), 1), -3e38, f32), 0

    def tile(self, scores, keys):
        scores = np.where(self.seen[:, keys], scores, f32(-np.inf))
        highest = np.maximum(self.highest, scores.max(1, keepdims=True))
        shrink, weights = np.exp2(f64(self.highest - highest)).astype(f32), np.exp2(f64(scores - highest))
        self.highest, self.sum = highest, self.sum * f64(shrink) + weights.sum(1, keepdims=True)
        return weights.astype(f32) * f32(self.factor), shrink

    def divide(self, out):
        return out / (self.sum * self.factor).astype(f32)


def tiles(length, size):
    return [slice(first, first + size) for first in range(0, length, size)]


def flash_attention_3(queries, k, v, seen, scale, promote_every=None, sizes=None):
    scales = [np.abs(x).max() / f32(448) for x in (queries, k, v)]
    queries, k, v = (e4m3(x * (1 / each)) for x, each in zip((queries, k, v), scales, strict=True))
    size = (sizes or {64: 160, 128: 224})[k.shape[1]]
    promote_every = size if promote_every == "tile" else promote_every
    for q in queries:
        softmax, (out, total), walked = Softmax(seen, 256), np.zeros((2, len(q), v.shape[1]), f32), 0
        for keys in reversed(tiles(len(k), size)):
            scores = fp8_sum(q, k[keys], "hopper-wgmma-fp32") * (scales[0] * scales[1] * scale)
            p, shrink = softmax.tile(scores, keys)
            out, total = out * shrink, total * shrink
            for step in tiles(size, 32):
                if v[keys][step].size:
                    out = fp8_sum(e4m3(p[:, step]), v[keys][step].T, "hopper-wgmma-fp32", out)
                walked += 32
                if promote_every and walked % promote_every == 0:
                    out, total = np.zeros_like(out), total + out
        yield softmax.divide(total + out) * scales[2]


def per_thread_int8(x, thread_of):
    threads = [thread_of(row) for row in range(len(x))]
    amax = [max(np.abs(x[row]).max() for row in range(len(x)) if threads[row] == thread) for thread in threads]
    scales = np.array(amax, f32)[:, None] / f32(127) + f32(1e-7)
    return (x / scales + np.where(x >= 0, f32(0.5), f32(-0.5))).astype(np.int64), scales


def sage_attention_2(queries, k, v, seen, scale, accumulator="ada-mma-fp32", target=448, warp=32, tile=64):
    k, k_scales = per_thread_int8(k - mean(k, len(k)), lambda row: (row // tile, row % 8 // 2))
    v_scales = np.abs(v).max(0) / f32(target)
    v = e4m3(v * (1 / v_scales))
    for q in queries:
        q, q_scales = per_thread_int8(q, lambda row: (row // warp, row % 8))
        softmax, out = Softmax(seen, 2**8.807), np.zeros((len(q), v.shape[1]), f32)
        for keys in tiles(len(k), tile):
            p, shrink = softmax.tile((q @ k[keys].T).astype(f32) * (q_scales * k_scales[keys].T * scale), keys)
            out = out * shrink + fp8_sum(e4m3(p), v[keys].T, accumulator)
        yield softmax.divide(out) * v_scales


def sage_attention_3(queries, k, v, seen, scale):
    k = k - mean(k, len(k))
    for q in queries:
        means = np.stack([mean(q[row // 128 * 128 :][:128], 128) for row in range(len(q))])
        softmax, out, small_q = Softmax(seen, 2688), np.zeros((len(q), v.shape[1]), f32), nvfp4(q - means)
        for keys in reversed(tiles(len(k), 128)):
            correction = (f64(means) @ f64(k[keys]).T).astype(f32)
            p, shrink = softmax.tile(fp4_sum(small_q, nvfp4(k[keys]), correction) * scale, keys)
            out = out * shrink + fp4_sum(nvfp4(p, unrounded=True), nvfp4(v[keys].T.copy()), np.zeros_like(out))
        yield softmax.divide(out)


def slow_attention(kernel, q, k, v, seen, **options):
    """For `[heads, tokens, channels]`, with `seen[queries, keys]`."""
    scale, groups = f32(q.shape[-1] ** -0.5 * math.log2(math.e)), q.unflatten(0, (len(k), -1))
    heads = (
        kernel(*(x.numpy() for x in each), seen.numpy(), scale, **options) for each in zip(groups, k, v, strict=True)
    )
    return torch.tensor(np.stack([head for group in heads for head in group]))
