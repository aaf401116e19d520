"""Time each feature as a user meets it, and see how its cost grows with the size of the input.

    python benchmarks/features.py [words in a job's name ...] [--cpu] [--seed N]

A job builds its graph and reads its answer. It is timed three ways:

- cold: in a new process, with an empty kernel cache;
- cached: in another new process, with the cache that the first one filled;
- warm: again in that process.

Then the warm job is run at ten times the size that its name gives, and the table has the ratios of
time and of peak memory. The imports of NumPy, pandas and xarray are no part of any time.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from speed import readable

#: A warm job is repeated until this many seconds have passed, and its best time counts.
SECONDS = 0.15
#: Past this many it is not repeated at all, since a compile would hardly show.
LONG_SECONDS = 4


def processor_time():
    """Return the time on all cores so far, that of finished subprocesses included."""
    return time.process_time() + sum(os.times()[2:4])


def timed(call, clock):
    began = clock()
    call()
    return clock() - began


def fastest(call, clock, least=1):
    times = [timed(call, clock)]
    while sum(times) < (LONG_SECONDS if len(times) < least else SECONDS):
        times.append(timed(call, clock))
    return min(times)


def peak_memory(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def measure(name, folder, cold, clock, seed):
    """Return the cells that this process contributes to a job's row."""
    os.environ["FACTORGRAPH_CACHE"] = os.environ["NUMBA_CACHE_DIR"] = str(Path(folder, "cache"))
    os.chdir(folder)
    from feature_jobs import JOBS  # only now, since numba reads its variable when it is imported

    job = JOBS[name]
    call = job.prepare(job.size, seed)
    first = readable(timed(call, clock))
    if cold:
        return [first]
    warm = fastest(call, clock, least=3)  # a small problem compiles on a later call
    if not job.grows:
        return [first, readable(warm), "", ""]
    larger = job.prepare(10 * job.size, seed)
    growth = fastest(larger, clock, least=2) / warm
    memory = f"{peak_memory(larger) / peak_memory(call):.1f}x" if job.in_process else ""
    return [first, readable(warm), f"{growth:.1f}x", memory]


def main():
    from feature_jobs import JOBS

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", help="run only the jobs with one of these in the name")
    parser.add_argument("--cpu", action="store_true", help="processor time, for a busy machine")
    parser.add_argument("--seed", type=int, default=0, help="draw other models and data")
    args = parser.parse_args()
    clock = processor_time if args.cpu else time.perf_counter
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["numpy", "pandas", "xarray"])
    print("| Job | Cold | Cached | Warm | Time at 10x | Memory at 10x |\n" + "|---" * 6 + "|")
    failed = False
    for name in JOBS:
        if args.words and not any(word.lower() in name.lower() for word in args.words):
            continue
        cells = [name]
        with tempfile.TemporaryDirectory() as folder:
            try:
                for cold in (True, False):
                    with ProcessPoolExecutor(1, context) as pool:
                        cells += pool.submit(measure, name, folder, cold, clock, args.seed).result()
            except Exception as error:
                print(f"{name} failed: {error!r}{error.__cause__ or ''}", file=sys.stderr)
                failed = True
                continue
        print("|", " | ".join(cells), "|", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
