"""Every operator with a lowering agrees with the CPU on PyTorch's own samples."""

import random
from fnmatch import fnmatch

import pytest
import torch
from support import assert_matches, needs_libtpu
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

LOWERED = {
    name.removeprefix("aten::").split(".")[0].strip("_")
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1")
}
# Entries that reach lowerings under other names.
THROUGH_OTHERS = {
    *(
        "__getitem__",
        "index_put",
        "matmul",
        "einsum",
        "softmax",
        "log_softmax",
        "linear",
        "cross_entropy",
        "nll_loss",
    ),
    *("layer_norm", "rms_norm", "batch_norm", "group_norm", "scaled_dot_product_attention", "vector_norm"),
    *(
        f"{name}{rank}d"
        for name in ("conv", "conv_transpose", "max_pool", "avg_pool", "adaptive_avg_pool")
        for rank in (1, 2, 3)
    ),
}
# Their values are not defined. test_random.py has the random ones.
UNDEFINED = {
    "empty",
    "empty_strided",
    "resize_",
    "uniform",
    "normal",
    "exponential",
    "bernoulli",
    "multinomial",
}


KNOWN_FAILURES = {
    "digamma-float32": "its gradient falls back, since XLA's polygamma is wrong for negative numbers",
    "unique-*": "with a dim, it falls back",
    "nn.functional.embedding-bfloat16": "with max_norm, it falls back",
    "nn.functional.conv_transpose[23]d-bfloat16": "the CPU accumulates in bfloat16",
    "topk-bfloat16": "the order of ties is unspecified",
    "topk-int64": "the order of ties is unspecified",
}


INTERPOLATIONS = {
    f"nn.functional.interpolate.{mode}" for mode in ("nearest", "linear", "bilinear", "trilinear")
}


def is_covered(op):
    if op.full_name in INTERPOLATIONS:
        return True
    base = op.name.split(".")[-1]
    return (
        base not in UNDEFINED
        and not op.name.startswith("sparse.")
        and (base.strip("_") in LOWERED or base in THROUGH_OTHERS)
    )


def entries(dtype):
    for op in op_db:
        if is_covered(op) and dtype in op.supported_dtypes("cpu"):
            name = f"{op.full_name}-{str(dtype).removeprefix('torch.')}"
            reasons = [why for pattern, why in KNOWN_FAILURES.items() if fnmatch(name, pattern)]
            marks = [pytest.mark.xfail(reason=why, strict=True) for why in reasons]
            yield pytest.param(op, dtype, id=name, marks=marks)


def twin(tensor):
    """The same view of the same storage, on the device."""
    base = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()).to("tpu")
    view = base.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return view.detach().requires_grad_(tensor.requires_grad)


def results_and_gradients(op, arguments):
    first, args, kwargs = arguments
    results = [x for x in tree_leaves(op(first, *args, **kwargs)) if isinstance(x, torch.Tensor | bool)]
    outputs = [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad]
    inputs = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor) and x.requires_grad]
    if not outputs:
        return results
    weights = [torch.linspace(1, 2, x.numel()).view(x.shape).to(x.dtype).to(x.device) for x in outputs]
    return results, torch.autograd.grad(outputs, inputs, weights, allow_unused=True)


def compare(op, dtype, most):
    differentiable = op.supports_autograd and dtype in (torch.float32, torch.float64)
    samples = [
        sample
        for sample in op.sample_inputs("cpu", dtype, requires_grad=differentiable)
        if not sample.kwargs.get("dropout_p") and not sample.kwargs.get("sparse")
    ]
    expected, actual = [], []
    for sample in random.Random(0).sample(samples, min(most, len(samples))):
        arguments = sample.input, sample.args, sample.kwargs
        first, args, kwargs = tree_map_only(torch.Tensor, twin, arguments)
        if "device" in kwargs:
            kwargs["device"] = "tpu"
        actual.append(results_and_gradients(op, (first, args, kwargs)))
        expected.append(results_and_gradients(op, arguments))
    tolerance = 5e-2 if dtype.itemsize == 2 else 1e-3
    assert_matches(
        actual, expected, **({"rtol": tolerance, "atol": tolerance} if dtype.is_floating_point else {})
    )


@pytest.mark.parametrize(("op", "dtype"), list(entries(torch.float32)))
def test_a_few_samples(op, dtype):
    compare(op, dtype, most=4)


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
@pytest.mark.parametrize("bias", [True, False])
def test_recurrent_cells_which_have_no_entry(kind, bias):
    def compute(layer, x):
        output = layer.to(x.device)(x)[0]
        return output.detach(), torch.autograd.grad(output.sin().sum(), list(layer.parameters()))

    layer, x = kind(3, 5, bias=bias), torch.randn(3, 2, 3)
    expected = compute(layer, x)
    assert_matches(compute(layer, x.to("tpu")), expected)


@pytest.mark.full
@needs_libtpu
@pytest.mark.parametrize(
    ("op", "dtype"),
    [entry for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.bool) for entry in entries(dtype)],
)
def test_more_samples_and_dtypes_also_compile_for_a_tpu(op, dtype):
    with torch.tpu.verify("v6e:2x2"):
        compare(op, dtype, most=20)
