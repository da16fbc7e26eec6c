"""Where XLA's arithmetic would part from PyTorch's, and mixed precision."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches, check


@pytest.mark.parametrize("softmax", [torch.softmax, torch.log_softmax])
def test_softmax_of_a_scaled_row_that_is_all_masked(softmax):
    mask = torch.arange(4)[:, None] * torch.ones(16) == 1
    check(lambda x, mask: softmax(x.masked_fill(mask, -3e38) * 0.17677, -1), torch.randn(4, 16), mask)


def test_attention_with_rows_that_are_all_masked():
    mask = torch.tensor([0, -3e38, -torch.inf])[:, None].repeat(1, 3)
    check(F.scaled_dot_product_attention, *torch.randn(3, 1, 2, 3, 7), mask)


@pytest.mark.parametrize("size", [3, 5000])
def test_extremes_keep_nan(size):
    x = torch.randn(size)
    x[1] = torch.nan
    check(lambda x: (x.max(), x.amin(), x.argmax(), x.relu(), x.clamp(0, 1), F.max_pool1d(x[None], 3)), x)


def test_16_bit_types_round_where_the_cpu_does():
    def compute(x, number):
        return (
            x - 0.1,
            x % 0.3,
            x * 0.1,
            x / 0.3,
            x - number,
            x == 0.1,
            (x + 256) - 256,
            x.where(x > 1, -1e39),
        )

    check(compute, torch.tensor([0.1, 3, 10, 100]).bfloat16(), torch.tensor(0.1), rtol=0, atol=0)


def test_autocast_follows_cudas_policies():
    layer, x = torch.nn.Linear(8, 4), torch.randn(3, 8)
    expected = layer(x).softmax(1).detach()
    layer.to("tpu")
    with torch.autocast("tpu"):
        y = layer(x.to("tpu"))
        results = y, y.relu(), y.softmax(1), y.exp(), torch.addcmul(y, y, y.float())
    results[2].square().sum().backward()
    assert [each.dtype for each in results] == [torch.bfloat16] * 2 + [torch.float32] * 3
    assert layer.weight.grad.dtype == torch.float32
    assert_matches(results[2], expected, rtol=0, atol=1e-2)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.uint8, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("length", [1, 7])
def test_constants_fold_to_what_data_gives(dtype, length):
    """A range is a constant, which the compilers evaluate with other code than they generate."""

    def compute(x):
        a, b = (torch.arange(start, start + length, device=x.device).to(dtype) for start in (-9, 2))
        names = [
            "lt",
            "le",
            "gt",
            "ge",
            "eq",
            "add",
            "sub",
            "mul",
            "div",
            "floor_divide",
            "remainder",
            "fmod",
            "maximum",
            "minimum",
            "logical_and",
        ]
        results = [getattr(torch, name)(*pair) for name in names for pair in ((a, b), (b, a))]
        results += [a.to(each) for each in (torch.bool, torch.int32, torch.float64)]
        return results, a.abs(), a.sign(), -a, a.sum(), a.amax(), a.clamp(b, b + 1), x[-b.long()]

    check(compute, torch.arange(10.0))


def test_quotients_that_are_whole_stay_whole():
    def compute(x):
        truncate = torch.compile(lambda x: x.div(41, rounding_mode="trunc"), disable=x.is_cpu)
        steps = torch.linspace(50, 1, 50, dtype=torch.int64, device=x.device)
        return truncate(x * 41), steps, x.histc(41, 0, 41), x[:0].long() // 0

    check(compute, torch.arange(41.0))


@pytest.mark.parametrize(("precision", "mean"), [("HIGHEST", 1000), ("DEFAULT", 3)])
def test_batch_norm_takes_one_pass_only_at_low_precision(precision, mean):
    def normalize(x):
        running = x.new_zeros(3), x.new_ones(3)
        return F.batch_norm(x, *running, training=True), running

    with torch.tpu.precision(torch.tpu.Precision[precision]):
        check(normalize, torch.randn(4, 3, 5, 5) + mean, atol=1e-3, rtol=1e-3)
