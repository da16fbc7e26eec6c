"""Runs cases in other processes, so that a crash or a hang costs one case."""

import multiprocessing
import queue
import threading

from conformance import catalogue

SECONDS_FOR_A_CASE = 1200
CASES_FOR_A_PROCESS = 400  # Executables and their mappings add up.


def serve(connection):
    while job := connection.recv():
        connection.send(catalogue.run(*job))


def feed(jobs, results):
    context = multiprocessing.get_context("spawn")
    while jobs:
        ours, theirs = context.Pipe()
        process = context.Process(target=serve, args=(theirs,), daemon=True)
        process.start()
        theirs.close()
        try:
            for _ in range(CASES_FOR_A_PROCESS):
                job = jobs.pop()
                ours.send(job)
                if not ours.poll(SECONDS_FOR_A_CASE):
                    raise TimeoutError
                results.put(ours.recv())
        except IndexError:
            pass
        except (EOFError, OSError) as error:
            results.put(catalogue.Result(job[0], "crash", type(error).__name__))
        process.kill()
        process.join()


def run_all(jobs, processes):
    """Yields a result for each `(name, most samples)`, as they come."""
    waiting, results = jobs[::-1], queue.SimpleQueue()
    for _ in range(processes):
        threading.Thread(target=feed, args=(waiting, results), daemon=True).start()
    for _ in jobs:
        yield results.get()
