"""The account of device memory. Reading it launches what is pending, so that every tensor is counted."""

from typing import Any

import torch

from torch_systolic import _C
from torch_systolic.tpu._devices import Device, index_of


def memory_stats(device: Device = None) -> dict[str, Any]:
    return torch.accelerator.memory_stats(index_of(device))


def memory_allocated(device: Device = None) -> int:
    return torch.accelerator.memory_allocated(index_of(device))


def max_memory_allocated(device: Device = None) -> int:
    return torch.accelerator.max_memory_allocated(index_of(device))


def memory_reserved(device: Device = None) -> int:
    return torch.accelerator.memory_reserved(index_of(device))


def max_memory_reserved(device: Device = None) -> int:
    return torch.accelerator.max_memory_reserved(index_of(device))


def reset_peak_memory_stats(device: Device = None) -> None:
    torch.accelerator.reset_peak_memory_stats(index_of(device))


def reset_accumulated_memory_stats(device: Device = None) -> None:
    torch.accelerator.reset_accumulated_memory_stats(index_of(device))


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """The free and the total bytes."""
    return torch.accelerator.get_memory_info(index_of(device))


def set_per_process_memory_fraction(fraction: float, device: Device = None) -> None:
    """Beyond this share of the total, `torch.OutOfMemoryError` is raised."""
    _C.set_memory_fraction(fraction, index_of(device))


def empty_cache() -> None:
    torch.accelerator.empty_cache()
