"""One runner on one workload, in a process of its own: `worker.py RUNNER WORKLOAD SCRATCH`.

It writes a line of JSON once it has loaded. Then, for each number on its input, it runs that many steps and
writes another. The first request also moves the model to the device.
"""

import json
import os
import sys
import time
from pathlib import Path

import backends


def peak_rss_mb() -> float:
    # getrusage would include the parent's peak, which survives exec.
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["VmHWM"].split()[0]) / 1024


def serve(runner: str, workload: str, scratch: str) -> None:
    # Backends print, from C++ too, so replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)

    job = backends.load(runner, workload, Path(scratch))
    print("{}", file=replies)
    for index, request in enumerate(sys.stdin):
        start = time.perf_counter()
        if index == 0:
            job.move_to_device()
        results = [job.step() for _ in range(int(request))]
        job.synchronize()  # Work left in flight would go uncounted, and slow the next runner.
        seconds = time.perf_counter() - start
        print(
            json.dumps({"seconds": seconds, "results": results, "peak_rss_mb": peak_rss_mb()}), file=replies
        )


if __name__ == "__main__":
    serve(*sys.argv[1:])
