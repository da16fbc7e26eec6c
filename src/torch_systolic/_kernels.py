"""Users' own kernels as PyTorch custom operators."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef

from torch_systolic import _C
from torch_systolic._stablehlo import Module

NAMES: set[str] = set()
"""Of the operators defined here, which do nothing but record a kernel."""

Signature = tuple[Any, ...]
"""A call's arguments, with a `(dtype, shape)` for each tensor."""


def define(
    name: str,
    parameters: Sequence[tuple[str, str]],
    results: int,
    lower: Callable[[Signature], tuple[Module, Module | None]],
    defaults: Sequence[Any] = (),
    narrows: bool = False,
) -> CustomOpDef:
    """`parameters` are schema types and names. `lower` gives a call's module, and any other for TPUs.

    With `narrows`, the module may take int32 for an int64 tensor.
    """

    @functools.lru_cache(maxsize=1024)
    def lowered(signature: Signature) -> tuple[Module, _C.ForeignKernel]:
        module, for_tpu = lower(signature)
        if len(module.results) != results:
            raise ValueError(f"{name} was declared with {results} results, but gives {len(module.results)}.")
        return module, module.kernel(name, for_tpu)

    def find(args: Sequence[Any]) -> tuple[Module, _C.ForeignKernel]:
        args = [*args, *defaults[len(args) :]]  # The dispatcher leaves those out.
        # Under torch.compile, int() makes a graph for each size.
        return lowered(
            tuple(
                (each.dtype, tuple(map(int, each.shape)))
                if isinstance(each, Tensor)
                else int(each)
                if isinstance(each, torch.SymInt)
                else each
                for each in args
            )
        )

    def packed(outputs: list[Tensor]) -> Tensor | tuple[Tensor, ...]:
        return outputs[0] if results == 1 else tuple(outputs)

    def run(*args: Any) -> Tensor | tuple[Tensor, ...]:
        (module, kernel), tensors = find(args), [each for each in args if isinstance(each, Tensor)]
        if narrows:
            tensors = [each.to(dtype) for each, (dtype, _) in zip(tensors, module.parameters, strict=True)]
        return packed(kernel(tensors))

    def fake(*args: Any) -> Tensor | tuple[Tensor, ...]:
        device = next((each.device for each in args if isinstance(each, Tensor)), torch.device("tpu"))
        return packed(
            [torch.empty(shape, dtype=dtype, device=device) for dtype, shape in find(args)[0].results]
        )

    declared = [" ".join(each) for each in parameters]
    for index, default in enumerate(defaults):
        if default is not inspect.Parameter.empty:
            declared[index] += f"={default!r}"
    schema = f"({', '.join(declared)}) -> ({', '.join(['Tensor'] * results)})"
    op = torch.library.custom_op(name, run, mutates_args=(), schema=schema)
    op.register_fake(fake)
    NAMES.add(name)
    return op


def stablehlo_op(name: str, source: str | Callable[..., str], *, outputs: int = 1) -> CustomOpDef:
    """Defines the operator `name`, such as "mylib::scale", whose kernel is the `@main` of a StableHLO module.

    `source` is the module's text. Or it is a function that makes the text from tensors on the meta
    device, for a kernel that has `outputs` results. `register_autograd` gives the operator a backward.
    """
    if isinstance(source, str):
        module = Module.parse(source)
        parameters = [("Tensor", f"x{i}") for i in range(len(module.parameters))]
        return define(name, parameters, len(module.results), lambda _: (module, None))

    def lower(signature: Signature) -> tuple[Module, None]:
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            tensors = [torch.empty(shape, dtype=dtype, device="meta") for dtype, shape in signature]
        return Module.parse(source(*tensors)), None

    names = list(inspect.signature(source).parameters)
    return define(name, [("Tensor", each) for each in names], outputs, lower)
