"""Every case, named `entry/check`, what running one can come to, and which are known to fail."""

import contextlib
import dataclasses
import time
import tomllib
import warnings
from fnmatch import fnmatchcase
from pathlib import Path

import torch

import torch_systolic  # noqa: F401
from conformance import modules, operators, optimizers
from conformance.comparison import Inapplicable

CASES = {name: check for source in (operators, modules, optimizers) for name, check in source.cases()}
# The other checks try every sample.
MOST_SAMPLES = {
    **dict.fromkeys(["float16", "float64", "complex64", "module"], 8),
    **dict.fromkeys([*operators.SMALL_INTEGERS, "strides", "noncontiguous", "out"], 4),
    **dict.fromkeys([*operators.TARGETS, "compiled"], 2),
}
OPTIMIZED = {"float32", "gradients", *operators.TARGETS}
KNOWN_FAILURES = tomllib.loads(Path(__file__).with_name("known_failures.toml").read_text())["failure"]


@dataclasses.dataclass
class Result:
    name: str
    outcome: str  # "pass", "fallback" (right, but on the CPU), "wrong", "error", "crash" or "inapplicable".
    detail: str = ""
    samples: int = 0
    seconds: float = 0


def most_samples(name):
    return MOST_SAMPLES.get(name.split("/")[1])


def known_failure(name):
    matches = (
        each for each in KNOWN_FAILURES if any(fnmatchcase(name, pattern) for pattern in each["cases"])
    )
    return next(matches, None)


def is_expected(result):
    known = known_failure(result.name)
    return result.outcome in ("inapplicable", known["outcome"] if known else "pass")


def run(name, most=None):
    before, began, result = torch.tpu.stats()["fallbacks"], time.perf_counter(), Result(name, "pass")
    try:
        with warnings.catch_warnings(action="ignore"):
            result.samples = CASES[name](most)
        torch.tpu.synchronize()
        if fallen := [op for op, count in torch.tpu.stats()["fallbacks"].items() if count != before.get(op)]:
            result.outcome, result.detail = "fallback", ", ".join(fallen)
    except Inapplicable:
        result.outcome = "inapplicable"
    except Exception as error:
        refused = "SYSTOLIC_FALLBACK" in str(error)
        result.outcome = "fallback" if refused else "wrong" if isinstance(error, AssertionError) else "error"
        result.detail = " ".join(f"{type(error).__name__}: {error}".split())[:700]
    with contextlib.suppress(Exception):  # What a failed case left behind must not fail the next.
        torch.tpu.synchronize()
    result.seconds = round(time.perf_counter() - began, 2)
    return result
