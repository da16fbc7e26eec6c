"""A native PyTorch backend for Google's TPUs. Importing it gives the device `"tpu"` and `torch.tpu`."""

import torch

_TORCH_VERSION = "2.13.0"

if torch.__version__.split("+")[0] != _TORCH_VERSION:
    raise ImportError(
        f"torch-systolic is built for torch {_TORCH_VERSION}, but {torch.__version__} is installed. "
        f"Run `pip install torch=={_TORCH_VERSION}`."
    )

from torch_systolic._registration import register  # noqa: E402

register()
del register
