"""Keeps a planned step from harming files. Its weights have no values, so what it saves is worthless.

Neither PyTorch nor Python has a hook that can skip a write, so functions are replaced for the while.
"""

import contextlib
import io
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import safetensors.torch  # noqa: F401
import torch

from torch_systolic._tools import tables

_CACHES = ("/.cache/", "__pycache__", "torchinductor", "/dev/")
_SAVERS = {"safetensors.torch": ["save_file"], "torch.distributed.checkpoint": ["save", "async_save"]}


def _skip(*_: Any, **__: Any) -> None:
    tables.progress("A plan saves nothing, and changes no file that was there.")


@contextlib.contextmanager
def protected() -> Iterator[None]:
    start, real_open, real_save = time.time(), open, torch.save

    def was_there(path: object) -> bool:
        if not isinstance(path, str | os.PathLike) or not os.path.exists(path):
            return False
        return os.path.getmtime(path) < start and not any(each in os.path.abspath(path) for each in _CACHES)

    def guarded(real: Callable[..., Any], moves: bool) -> Callable[..., Any]:
        def call(path: Any, *rest: Any, **options: Any) -> Any:
            if was_there(path) or (moves and (not os.path.lexists(path) or any(map(was_there, rest)))):
                return _skip()
            return real(path, *rest, **options)

        return call

    def open_(file: Any, mode: str = "r", *rest: Any, **options: Any) -> Any:
        return real_open(
            os.devnull if set(mode) & set("wa") and was_there(file) else file, mode, *rest, **options
        )

    def save(value: object, f: Any, *rest: Any, **options: Any) -> None:
        real_save(value, f, *rest, **options) if isinstance(f, io.BytesIO) else _skip()

    replacements: dict[str, Callable[..., Any]] = {
        "builtins.open": open_,
        "io.open": open_,
        "torch.save": save,
    }
    for name in ("os.remove", "os.unlink", "shutil.rmtree", "os.rename", "os.replace"):
        module, function = name.split(".")
        replacements[name] = guarded(getattr(__import__(module), function), function in ("rename", "replace"))
    replacements |= {
        f"{module}.{name}": _skip for module in _SAVERS.keys() & sys.modules for name in _SAVERS[module]
    }
    with contextlib.ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(mock.patch(name, replacement))
        yield
