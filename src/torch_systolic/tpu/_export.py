"""A `torch.export` program as StableHLO and safetensors, and back. docs/export.md has the format."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from torch_systolic import _C
from torch_systolic._stablehlo import Module
from torch_systolic.tpu._devices import Device, index_of

_FORMAT, _VERSION = "systolic-export", 1
_MANIFEST, _PROGRAM, _PROGRAM_FOR_TPU, _WEIGHTS = (
    "manifest.json",
    "program.mlir",
    "program.tpu.mlir",
    "weights.safetensors",
)


def _by_path(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's leaves, under names such as "args[0]['mask']"."""
    parts = {"args": args, "kwargs": kwargs}
    return {
        name + pytree.keystr(path): leaf
        for name, part in parts.items()
        for path, leaf in pytree.tree_leaves_with_path(part)
    }


def _describe(program: "torch.export.ExportedProgram") -> tuple[dict[str, Any], list[Any], dict[str, Tensor]]:
    """The manifest's entries for the graph's inputs and updates, the inputs' values, and the weights."""
    from torch.export.graph_signature import InputKind, OutputKind

    args, kwargs = program.example_inputs
    keywords = program.call_spec.in_spec.child(1).context
    examples = _by_path(args, {name: kwargs[name] for name in keywords})
    inputs, values, places, constants = iter(enumerate(examples.values())), [], {}, {}
    arguments: list[dict[str, Any]] = []
    weights: dict[str, Tensor] = {}
    entry: dict[str, Any]
    for spec in program.graph_signature.input_specs:
        if spec.kind == InputKind.USER_INPUT:
            index, value = next(inputs)
            entry = {"kind": "input", "index": index}
        else:
            value = (program.state_dict | program.constants).get(spec.target)
            if not isinstance(value, Tensor):
                raise NotImplementedError(
                    f"{spec.arg.name} is a {spec.kind.name.lower()}, which has no form in StableHLO."
                )
            tied = (
                name
                for name, other in weights.items()
                if other.data_ptr() == value.data_ptr() and other.is_set_to(value)
            )
            entry = {"kind": "weight", "name": next(tied, spec.target)}
            weights[entry["name"]] = value
        values.append(value)
        if isinstance(value, Tensor):
            places[spec.kind == InputKind.USER_INPUT, spec.target or spec.arg.name] = len(arguments)
            arguments.append(entry)
        else:
            constants[index] = value

    updates = [spec for spec in program.graph_signature.output_specs if spec.kind != OutputKind.USER_OUTPUT]
    results = [
        {"kind": "update", "argument": places[spec.kind == OutputKind.USER_INPUT_MUTATION, spec.target]}
        for spec in updates
    ]
    return (
        {
            "arguments": arguments,
            "results": results,
            "constant_inputs": constants,
            "inputs": list(examples),
        },
        values,
        weights,
    )


def export(program: "torch.export.ExportedProgram", folder: str | os.PathLike[str]) -> None:
    """Writes `program`, at the sizes of its example inputs, into `folder`."""
    from safetensors.torch import save_file

    from torch_systolic._compile.interpreter import Interpreter

    if not isinstance(program, torch.export.ExportedProgram):
        raise TypeError(f"Expected the result of torch.export.export, but got a {type(program).__name__}.")
    if program.example_inputs is None:
        raise ValueError("The program has no example inputs to take its sizes from.")
    device = torch.device("tpu", index_of(None))

    class OnDevice(Interpreter):
        def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            args, kwargs = pytree.tree_map_only(torch.device, lambda _: device, (args, kwargs))
            return super().call_function(target, args, kwargs)

    examples, program = program.example_inputs, program.run_decompositions({})
    program.example_inputs = examples
    manifest, values, weights = _describe(program)
    updates, manifest["constant_outputs"] = len(manifest["results"]), {}

    def run(tensors: list[Tensor]) -> list[Tensor]:
        rest = iter(tensors)
        outputs = OnDevice(program.graph_module, captures=True).run(
            *(next(rest) if isinstance(each, Tensor) else each for each in values)
        )
        for index, output in enumerate(outputs[updates:]):
            if isinstance(output, Tensor):
                manifest["results"].append({"kind": "output", "index": index})
            else:
                manifest["constant_outputs"][index] = output
        return [each for each in outputs if isinstance(each, Tensor)]

    with torch.no_grad():
        stand_ins = [torch.empty_like(each, device=device) for each in values if isinstance(each, Tensor)]
        text, text_for_tpu, key_words, constants, checks = _C.export_function(stand_ins, run, device.index)
    constant_weights = {f"(constant {index})": each for index, each in enumerate(constants)}
    manifest["arguments"] += [{"kind": "random"}] * key_words + [
        {"kind": "weight", "name": name} for name in constant_weights
    ]
    manifest["results"] += [
        {"kind": "check", "is_index": is_index, "message": message} for is_index, message in checks
    ]
    manifest["output_structure"] = pytree.treespec_dumps(program.call_spec.out_spec)

    # A failure leaves an earlier export as it was.
    Path(folder).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as name:
        scratch = Path(name)
        stored = {
            name: each.detach().to("cpu", copy=True).contiguous()
            for name, each in (weights | constant_weights).items()
        }
        save_file(stored, scratch / _WEIGHTS)
        (scratch / _PROGRAM).write_text(text)
        (scratch / _PROGRAM_FOR_TPU).write_text(text_for_tpu)
        (scratch / _MANIFEST).write_text(
            json.dumps({"format": _FORMAT, "version": _VERSION, **manifest}, indent=1)
        )
        for file in (_WEIGHTS, _PROGRAM, _PROGRAM_FOR_TPU, _MANIFEST):
            os.replace(scratch / file, Path(folder, file))


class _Loaded:
    def __init__(self, folder: Path, manifest: dict[str, Any], device: torch.device) -> None:
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        try:
            stored = load_file(folder / _WEIGHTS)
        except SafetensorError as error:
            raise ValueError(f"{folder / _WEIGHTS} is damaged: {error}") from error
        self._manifest, self._device = manifest, device
        self.weights = {
            each["name"]: stored[each["name"]].to(device)
            for each in manifest["arguments"]
            if each["kind"] == "weight"
        }
        checks = [
            (each["is_index"], each["message"]) for each in manifest["results"] if each["kind"] == "check"
        ]
        module, for_tpu = (Module.parse((folder / name).read_text()) for name in (_PROGRAM, _PROGRAM_FOR_TPU))
        self._kernel = module.kernel(f"The program in {folder}", for_tpu, checks)
        self._structure: pytree.TreeSpec | None
        try:
            self._structure = pytree.treespec_loads(manifest["output_structure"])
        except (NotImplementedError, ImportError):  # It has a class from the model's source.
            self._structure = None

    def _inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        given, paths = _by_path(args, kwargs), self._manifest["inputs"]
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
    path = Path(folder, _MANIFEST)
    try:
        manifest = json.loads(path.read_bytes())
        is_ours = manifest["format"] == _FORMAT
    except (ValueError, KeyError, TypeError):
        is_ours = False
    if not is_ours:
        raise ValueError(f"{path} is damaged, or was not written by torch.tpu.export.")
    if manifest.get("version") != _VERSION:
        raise ValueError(f"{path} has version {manifest.get('version')}, which needs a newer torch-systolic.")
    try:
        return _Loaded(Path(folder), manifest, torch.device("tpu", index_of(device)))
    except KeyError as error:
        raise ValueError(f"The export in {folder} is damaged: it lacks {error}.") from error
