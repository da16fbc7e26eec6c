"""Trains one model in several ways. Start it with torchrun."""

import json
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torch_systolic  # noqa: F401

torch.tpu.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("tpu_dist")
rank, ranks = dist.get_rank(), dist.get_world_size()
mesh = init_device_mesh("tpu", (ranks,))


def train(spread, splits_batch):
    torch.manual_seed(0)  # Every rank makes the same weights and the same batch.
    model = spread(nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 16)).to("tpu"))
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    batch = torch.randn(32, 16)
    x = (batch.chunk(ranks)[rank] if splits_batch else batch).to("tpu")
    losses = []
    for _ in range(12):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), x.sin())
        loss.backward()
        optimizer.step()
        mean = loss.detach().clone()
        dist.all_reduce(mean, dist.ReduceOp.AVG)
        losses.append(mean.item())
    held = sum((p.to_local() if isinstance(p, DTensor) else p).numel() for p in model.parameters())
    return {"losses": losses, "held": held}


layout = {"0": ColwiseParallel(), "2": RowwiseParallel()}
results = {
    "One device": train(lambda model: model, splits_batch=False),
    "DDP": train(nn.parallel.DistributedDataParallel, splits_batch=True),
    "FSDP2": train(lambda model: fully_shard(model, mesh=mesh), splits_batch=True),
    "Tensor parallel": train(lambda model: parallelize_module(model, mesh, layout), splits_batch=False),
}
if rank == 0:
    print(json.dumps(results))
dist.destroy_process_group()
