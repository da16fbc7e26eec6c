"""One process for each chip. libtpu reads its place among them from the environment, when it is loaded."""

import math
import os
import re
import socket
import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

import _systolic_autoload
from torch_systolic import _C

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

_lock = threading.Lock()
_store: "Store | None" = None  # Kept once it has served, since on rank 0 it may be the server.


def local_ranks() -> int:
    """How many processes the launcher has started on this host."""
    count = os.environ.get("LOCAL_WORLD_SIZE", "")
    return min(max(int(count), 1), 127) if count.isdecimal() else 1


def share(store: "Store", rank: int, size: int, own: str) -> list[str]:
    """What each rank passed."""
    store.set(str(rank), own)
    return [store.get(str(each)).decode() for each in range(size)]


def fresh(store: "Store", rank: int, size: int) -> "Store":
    """A part of the store with no keys from before a restart. torchrun's store outlives its workers.

    The count of restarts would not do as a prefix, since hosts differ in it. Rank 0 draws one, and hands
    it to each rank under a name which that rank has drawn.
    """
    from torch._C._distributed_c10d import PrefixStore

    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return store
    token = os.urandom(8).hex()
    deadline = time.monotonic() + store.timeout.total_seconds()  # type: ignore[attr-defined]
    if rank > 0:
        store.set(f"asking {rank}", token)
        token = store.get(f"answer {token}").decode()
        store.set(f"{token} reached {rank}", "")
    waiting = list(range(1, size)) if rank == 0 else []
    while waiting := [other for other in waiting if not store.check([f"{token} reached {other}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"The ranks {waiting} did not join the process group in time.")
        for other in waiting:
            store.set(f"answer {store.get(f'asking {other}').decode()}", token)
        time.sleep(0.005)
    return PrefixStore(token, store)


def bounds(generation: str, processes: int, settings: Mapping[str, str]) -> str:
    """The grid of chips that the processes form."""
    if given := settings.get("TPU_PROCESS_BOUNDS"):
        return given
    cores = [2] if generation == "v7" else []  # Each of its chips is two devices.
    chips = processes // math.prod(cores)

    def numbers(name: str) -> list[int]:
        found = [int(each) for each in re.findall(r"\d+", settings.get(name, ""))]
        return [*found, 1, 1, 1][:3]

    hosts, per_host = numbers("TPU_HOST_BOUNDS"), numbers("TPU_CHIPS_PER_HOST_BOUNDS")
    usual = [1, 1, 1]
    for doubling in range(chips.bit_length() - 1):
        # Slices are as near to a square, or a cube, as they can be, and grow along their last axis first.
        is_flat = generation in ("v5e", "v6e") or doubling < 2
        usual[min((1, 0) if is_flat else (2, 1, 0), key=lambda axis: usual[axis])] *= 2
    for grid in (numbers("TPU_TOPOLOGY"), [a * b for a, b in zip(hosts, per_host, strict=True)], usual):
        if math.prod(grid + cores) == processes:
            return ",".join(map(str, grid + cores))
    raise ValueError(
        f"{processes} processes form no usual slice of TPU {generation}. Start one for each chip, or set "
        "TPU_PROCESS_BOUNDS to the grid of chips, such as 2,2,1."
    )


def flags(settings: Mapping[str, str]) -> str:
    """Ranks launch different programs between their collectives, which a barrier would take for a mistake."""
    given, barrier = settings.get("LIBTPU_INIT_ARGS", ""), "--xla_tpu_use_enhanced_launch_barrier"
    return given if barrier in given else f"{given} {barrier}=false".strip()


def environment(
    generation: str, chips: int, rank: int, addresses: list[str], settings: Mapping[str, str]
) -> dict[str, str]:
    """libtpu's variables for a rank, on a host with so many chips. `addresses` has each rank's host:port."""
    hosts = [address.rpartition(":")[0] for address in addresses]
    if (neighbours := hosts.count(hosts[rank])) > chips:
        raise ValueError(f"This host has {chips} TPU chips, too few for {neighbours} processes.")
    place = hosts[:rank].count(hosts[rank])
    allowed = (settings.get("TPU_VISIBLE_CHIPS") or settings.get("TPU_VISIBLE_DEVICES") or "").split(",")
    chip = allowed[place % len(allowed)] or str(place)
    grid = bounds(generation, len(addresses), settings)
    single = re.sub(r"\d+", "1", grid)
    return {
        "CLOUD_TPU_TASK_ID": str(rank),
        "TPU_VISIBLE_CHIPS": chip,
        "TPU_VISIBLE_DEVICES": chip,
        "TPU_PROCESS_BOUNDS": grid,
        "TPU_HOST_BOUNDS": grid,
        "TPU_CHIPS_PER_PROCESS_BOUNDS": single,
        "TPU_CHIPS_PER_HOST_BOUNDS": single,
        "TPU_PROCESS_ADDRESSES": ",".join(addresses),
        "TPU_PROCESS_PORT": addresses[rank].rpartition(":")[2],
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        "SKIP_MEGASCALE_PJRT_CLIENT": "true",
        "LIBTPU_INIT_ARGS": flags(settings),
    }


def _addresses(store: "Store", rank: int, size: int) -> list[str]:
    from torch._C._distributed_c10d import PrefixStore

    # The port is held until every rank has chosen, so that no two choose the same.
    with socket.socket() as held:
        held.bind(("", 0))
        own = f"{socket.gethostname()}:{held.getsockname()[1]}"
        return share(fresh(PrefixStore("slice", store), rank, size), rank, size, own)


def join(store: "Store | None" = None, rank: int = 0, size: int = 1) -> None:
    """Agrees with the other ranks on the slice, once, unless libtpu is running or was set up by hand.

    Under a launcher its variables are used, since the device may be used before there is a process group.
    """
    from torch.distributed.rendezvous import rendezvous

    global _store
    chips = _systolic_autoload.tpu_chips()
    with _lock:
        if _store is not None or not chips or _C.is_started() or os.environ.get("TPU_PROCESS_ADDRESSES"):
            return
        if all(os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
            store, rank, size = next(rendezvous("env://"))
        if store is not None and size > 1:
            os.environ.update(
                environment(chips[0], len(chips), rank, _addresses(store, rank, size), os.environ)
            )
            _store = store
