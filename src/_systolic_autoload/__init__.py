"""Runs during every `import torch`, and imports Systolic only where it is wanted.

A registered backend becomes PyTorch's accelerator, which changes programs that never name it. This is a
package of its own because importing any part of `torch_systolic` registers the device.
"""

import os
import warnings
from pathlib import Path

PCI_DEVICES = "/sys/bus/pci/devices"

_GOOGLE = "0x1ae0"
_TPUS = {"0x005e": "v4", "0x0062": "v5p", "0x0063": "v5e", "0x006f": "v6e", "0x0076": "v7"}


def tpu_chips() -> list[str]:
    """The generation of each TPU on the PCI bus. Google's network and disk devices have the same vendor."""

    def read(device: Path, field: str) -> str:
        try:
            return (device / field).read_text(errors="replace").strip()
        except OSError:
            return ""

    kinds = [
        read(device, "device") for device in Path(PCI_DEVICES).glob("*") if read(device, "vendor") == _GOOGLE
    ]
    return [_TPUS[kind] for kind in kinds if kind in _TPUS]


def autoload() -> None:
    # An exception here would break `import torch` for the whole environment.
    try:
        if os.environ.get("SYSTOLIC_PLUGIN") or tpu_chips():
            import torch_systolic  # noqa: F401
    except Exception as error:
        warnings.warn(f'The "tpu" device is not available: {error}', stacklevel=1)
