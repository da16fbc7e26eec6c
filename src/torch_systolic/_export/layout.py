"""What writing and loading agree on."""

from typing import Any

from torch.utils import _pytree as pytree

FORMAT, VERSION = "systolic-export", 1
MANIFEST = "manifest.json"
PROGRAM = "program.mlir"
PROGRAM_FOR_TPU = "program.tpu.mlir"
WEIGHTS = "weights.safetensors"


def by_path(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's leaves, under names such as "args[0]['mask']"."""
    parts = {"args": args, "kwargs": kwargs}
    return {
        name + pytree.keystr(path): leaf
        for name, part in parts.items()
        for path, leaf in pytree.tree_leaves_with_path(part)
    }
