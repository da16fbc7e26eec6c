"""Calls a graph's operators one by one, each on behalf of the user's line that it came from."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator, OperatorBase, OpOverload
from torch.fx import GraphModule, Node

from torch_systolic import _C, _kernels

_FRAME = re.compile(r'File "(.*)", line (\d+), in (\S+)')
_PYTORCH = os.path.dirname(torch.__file__) + os.sep


def is_capturable(module: GraphModule) -> bool:
    """Other libraries' operators may use any tensor and have any effect, so they are called every time."""

    def is_known(target: object) -> bool:
        if isinstance(target, HigherOrderOperator):
            return target.name() in _CONTROL_FLOW
        if not isinstance(target, OpOverload):
            return True
        is_pytorchs = target.namespace in ("aten", "prims") and "print" not in target.name()
        return is_pytorchs or target.name() in _kernels.NAMES

    graphs = [each.graph for each in module.modules() if isinstance(each, GraphModule)]
    return all(is_known(node.target) for graph in graphs for node in graph.nodes)


def _line_of(node: Node) -> str | None:
    frames = [each for each in _FRAME.findall(node.stack_trace or "") if not each[0].startswith(_PYTORCH)]
    return "{}:{}, in {}".format(*frames[-1]) if frames else None


def _laid_out_like(result: Any, traced: Any) -> Any:
    """The graph's views rely on the tracer's strides, which are not always eager mode's."""
    if isinstance(result, tuple | list) and isinstance(traced, tuple | list):
        return [_laid_out_like(*pair) for pair in zip(result, traced, strict=True)]
    if not isinstance(result, Tensor) or not isinstance(traced, Tensor) or result.dim() != traced.dim():
        return result
    strides = [each.node.hint or 0 if isinstance(each, torch.SymInt) else each for each in traced.stride()]
    order = sorted(range(result.dim()), key=lambda dim: -strides[dim])
    if 0 in strides or result.permute(order).is_contiguous():
        return result
    return result.permute(order).contiguous().permute([order.index(dim) for dim in range(result.dim())])


class Interpreter(torch.fx.Interpreter):
    def __init__(self, module: GraphModule, captures: bool = False) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._captures = captures

    def run_node(self, n: Node) -> Any:
        if n.op != "call_function":
            return super().run_node(n)
        outer = _C.set_site(line := _line_of(n))
        try:
            result = super().run_node(n)
            is_new = not isinstance(n.target, OpOverload) or not any(
                each.alias_info for each in n.target._schema.returns
            )
            return (
                _laid_out_like(result, n.meta.get("val"))
                if is_new and isinstance(n.target, OperatorBase)
                else result
            )
        except Exception as error:
            if line and error.args and isinstance(error.args[0], str) and "recorded at" not in error.args[0]:
                error.args = (f"{error.args[0]}\n  {n.target} recorded at {line}", *error.args[1:])
            raise
        finally:
            _C.set_site(outer)

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._captures and isinstance(target, HigherOrderOperator) and target.name() in _CONTROL_FLOW:
            return _CONTROL_FLOW[target.name()](self._subgraph, *args, **kwargs)
        return target(*args, **kwargs)

    def _subgraph(self, module: GraphModule, like: Sequence[Any]) -> "_Function":
        return functools.partial(_call, type(self)(module, captures=True), like)


_Function = Callable[[Sequence[Tensor]], list[Tensor]]
_Subgraph = Callable[[GraphModule, Sequence[Any]], _Function]


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    return [each for each in values if isinstance(each, Tensor)]


def _call(interpreter: Interpreter, like: Sequence[Any], tensors: Sequence[Tensor]) -> list[Tensor]:
    """Runs a subgraph on `like`, with `tensors` in place of those there."""
    rest = iter(tensors)
    results = interpreter.run(*(next(rest) if isinstance(each, Tensor) else each for each in like))
    return [results] if isinstance(results, Tensor) else list(results)


def _cond(
    subgraph: _Subgraph, condition: Any, if_true: GraphModule, if_false: GraphModule, operands: Sequence[Any]
) -> list[Tensor]:
    branches = subgraph(if_true, operands), subgraph(if_false, operands)
    if isinstance(condition, Tensor):
        return _C.branch(condition, *branches, _tensors(operands))
    return branches[not condition](_tensors(operands))


def _while_loop(
    subgraph: _Subgraph,
    condition: GraphModule,
    body: GraphModule,
    state: Sequence[Any],
    operands: Sequence[Any],
) -> list[Tensor]:
    like = [*state, *operands]
    return _C.loop(subgraph(condition, like), subgraph(body, like), list(state), _tensors(operands))


def _scan(
    subgraph: _Subgraph,
    body: GraphModule,
    start: Sequence[Tensor],
    xs: Sequence[Tensor],
    operands: Sequence[Any],
) -> list[Tensor]:
    step, fixed, carried, count = (
        subgraph(body, [*start, *xs, *operands]),
        _tensors(operands),
        len(start),
        len(xs[0]),
    )
    # This call gives only the results' shapes, and is not computed.
    ys = [
        each.new_empty(count, *each.shape) for each in step([*start, *(x[0] for x in xs), *fixed])[carried:]
    ]

    def iterate(values: Sequence[Tensor]) -> list[Tensor]:
        index, *rest = values
        carry, stacks, inputs = rest[:carried], rest[carried : carried + len(ys)], rest[carried + len(ys) :]
        results = step(
            [*carry, *(x.index_select(0, index)[0] for x in inputs[: len(xs)]), *inputs[len(xs) :]]
        )
        stacks = [y.index_put((index,), each) for y, each in zip(stacks, results[carried:], strict=True)]
        return [index + 1, *results[:carried], *stacks]

    first = xs[0].new_zeros(1, dtype=torch.int32)
    return _C.loop(lambda values: [values[0] < count], iterate, [first, *start, *ys], [*xs, *fixed])[1:]


_CONTROL_FLOW: dict[str, Callable[..., list[Tensor]]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
}
