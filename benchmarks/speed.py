"""Time each workload beside its peers, check that the answers agree, and print the table.

    python benchmarks/speed.py [words in a row's name ...] [--json FILE] [--chart FILE]

Each row runs in a process of its own, with an empty kernel cache. Any that falls short of the
least ratio set for it in `rows/` is named after the table.
"""

import argparse
import importlib
import json
import math
import os
import pkgutil
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

#: The sides take turns, so that a busy spell on the machine does not fall on one of them.
ROUNDS, SECONDS = 4, 0.4
#: A peer that takes longer than this is timed once. None that compiles comes near it.
LONG_SECONDS = 20


def all_rows():
    folder = str(Path(__file__).parent / "rows")
    modules = [importlib.import_module(f"rows.{m.name}") for m in pkgutil.iter_modules([folder])]
    return [row for module in modules for row in module.ROWS]


def timed(call):
    began = time.perf_counter()
    result = call()
    return time.perf_counter() - began, result


def fastest(call):
    """Return the best time of as many calls as begin within `SECONDS`."""
    times, deadline = [], time.perf_counter() + SECONDS
    while time.perf_counter() < deadline:
        times.append(timed(call)[0])
    return min(times)


def measure(row):
    contest = row.setup()
    cold, _ = timed(contest.ours)
    contest.ours()  # a small problem compiles on its second call
    tracemalloc.start()
    answer = contest.ours()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    ours, peers = math.inf, {}
    for name, call in contest.peers.items():
        peers[name], theirs = timed(call)
        contest.agree(answer, theirs)
    for _ in range(ROUNDS):
        ours = min(ours, fastest(contest.ours))
        for name, call in contest.peers.items():
            if peers[name] < LONG_SECONDS:
                peers[name] = min(peers[name], fastest(call))
    peer = min(peers, key=peers.get)
    times = {"theirs": peers[peer] / row.per, "ours": ours / row.per, "cold": cold}
    return {"name": row.name, "peer": peer, "target": row.target, "peak": peak, **times}


def readable(seconds):
    scale, unit = next(
        (s, u) for s, u in ((1, "s"), (1e3, "ms"), (1e6, "us")) if seconds * s >= 1 or u == "us"
    )
    return f"{seconds * scale:.3g} {unit}"


def ratio(found):
    return found["theirs"] / found["ours"]


def line(found):
    cells = [found["name"], found["peer"], readable(found["theirs"]), readable(found["ours"])]
    cells += [f"{ratio(found):.{1 if ratio(found) > 0.2 else 3}f}x", f"{found['cold']:.2f} s"]
    return "| " + " | ".join([*cells, f"{found['peak'] / 1e6:.1f} MB"]) + " |"


def chart(results, path):
    """Draw the rows that race a library, or the plain code that a user would otherwise write."""
    from matplotlib.figure import Figure

    results = [found for found in reversed(results) if (found["target"] or 0) >= 0.3]
    names, ratios = [found["name"] for found in results], [*map(ratio, results)]
    figure = Figure(figsize=(9, 1.2 + 0.24 * len(results)), layout="constrained")
    ax, colours = figure.subplots(), ["C0" if r >= 1 else "C1" for r in ratios]
    bars = ax.barh(names, [r - 1 for r in ratios], left=1, color=colours)
    ax.bar_label(bars, [f"{r:.1f}x" for r in ratios], padding=3, size=8)
    ax.set(
        xscale="log",
        xlabel="the fastest peer's time over ours",
        xlim=(min(*ratios, 1) * 0.7, max(ratios) * 1.6),
    )
    ticks = [tick for tick in (1, 2, 5, 10, 20, 50) if tick < ax.get_xlim()[1]]
    ax.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    ax.tick_params(axis="y", labelsize=8)
    ax.margins(y=0.01)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", help="run only the rows with one of these in the name")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--chart", type=Path, help="also draw the ratios here")
    parser.add_argument("--row", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.row:
        print(json.dumps(measure(next(row for row in all_rows() if row.name == args.row))))
        return 0
    print("| Workload | Fastest peer | Its time | Ours | Ratio | First call | Peak memory |")
    print("|---|---|---|---|---|---|---|")
    results, failed = [], False
    for row in all_rows():
        if args.words and not any(word.lower() in row.name.lower() for word in args.words):
            continue
        with tempfile.TemporaryDirectory() as cache:
            command, env = (
                [sys.executable, __file__, "--row", row.name],
                {**os.environ, "FACTORGRAPH_CACHE": cache},
            )
            done = subprocess.run(command, env=env, capture_output=True, text=True)
        if done.returncode:
            print(f"{row.name} failed:\n{done.stderr[-2000:]}", file=sys.stderr)
            failed = True
            continue
        results.append(json.loads(done.stdout.splitlines()[-1]))
        print(line(results[-1]), flush=True)
    for found in results:
        if ratio(found) < (found["target"] or 0):
            print(f"{found['name']}: {ratio(found):.2f}x is short of {found['target']:g}x")
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))
    if args.chart:
        chart(results, args.chart)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
