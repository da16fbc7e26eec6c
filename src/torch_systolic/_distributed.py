"""The default process group.

`init_process_group()` with no backend serves only the accelerator, so registering the device would take Gloo
away from programs that pass CPU tensors. This gives it back. There are no collectives on "tpu" tensors.
"""

import datetime

import torch
import torch.distributed as dist


def _create(
    store: "torch._C._distributed_c10d.Store", rank: int, size: int, timeout: datetime.timedelta
) -> dist.ProcessGroup:
    group = dist.ProcessGroup(store, rank, size)
    gloo = dist.ProcessGroup.BackendType.GLOO
    group._register_backend(torch.device("cpu"), gloo, dist.ProcessGroupGloo(store, rank, size, timeout))
    group._set_default_backend(gloo)
    return group


def register() -> None:
    if dist.is_available():
        dist.Backend.register_backend("tpu_dist", _create, devices=["tpu"])
