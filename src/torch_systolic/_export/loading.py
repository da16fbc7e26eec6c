"""An export's folder as a function."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from torch_systolic._export import layout
from torch_systolic._stablehlo import Module
from torch_systolic.tpu._devices import Device, index_of


class _Loaded:
    def __init__(self, folder: Path, manifest: dict[str, Any], device: torch.device) -> None:
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        try:
            stored = load_file(folder / layout.WEIGHTS)
        except SafetensorError as error:
            raise ValueError(f"{folder / layout.WEIGHTS} is damaged: {error}") from error
        self._manifest, self._device = manifest, device
        self.weights = {
            each["name"]: stored[each["name"]].to(device)
            for each in manifest["arguments"]
            if each["kind"] == "weight"
        }
        checks = [
            (each["is_index"], each["message"]) for each in manifest["results"] if each["kind"] == "check"
        ]
        module, for_tpu = (
            Module.parse((folder / name).read_text()) for name in (layout.PROGRAM, layout.PROGRAM_FOR_TPU)
        )
        self._kernel = module.kernel(f"The program in {folder}", for_tpu, checks)
        self._structure: pytree.TreeSpec | None
        try:
            self._structure = pytree.treespec_loads(manifest["output_structure"])
        except (NotImplementedError, ImportError):  # It has a class from the model's source.
            self._structure = None

    def _inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        given, paths = layout.by_path(args, kwargs), self._manifest["inputs"]
        if set(given) != set(paths):
            raise TypeError(f"The program takes {', '.join(paths)}, but got {', '.join(given) or 'nothing'}.")
        inputs = [given[path] for path in paths]
        constants = self._manifest["constant_inputs"]
        for index, value in enumerate(inputs):
            is_constant = str(index) in constants
            if isinstance(value, Tensor) == is_constant or (is_constant and constants[str(index)] != value):
                before = repr(constants[str(index)]) if is_constant else "a tensor"
                raise ValueError(f"{paths[index]} was {before} at export, but is {value!r}.")
        return inputs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self._inputs(args, kwargs)

        def argument(entry: dict[str, Any]) -> Any:
            if entry["kind"] == "random":
                return torch.randint(-(2**31), 2**31, (), dtype=torch.int32, device=self._device)
            return inputs[entry["index"]] if entry["kind"] == "input" else self.weights[entry["name"]]

        arguments = [argument(entry) for entry in self._manifest["arguments"]]
        outputs = {int(index): value for index, value in self._manifest["constant_outputs"].items()}
        for entry, result in zip(
            self._manifest["results"], self._kernel(arguments), strict=False
        ):  # The checks give none.
            if entry["kind"] == "update":
                arguments[entry["argument"]].detach().copy_(result)
            else:
                outputs[entry["index"]] = result
        leaves = tuple(outputs[index] for index in sorted(outputs))
        return leaves if self._structure is None else pytree.tree_unflatten(leaves, self._structure)


def load_exported(folder: str | os.PathLike[str], device: Device = None) -> _Loaded:
    """What `export` wrote, as a function of tensors on `device`. Its `weights` are by name."""
    path = Path(folder, layout.MANIFEST)
    try:
        manifest = json.loads(path.read_bytes())
        is_ours = manifest["format"] == layout.FORMAT
    except (ValueError, KeyError, TypeError):
        is_ours = False
    if not is_ours:
        raise ValueError(f"{path} is damaged, or was not written by torch.tpu.export.")
    if manifest.get("version") != layout.VERSION:
        raise ValueError(f"{path} has version {manifest.get('version')}, which needs a newer torch-systolic.")
    try:
        return _Loaded(Path(folder), manifest, torch.device("tpu", index_of(device)))
    except KeyError as error:
        raise ValueError(f"The export in {folder} is damaged: it lacks {error}.") from error
