"""A native PyTorch backend for Google's TPUs. Importing it gives the device `"tpu"` and `torch.tpu`."""

import importlib.metadata

import torch

# The build wrote its torch into the requirements. Another one could crash the extension as it loads.
_TORCH_VERSION = next(
    each.removeprefix("torch==")
    for each in importlib.metadata.requires("torch-systolic") or []
    if each.startswith("torch==")
)

if torch.__version__.partition("+")[0] != _TORCH_VERSION:
    raise ImportError(
        f"torch-systolic is built for torch {_TORCH_VERSION}, but {torch.__version__} is installed. "
        f"Run `pip install torch=={_TORCH_VERSION}`, or build torch-systolic again from its source with "
        "`pip install --no-build-isolation .`"
    )

from torch_systolic._registration import register  # noqa: E402

register()
del importlib, register
