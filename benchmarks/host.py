"""What the host pays: to record, as work grows, in memory, and on import. Times are one thread's."""

import argparse
import os
import re
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import workloads
from torch.utils._python_dispatch import TorchDispatchMode

from torch_systolic import _C


def timed(work: Callable[[], object]) -> float:
    start = time.thread_time()
    result = work()
    seconds = time.thread_time() - start
    torch.tpu.synchronize()
    del result
    return seconds


class Tape(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operators, self.results = set(), []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view and func.name() != "aten::_unsafe_view":
            self.operators.add(func.name())
            for each in result if isinstance(result, tuple) else [result]:
                self.results.append(each if isinstance(each, torch.Tensor) else torch.empty(0))
        return result


@torch.no_grad()
def decoding() -> None:
    from torch.utils.cpp_extension import load
    from transformers import DynamicCache

    load("floor", [str(Path(__file__).with_name("floor.cpp"))], extra_cflags=["-O2"], is_python_module=False)
    warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
    model, tokens = workloads.Generation().model.to("tpu"), torch.ones(1, 9, dtype=torch.int64).to("tpu")
    past = [(each.keys, each.values) for each in model(tokens[:, :8]).past_key_values.layers]

    def new_step() -> Callable[[], object]:
        cache = DynamicCache(past)
        _C.end_step()  # Or the step would launch its layers as it records them.
        torch.tpu.synchronize()
        return lambda: model(tokens[:, 8:], past_key_values=cache)

    step = new_step()
    with Tape() as tape:
        step()
    floors, reals, cuts = [], [], []
    for _ in range(40):
        step = new_step()
        torch.ops.floor.install(sorted(tape.operators), tape.results)
        floors.append(timed(step))
        torch.ops.floor.remove()
        step = new_step()
        start = time.thread_time()
        reals.append(timed(step))
        cuts.append(time.thread_time() - start)
    floor, real, whole = (1000 * statistics.median(each) for each in (floors, reals, cuts))
    print(f"SmolLM2 decoding: the floor is {floor:.1f} ms, and a call {real:.1f} ms ({real / floor:.2f}x)")
    print(f"  with all of its launches, {whole:.1f} ms ({whole / floor:.2f}x)")


def per_operator(works: dict[str, Callable[[], object]]) -> None:
    def cost(work: Callable[[], object]) -> float:
        work()  # The one before has emptied the processor's caches.
        before = torch.tpu.stats()["ops"]
        return timed(work) / (torch.tpu.stats()["ops"] - before)

    rounds = [[cost(work) for work in works.values()] for _ in range(15)]
    for label, costs in zip(works, zip(*rounds, strict=True), strict=True):
        print(f"{label}: {1e6 * statistics.median(costs):.2f} us an operator")


def scaling() -> None:
    x = torch.randn(64).to("tpu")

    def chain(count: int) -> float:
        y = x
        for _ in range(count // 2):
            y = (y + x).tanh()
        return y.sum().item()

    def adamw(count: int) -> Callable[[], object]:
        parameters = [torch.randn(64).to("tpu").requires_grad_() for _ in range(count)]
        for parameter in parameters:
            parameter.grad = torch.randn(64).to("tpu")
        return torch.optim.AdamW(parameters).step

    per_operator({f"{n:,} operators between reads": partial(chain, n) for n in (1000, 10_000, 100_000)})
    per_operator({f"AdamW on {n:,} parameters": adamw(n) for n in (100, 1000, 10_000)})


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def memory() -> None:
    training = workloads.build("mlp")
    training.move_to(torch.device("tpu"))
    for step in range(1, 10_001):
        training.step(lambda: None)
        if step in (100, 1000, 10_000):
            print(f"Resident after {step:,} steps of mlp: {megabytes('VmRSS'):.1f} MB")
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = megabytes("VmRSS")
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False) for _ in range(64))).to("tpu")
    weights = sum(each.nbytes for each in model.parameters()) / 2**20
    copies = (megabytes("VmHWM") - before) / weights
    print(f"Building and moving {weights:.0f} MB of weights peaks at {copies:.2f}x that")


def importing() -> None:
    for label, plugin in (("with no TPU", ""), ("registering the device", "cpu")):
        times = []
        for _ in range(7):
            script = (
                "import time, torch; start = time.perf_counter(); torch._import_device_backends();"
                "print(time.perf_counter() - start)"
            )
            settings = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "SYSTOLIC_PLUGIN": plugin}
            settings.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
            times.append(float(subprocess.check_output([sys.executable, "-c", script], env=settings)))
        print(f"`import torch` loads its backends in {1000 * statistics.median(times):.0f} ms, {label}")


if __name__ == "__main__":
    parts = {each.__name__: each for each in (memory, importing, scaling, decoding)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    for name in parser.parse_args().parts:
        parts[name]()
