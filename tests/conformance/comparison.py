"""Giving the device what the CPU gets, and judging what comes back."""

import random

import torch
from torch.utils._pytree import tree_leaves, tree_map


class Inapplicable(Exception):
    """The CPU itself runs none of a case's samples, so the case is not counted."""


def some(samples, most):
    samples = list(samples)
    return samples if most is None or len(samples) <= most else random.Random(0).sample(samples, most)


def twins(tree, device):
    """The same views of the same storages, on the device."""
    storages, tensors = {}, {}

    def twin(x):
        if isinstance(x, torch.device) or (isinstance(x, str) and x == "cpu"):
            return type(x)(device)
        if not isinstance(x, torch.Tensor) or x.is_meta:
            return x
        if id(x) not in tensors:
            key = x.untyped_storage().data_ptr(), x.dtype
            if key not in storages:
                storages[key] = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).to(device, copy=True)
            view = storages[key].as_strided(x.shape, x.stride(), x.storage_offset())
            tensors[id(x)] = (view.conj() if x.is_conj() else view).detach().requires_grad_(x.requires_grad)
        return tensors[id(x)]

    return tree_map(twin, tree, is_leaf=lambda x: isinstance(x, torch.Size))


def tensors_in(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def gradients(outputs, inputs):
    """Of a sum of the outputs in which every element has another weight."""
    outputs, inputs = ([x for x in tensors_in(tree) if x.requires_grad] for tree in (outputs, inputs))
    if not outputs or not inputs:
        return []
    weights = [torch.linspace(1, 2, x.numel()).view(x.shape).to(x.dtype).to(x.device) for x in outputs]
    return torch.autograd.grad(outputs, inputs, weights, materialize_grads=True)


def assert_same(actual, expected, dtype):
    """Shapes, dtypes and values. `dtype` is that of the inputs, whose rounding a wider result inherits."""
    actual, expected = tree_leaves(actual), tree_leaves(expected)
    assert len(actual) == len(expected), f"{len(actual)} results, not {len(expected)}"
    for ours, theirs in zip(actual, expected, strict=True):
        if not isinstance(theirs, torch.Tensor | float | complex):
            assert ours == theirs, f"{ours} is not {theirs}"
            continue
        ours, theirs = torch.as_tensor(ours).detach().cpu(), torch.as_tensor(theirs).detach()
        is_narrow = {dtype, theirs.dtype} & {torch.float16, torch.bfloat16}
        tolerance = (5e-2 if is_narrow else 2e-3) if theirs.is_floating_point() or theirs.is_complex() else 0
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)


def compare(compute, samples, dtype, judge=assert_same):
    """Judges `compute(sample, device)`. Samples are read in batches, since each read costs a compile."""
    pairs, count = [], 0

    def settle():
        for sample, actual, expected in pairs:
            try:
                judge(actual, expected, dtype)
            except AssertionError as error:
                raise AssertionError(f"{error} for {getattr(sample, 'summary', str)()}") from None
        pairs.clear()

    for sample in samples:
        try:
            expected = compute(sample, "cpu")
        except Exception:
            continue
        count += 1
        try:
            pairs.append((sample, compute(sample, "tpu"), expected))
        except Inapplicable:
            raise AssertionError("The device gives nothing to compare") from None
        if len(pairs) == 24:
            settle()
    settle()
    if not count:
        raise Inapplicable
    return count
