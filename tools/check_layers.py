"""Checks that a layer includes only those before it, and that the lower layers know nothing of PyTorch."""

import re
import sys
from pathlib import Path

LAYERS = [
    "base",
    "hlo",
    "pjrt",
    "runtime",
    "graph",
    "lowering",
    "device",
    "aten",
    "distributed",
    "profiler",
    "bindings",
]
# A lowering never sees a buffer.
FORBIDDEN = {"lowering": {"pjrt", "runtime", "graph"}}
PYTORCH = {"ATen", "c10", "torch"}


def allowed(layer: str) -> set[str]:
    position = LAYERS.index(layer)
    folders = set(LAYERS[: position + 1]) - FORBIDDEN.get(layer, set())
    if position >= LAYERS.index("device"):
        folders |= PYTORCH
    return folders | {"pybind11"} if layer == "bindings" else folders


def main() -> int:
    known = {*LAYERS, *PYTORCH, "pybind11"}
    mistakes = [
        f"{path}: {path.parent.name} may not include from {folder}"
        for path in sorted((Path(__file__).parent.parent / "csrc").glob("*/*"))
        for folder in re.findall(r'^#include ["<](\w+)/', path.read_text(), re.MULTILINE)
        if folder in known - allowed(path.parent.name)
    ]
    print("\n".join(mistakes) or "Every include points to an earlier layer.")
    return bool(mistakes)


if __name__ == "__main__":
    sys.exit(main())
