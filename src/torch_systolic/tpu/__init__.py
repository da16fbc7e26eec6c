"""`torch.tpu`. Names follow `torch.cuda` wherever it has one."""

import sys
from types import ModuleType

from torch import Event, Stream

from torch_systolic._export.loading import load_exported
from torch_systolic._export.writing import export
from torch_systolic._kernels import stablehlo_op
from torch_systolic.tpu import _modes, pallas
from torch_systolic.tpu._devices import (
    _is_in_bad_fork,
    current_device,
    device,
    device_count,
    get_amp_supported_dtype,
    get_device_name,
    init,
    is_available,
    is_bf16_supported,
    is_initialized,
    set_device,
    synchronize,
)
from torch_systolic.tpu._inspection import Compile, ProgramReport, explain_compiles, stats, verify
from torch_systolic.tpu._memory import (
    empty_cache,
    max_memory_allocated,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_reserved,
    memory_stats,
    reset_accumulated_memory_stats,
    reset_peak_memory_stats,
    set_per_process_memory_fraction,
)
from torch_systolic.tpu._modes import EagerMode, Precision, precision
from torch_systolic.tpu._random import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from torch_systolic.tpu._streams import current_stream, default_stream, set_stream, stream

__all__ = [
    "Compile",
    "EagerMode",
    "Event",
    "Precision",
    "ProgramReport",
    "Stream",
    "_is_in_bad_fork",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "eager_mode",
    "empty_cache",
    "explain_compiles",
    "export",
    "get_amp_supported_dtype",
    "get_device_name",
    "get_rng_state",
    "get_rng_state_all",
    "init",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "load_exported",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "pallas",
    "precision",
    "reset_accumulated_memory_stats",
    "reset_peak_memory_stats",
    "seed",
    "seed_all",
    "set_device",
    "set_per_process_memory_fraction",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "stablehlo_op",
    "stats",
    "stream",
    "synchronize",
    "verify",
]

eager_mode: EagerMode


class _Module(ModuleType):
    # Activation checkpointing keeps the random state only for a module that has this.
    _initialized = property(lambda _: is_initialized())
    eager_mode = property(lambda _: _modes.get_eager_mode(), lambda _, mode: _modes.set_eager_mode(mode))


sys.modules[__name__].__class__ = _Module
