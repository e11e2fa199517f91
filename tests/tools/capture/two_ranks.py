"""One of two CPU processes: `python two_ranks.py RANK FOLDER`. Only rank 1 captures, so it must need no other."""

import copy
import sys
import warnings
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fewbits as fb
from library_layers import ColumnParallelLinear, RowParallelLinear


class Megatron(nn.ModuleList):
    def forward(self, x):
        return self[2](self[1](self[0](x)[0]))[0]


def main(rank, folder):
    def step(name, model, x):
        with fb.capture(model, folder / name) if rank == 1 else nullcontext():
            model(x).square().sum().backward()

    torch.manual_seed(0)
    whole = nn.Sequential(nn.Linear(8, 12, bias=False), nn.Tanh(), nn.Linear(12, 4, bias=False))
    x = torch.randn(6, 2, 8)
    own_tokens = x.chunk(2)[rank]
    mesh = init_device_mesh("cpu", (2,))
    step("whole", copy.deepcopy(whole), x)
    step("ddp", nn.parallel.DistributedDataParallel(copy.deepcopy(whole)), x)

    sharded = copy.deepcopy(whole)
    for module in (sharded[0], sharded):
        fully_shard(module, mesh=mesh)
    step("fsdp", sharded, x)

    split = parallelize_module(copy.deepcopy(whole), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    step("tensor", split, x)
    plan = {"0": ColwiseParallel(input_layouts=Shard(0)), "2": RowwiseParallel(output_layouts=Shard(0))}
    step("sequence", parallelize_module(copy.deepcopy(whole), mesh, plan), own_tokens)

    first = ColumnParallelLinear(whole[0].weight.chunk(2)[rank], mesh.get_group())
    second = RowParallelLinear(whole[2].weight.chunk(2, 1)[rank], mesh.get_group())
    step("megatron", Megatron([first, nn.Tanh(), second]), own_tokens)

    outputs = {"fsdp": fb.convert(sharded, "mxfp8")(x), "whole": fb.convert(whole, "mxfp8")(x)}
    save_file({name: y.detach() for name, y in outputs.items()}, folder / f"converted{rank}")
    try:
        fb.convert(split, "mxfp8")(x)
    except TypeError as error:
        (folder / f"refusal{rank}").write_text(str(error))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    rank = int(sys.argv[1])
    folder = Path(sys.argv[2])
    store = distributed.FileStore(str(folder / "store"), 2)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=2))
    main(rank, folder)
    distributed.barrier()
    distributed.destroy_process_group()
