"""How far the beliefs under counts and heavy tails lie from those on a fine grid.

Each case is a random walk of 40 steps. It prints the table in docs/counts.md.
"""

import warnings

import numpy as np
from scipy import special, stats

import factorgraph as fg
from factorgraph.nodes import Binomial, Normal, Poisson, StudentT

GRID, STEPS, SERIES = np.linspace(-30, 15, 1500), 40, 20
WALK = (lambda x: Normal(x, x.prev, cov=0.05)), stats.norm(0, 0.05**0.5)
JUMPS = (lambda x: StudentT(x, x.prev, 0.1, 3)), stats.t(3, 0, 0.1)
COUNTS = Poisson, lambda x: stats.poisson(np.exp(x))
TRIALS = (lambda y, x: Binomial(y, x, 5)), lambda x: stats.binom(5, special.expit(x))
OUTLIERS = (lambda y, x: StudentT(y, x, 0.5, 3)), lambda x: stats.t(3, x, 0.5)
SMALL_JUMPS = (lambda x: StudentT(x, x.prev, 0.04, 3)), stats.t(3, 0, 0.04)
#: A third entry is added to the first readings.
WILD_START = *OUTLIERS, [10.0, 10.0]
PLAIN = (lambda y, x: Normal(y, x, cov=0.09)), lambda x: stats.norm(x, 0.3)
#: The dynamics, the readings, where the walk starts, and the variance of its prior.
CASES = {
    "`Poisson`, rates near 20, flat prior": (WALK, COUNTS, 3.0, None),
    "`Poisson`, rates near 1, prior variance 1": (WALK, COUNTS, 0.0, 1.0),
    "`Poisson`, rates near 0.2, prior variance 4": (WALK, COUNTS, -1.6, 4.0),
    "`Poisson`, rates near 0.2, prior variance 100": (WALK, COUNTS, -1.6, 100.0),
    "`Poisson`, rates near 0.2, flat prior": (WALK, COUNTS, -1.6, None),
    "`Binomial`, 5 trials, flat prior": (WALK, TRIALS, 0.0, None),
    "`StudentT` readings, flat prior": (WALK, OUTLIERS, 0.0, None),
    "`StudentT` readings, the first two wild, flat prior": (WALK, WILD_START, 0.0, None),
    "`StudentT` process noise, flat prior": (JUMPS, PLAIN, 0.0, None),
    "`StudentT` process noise of an eighth of the readings'": (SMALL_JUMPS, PLAIN, 0.0, None),
}


def smoothed(kernel, prior, likelihoods):
    forward, later, evidence = [], np.ones(len(GRID)), 0.0
    for each in likelihoods:
        belief = (forward[-1] @ kernel if forward else prior) * each
        evidence += np.log(belief.sum() * (GRID[1] - GRID[0]))
        forward.append(belief / belief.sum())
    for t in reversed(range(STEPS)):
        forward[t] = forward[t] * later / (forward[t] @ later)
        later = kernel @ (later * likelihoods[t])
        later /= later.max()
    mean = np.array(forward) @ GRID
    return mean, np.sqrt(np.array(forward) @ GRID**2 - mean**2), evidence


def errors(dynamics, readings, start, variance):
    """Return, for each series, the largest error of a mean in deviations, and the evidence's."""
    g, rng, found = fg.Graph(), np.random.default_rng(0), []
    x, y = g.real("x", over="time"), g.real("y", over="time")
    g.add(dynamics[0](x), readings[0](y, x), *[Normal(x.first, 0, variance or 1)] * bool(variance))
    prior = stats.norm.pdf(GRID, 0, variance**0.5) if variance else np.ones(len(GRID))
    kernel, sensor = dynamics[1].pdf(GRID - GRID[:, None]), readings[1](GRID)
    while len(found) < SERIES:
        data = readings[1](start + dynamics[1].rvs(STEPS, rng).cumsum()).rvs(random_state=rng)
        for wild in readings[2:]:
            data[: len(wild)] += wild
        if data.any():
            density = getattr(sensor, "pmf", None) or sensor.pdf
            mean, std, evidence = smoothed(kernel, prior, density(data[:, None]))
            post = fg.infer(g, {"y": data})
            miss = abs(post["x"].values[:, 0] - mean) / std
            found.append([miss.max(), abs(post.log_evidence - evidence)])
    return np.array(found)


if __name__ == "__main__":
    warnings.simplefilter("always", fg.ConvergenceWarning)
    for name, case in CASES.items():
        each = errors(*case)
        cells = [f"{x:.2f}" for column in each.T for x in (np.median(column), column.max())]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
