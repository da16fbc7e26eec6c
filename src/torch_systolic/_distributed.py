"""The process group "tpu_dist". It serves CPU tensors too, through Gloo.

`init_process_group()` with no backend asks only for the accelerator's, so registering the device would
otherwise take Gloo away from programs that never name it.
"""

import os
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from torch_systolic import _C, _slice

if dist.is_available():
    from torch._C import _distributed_c10d as c10d

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store, _DistributedBackendOptions

# With a process ID, which a fork changes, it tells this process from all others.
_TOKEN = os.urandom(16).hex()

planned_sizes: list[int] = []
"""Of the groups that were made during a plan. Their other ranks do not exist."""


def _is_one_process(store: "Store", rank: int, size: int) -> bool:
    own = f"{_TOKEN} {os.getpid()}"
    return all(each == own for each in _slice.share(c10d.PrefixStore("process", store), rank, size, own))


def _create(options: "_DistributedBackendOptions", _: object) -> dist.ProcessGroup:
    store, rank, size, timeout = options.store, options.group_rank, options.group_size, options.timeout
    for_tensors: c10d.Backend
    for_messages: c10d.Backend
    if _C.is_rehearsing():
        planned_sizes.append(size)
        for_tensors = for_messages = c10d.FakeProcessGroup._create_internal(rank, size)
        has_interconnect = True
    else:
        if _C.uses_chips() and not options.global_ranks_in_group:
            _slice.join(store, rank, size)
        store = _slice.fresh(store, rank, size)
        for_tensors, for_messages = (
            dist.ProcessGroupGloo(c10d.PrefixStore(prefix, store), rank, size, timeout)
            for prefix in ("cpu", "tpu")
        )
        has_interconnect = _C.uses_chips() or _is_one_process(store, rank, size)
    ranks = options.global_ranks_in_group or list(range(size))
    group = _C.new_process_group(store, for_messages, options.group_id, ranks, timeout, has_interconnect)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, for_tensors)
    return group


def register() -> None:
    if dist.is_available():
        _C.describe_launch(_slice.local_ranks(), _slice.join)
        for name in ("tpu_dist", "tpu"):
            dist.Backend.register_backend(name, _create, extended_api=True, devices=["tpu"])
