"""PyTorch's decompositions, for the operators that have no lowering.

Each is wrapped, on first need, as an operator with the schema of the one that it stands for. The
dispatcher then converts between C++ and Python values.
"""

import threading
from typing import Any

import torch

_NAMESPACE = "systolic_decomposed"
_library = torch.library.Library(_NAMESPACE, "FRAGMENT")
_lock = threading.Lock()


def define(name: str, overload: str) -> str:
    """Returns the qualified name of the operator that decomposes the given one, or "" if there is none."""
    from torch._decomp import decomposition_table

    namespace, base = name.split("::")
    if namespace != "aten":
        return ""
    op = getattr(getattr(torch.ops.aten, base), overload or "default")
    decomposition = decomposition_table.get(op)
    if decomposition is None:
        return ""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        try:
            result = decomposition(*args, **kwargs)
        except (AssertionError, NotImplementedError):
            result = NotImplemented
        # An operator that is called from within its own decomposition falls back.
        return op(*args, **kwargs) if result is NotImplemented else result

    own = f"of_{base}_{overload}"
    with _lock:
        if not hasattr(getattr(torch.ops, _NAMESPACE), own):
            schema = str(op._schema)
            _library.define(own + schema[schema.index("(") :])
            _library.impl(own, kernel, "PrivateUse1")
    return f"{_NAMESPACE}::{own}"
