"""Tells the device where an optimizer's step begins and ends."""

import weakref

import torch
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torch_systolic import _C

# For each optimizer that has begun a step, the parameters that get their state in its present one.
_new_state: weakref.WeakKeyDictionary[Optimizer, list[torch.Tensor]] = weakref.WeakKeyDictionary()


def _begin_step(optimizer: Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling():
        return
    _C.begin_step(sum(len(group["params"]) for group in optimizer.param_groups))
    if optimizer not in _new_state:
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        _new_state[optimizer] = [each for each in parameters if not optimizer.state.get(each)]
        for device in {each.device for each in _new_state[optimizer]}:
            if device.type == "tpu":
                _C.expect_new_state(device.index)


def _end_step(optimizer: Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling():
        return
    try:
        _C.end_step()
    except torch.OutOfMemoryError:
        # State such as a first momentum has no earlier value to go back to.
        for parameter in _new_state.pop(optimizer, []):
            optimizer.state.pop(parameter, None)
        raise
    _new_state[optimizer] = []


def forget(optimizer: Optimizer) -> None:
    """Its next step is taken for its first."""
    _new_state.pop(optimizer, None)


def register() -> None:
    register_optimizer_step_pre_hook(_begin_step)
    register_optimizer_step_post_hook(_end_step)
