"""Runs the cases, with the fallback on and counted. Exits with 1 if any outcome is not the expected one."""

import argparse
import dataclasses
import json
import os
import sys
from fnmatch import fnmatchcase
from pathlib import Path

from tqdm import tqdm

os.environ.update(
    SYSTOLIC_FALLBACK="warn", SYSTOLIC_CACHE_DIR="off", SYSTOLIC_PLUGIN="cpu", OMP_NUM_THREADS="1"
)

from conformance import catalogue, page, workers

ROOT = Path(__file__).resolve().parents[2]


def parse_arguments():
    parser = argparse.ArgumentParser(prog="conformance", description=__doc__)
    parser.add_argument(
        "patterns", nargs="*", default=["*"], help="such as 'linalg.*/float32' (default: all)"
    )
    parser.add_argument("--samples", type=int, help="the most samples for a case (default: as the page says)")
    parser.add_argument("--processes", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--results", type=Path, default=ROOT / "build/conformance.jsonl", metavar="FILE")
    parser.add_argument("--resume", action="store_true", help="skip the cases that ended as expected there")
    parser.add_argument("--page", type=Path, metavar="FILE", help="write the coverage page")
    return parser.parse_args()


def run_all(jobs, processes):
    """Compiling is nearly all of the time, so most checks do without the CPU plugin's costliest passes."""
    is_optimized = {name: name.split("/")[1] in catalogue.OPTIMIZED for name, _ in jobs}
    yield from workers.run_all([job for job in jobs if is_optimized[job[0]]], processes)
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false"
    yield from workers.run_all([job for job in jobs if not is_optimized[job[0]]], processes)


def main():
    arguments, results = parse_arguments(), {}
    if arguments.resume and arguments.results.exists():
        for line in arguments.results.read_text().splitlines():
            result = catalogue.Result(**json.loads(line))
            results[result.name] = result
    chosen = [name for each in arguments.patterns for name in catalogue.CASES if fnmatchcase(name, each)]
    if not chosen:
        return f"No case matches {' '.join(arguments.patterns)}."
    jobs = [
        (name, arguments.samples or catalogue.most_samples(name))
        for name in dict.fromkeys(chosen)
        if name not in results or not catalogue.is_expected(results[name])
    ]
    arguments.results.parent.mkdir(exist_ok=True)
    with arguments.results.open("a" if arguments.resume else "w", buffering=1) as log:
        for result in tqdm(run_all(jobs, arguments.processes), total=len(jobs), disable=None):
            results[result.name] = result
            print(json.dumps(dataclasses.asdict(result)), file=log)
            if not catalogue.is_expected(result):
                tqdm.write(f"unexpected {result.outcome}: {result.name} {result.detail}")
    if arguments.page:
        arguments.page.write_text(page.render([results[name] for name in chosen]))
    return int(not all(catalogue.is_expected(results[name]) for name in chosen))


sys.exit(main())
