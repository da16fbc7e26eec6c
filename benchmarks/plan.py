"""What is measured: the runners, the length of each workload's rounds, and the pairs left out.

Imports no framework, since the driver and every worker's environment read it.
"""

from dataclasses import dataclass

FIRST_STEPS = 3  # Start-up is timed over these.
CHECKED_STEPS = 6  # Later losses drift apart by rounding alone.
STEPS_PER_ROUND = {"ops": 40, "mlp": 40, "gpt": 2, "resnet": 1, "generate": 1}


@dataclass(frozen=True)
class Runner:
    name: str
    peer: str | None = None  # Its folder among the peers' environments; None for the project's own.
    workloads: tuple[str, ...] = tuple(STEPS_PER_ROUND)
    warm_cache: bool = False  # Another process fills its disk cache first.


RUNNERS = {
    runner.name: runner
    for runner in (
        Runner("cpu"),
        Runner("systolic"),
        Runner("systolic-warm", warm_cache=True),
        Runner("systolic-compiled", workloads=("mlp", "gpt", "resnet")),
        Runner("inductor", workloads=("gpt",)),
        Runner("torchtpu", peer="torchtpu"),
        Runner("torchtpu-fused", peer="torchtpu"),
        Runner("torchxla", peer="torchxla"),
        Runner("jax", peer="jax", workloads=("gpt",)),
    )
}

KNOWN_FAILURES = {
    ("generate", "torchtpu"): "fails on the CPU plugin, which TorchTPU was not made for",
    ("generate", "torchtpu-fused"): "fails on the CPU plugin, which TorchTPU was not made for",
    ("generate", "torchxla"): "takes over 240 s",
}
