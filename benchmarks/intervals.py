"""How often a fit's 95% intervals cover the truth, over many simulated series.

python benchmarks/intervals.py [number of fits]
"""

import sys

import numpy as np
from scipy.signal import lfilter

import factorgraph as fg
from factorgraph import Parameter
from factorgraph.nodes import Categorical, Normal

LENGTH = 1000


def local_level():
    g = fg.Graph()
    x, y = g.real("x", 1, over="time"), g.real("y", 1, over="time")
    g.add(Normal(x, x.prev, cov=Parameter("Q", 1.0)), Normal(y, x, cov=Parameter("R", 1.0)))

    def draw(rng):
        level = 0.5**0.5 * rng.normal(size=LENGTH).cumsum()
        return np.where(rng.random(LENGTH) < 0.1, np.nan, level + 2**0.5 * rng.normal(size=LENGTH))

    return g, {"Q": 0.5, "R": 2.0}, draw


def arma():
    g = fg.Graph()
    e, y = g.real("e", 1, over="time"), g.real("y", 1, over="time")
    ar, ma = Parameter("ar", 0.0), Parameter("ma", 0.1, bounds=(-1, 1))
    g.add(Normal(e, 0.0, cov=Parameter("sd", 1.0, bounds=(0, None)) ** 2))
    g.add(Normal(y, ar * y.prev + e + ma * e.prev, cov=0.0))

    def draw(rng):
        return lfilter([1, 0.4], [1, -0.7], 2 * rng.normal(size=LENGTH))

    return g, {"ar": 0.7, "ma": 0.4, "sd": 2.0}, draw


def regimes():
    g = fg.Graph()
    s, y = g.discrete("s", 2, over="time"), g.real("y", 1, over="time")
    mean, variance = Parameter("mean", [-1.0, 1.0]), Parameter("variance", 1.0)
    g.add(
        Categorical(s.first, [0.5, 0.5]),
        Categorical(s, fg.select(Parameter("P", [[0.7, 0.3], [0.3, 0.7]]), s.prev)),
        Normal(y, fg.select(mean, s), cov=variance),
    )
    truth = {"P": [[0.9, 0.1], [0.2, 0.8]], "mean": [0.0, 2.5], "variance": 1.5}
    return (
        g,
        truth,
        lambda rng: fg.sample(g, sizes={"time": LENGTH}, parameters=truth, seed=rng)["y"],
    )


def main(count):
    print("| Model | Entries | Covered |\n|---|---|---|")
    for name, model in {
        "Local level, with gaps": local_level,
        "ARMA(1, 1)": arma,
        "Two regimes": regimes,
    }.items():
        (g, truth, draw), rng = model(), np.random.default_rng(0)
        values, covered = np.concatenate([np.ravel(truth[each]) for each in g.parameters]), []
        for _ in range(count):
            table = fg.fit(g, {"y": draw(rng)}).summary()
            covered.append((table.lower < values) & (values < table.upper))
        shares = 100 * np.mean(covered, 0)
        print(f"| {name} | {len(shares)} | {shares.min():.1f} to {shares.max():.1f}% |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
