"""A DistributedDataParallel step of the gpt workload, beside the same with CPU tensors and Gloo.

Run it with `torchrun --nproc-per-node 2`. The two take turns, in the same processes.
"""

import statistics
import time

import torch
import torch.distributed as dist
import workloads

import torch_systolic  # noqa: F401

ROUNDS, STEPS = 12, 2


def job(device: str, group: dist.ProcessGroup | None) -> workloads.Training:
    training = workloads.build("gpt")
    training.move_to(torch.device(device))
    training.model = torch.nn.parallel.DistributedDataParallel(training.model, process_group=group)
    return training


def main() -> None:
    dist.init_process_group("tpu_dist")
    jobs = {"cpu": job("cpu", dist.new_group(backend="gloo")), "tpu": job("tpu", None)}
    times, losses = {name: [] for name in jobs}, {}
    for _ in range(2 + ROUNDS):
        for name, training in jobs.items():
            dist.barrier()
            start = time.perf_counter()
            losses.setdefault(name, []).extend(training.step(lambda: None) for _ in range(STEPS))
            torch.tpu.synchronize()
            times[name].append((time.perf_counter() - start) * 1000 / STEPS)
    torch.testing.assert_close(losses["tpu"][:6], losses["cpu"][:6], rtol=1e-3, atol=0)
    if dist.get_rank() == 0:
        medians = {name: statistics.median(each[2:]) for name, each in times.items()}
        for name, each in times.items():
            print(f"{name}: {medians[name]:.0f} ms a step ({min(each[2:]):.0f} to {max(each[2:]):.0f})")
        print(f"tpu / cpu: {medians['tpu'] / medians['cpu']:.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
