"""Other packages that do the same arithmetic. None is required: `attempt` says why one cannot run."""

import os
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...files.hub import without_logs
from ...studies.statistics import geometric_estimate
from .timings import take_turns

Peer = Callable[..., torch.Tensor]
PEER_COLUMNS = ["work", "peer", "check", "our_ms", "peer_ms", "mean", "low", "high"]


def _mmaemu() -> dict[str, Peer]:
    import mmaemu

    return {"gemm": lambda a, b: mmaemu.accumulate(a, b, use_fast_accum=True, splitk=1)}


def _mmasim() -> dict[str, Peer]:
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # it builds a helper with ninja
    from mmasim import nv_ptx

    instruction = nv_ptx.WGMMA("Hopper", "m64n256k32.f32.e4m3.e4m3")

    def gemm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        """For a of 64 rows and b of 256: the instruction's widest tile."""
        total = torch.zeros(len(a), len(b))
        for left, right in zip(a.split(32, 1), b.split(32, 1), strict=True):
            total = instruction(left, right.T, total)
        return total

    return {"gemm": gemm}


def _torchao() -> dict[str, Peer]:
    from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    def nvfp4(x: torch.Tensor) -> torch.Tensor:
        scale = per_tensor_amax_to_scale(x.abs().max())
        return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale).dequantize(torch.float32)

    def mxfp4(x: torch.Tensor) -> torch.Tensor:
        scales, elements = to_mx(x, torch.float4_e2m1fn_x2, 32)
        return to_dtype(elements, scales, torch.float4_e2m1fn_x2, 32, torch.float32)

    return {"nvfp4": nvfp4, "mxfp4": mxfp4}


class _ScalesStayBytes(torch.overrides.TorchFunctionMode):
    """torch.compile has no E8M0 type on the CPU, and torchao only views its scales' bytes as one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        relabels = func is torch.Tensor.view and args[-1] is torch.float8_e8m0fnu
        return args[0] if relabels else func(*args, **(kwargs or {}))


def _torchao_compiled() -> dict[str, Peer]:
    eager = _torchao()

    def mxfp4(x: torch.Tensor) -> torch.Tensor:
        with _ScalesStayBytes():
            return eager["mxfp4"](x)

    return {"nvfp4": torch.compile(eager["nvfp4"], fullgraph=True), "mxfp4": torch.compile(mxfp4, fullgraph=True)}


PEERS = {"mmaemu": _mmaemu, "mmasim": _mmasim, "torchao": _torchao, "torchao-compiled": _torchao_compiled}


def attempt(peer: str, work: str, *inputs: torch.Tensor) -> Callable[[], torch.Tensor] | str:
    """The peer's `work` on these inputs, called once already; or the reason that it is missing."""
    try:
        with without_logs(), warnings.catch_warnings(action="ignore"):
            function = PEERS[peer]()[work]
            function(*inputs)
    except ImportError:
        return "missing: not installed"
    except Exception as error:  # whatever a peer or its compiler raises is a result, not our failure
        return f"missing: it raised {type(error).__name__}"
    return lambda: function(*inputs)


def against_peer(
    peer: str, work: str, ours: Callable[..., torch.Tensor], inputs: Sequence[torch.Tensor], rounds: int
) -> dict[str, Any]:
    """A row of PEER_COLUMNS: the peer's time over ours, if its result agrees. With no `rounds` it is not run."""
    row = {"work": f"{work}, {' by '.join('×'.join(map(str, x.shape)) for x in inputs)}", "peer": peer}
    theirs = attempt(peer, work, *inputs) if rounds else "not asked for"
    if isinstance(theirs, str):
        return row | {"check": theirs}
    expected = ours(*inputs)
    found = theirs()
    if work == "nvfp4":  # torchao orders its FP32 operations differently
        share = torch.isclose(found, expected, rtol=1e-6, atol=0).double().mean()
        needed = 0.9999
        alike = "agree"
    else:
        share = (found.view(torch.int32) == expected.view(torch.int32)).double().mean()
        needed = 1
        alike = "same bits"
    if share < needed:
        return row | {"check": f"only {share:.4%} {alike}, so not timed"}
    times = take_turns({"ours": partial(ours, *inputs), "theirs": theirs}, rounds)
    medians = {"our_ms": 1e3 * times.ours.median(), "peer_ms": 1e3 * times.theirs.median()}
    return row | {"check": f"{share:.4%} {alike}"} | medians | vars(geometric_estimate(times.theirs / times.ours))
