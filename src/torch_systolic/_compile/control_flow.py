"""PyTorch's higher-order operators for control flow, as branches and loops on the device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from torch_systolic import _C

Function = Callable[[Sequence[Tensor]], list[Tensor]]
_Subgraph = Callable[[GraphModule, Sequence[Any]], Function]


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    return [each for each in values if isinstance(each, Tensor)]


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
    return _C.loop(subgraph(condition, like), subgraph(body, like), list(state), _tensors(operands), 0)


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
    return _C.loop(lambda values: [values[0] < count], iterate, [first, *start, *ys], [*xs, *fixed], count)[
        1:
    ]


OPERATORS: dict[str, Callable[..., list[Tensor]]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
}
