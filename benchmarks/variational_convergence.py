"""How soon `Variational` converges by default on latent linear models, beside plain sweeps.

python benchmarks/variational_convergence.py
"""

import time

import numpy as np

import factorgraph as fg
from factorgraph.nodes import MatrixNormalWishart, Normal, NormalGamma, Regression
from factorgraph.schedules import Variational

PLAIN_SWEEPS = 1000


def linear_system(rng, n, p, length):
    """Unknown dynamics, outputs and noises."""
    A, states = 0.95 * np.linalg.qr(rng.normal(size=(n, n)))[0], np.zeros((length, n))
    for t in range(1, length):
        states[t] = A @ states[t - 1] + rng.normal(size=n)
    g = fg.Graph()
    x, y = g.real("x", n, over="time"), g.real("y", p, over="time")
    dynamics, outputs = g.random("dynamics"), g.random("outputs")
    g.add(
        MatrixNormalWishart(dynamics, mean=0, precision=0.01, dof=n + 1, scatter=1),
        NormalGamma(outputs, mean=0, precision=0.01, shape=1, rate=np.ones(p)),
        Normal(x.first, 0, 1),
        Regression(x, dynamics, on=[x.prev]),
        Regression(y, outputs, on=[x]),
    )
    return g, states @ rng.normal(size=(n, p)) + rng.normal(size=(length, p))


def factor_analysis(rng, n, p, length):
    """Unknown loadings, means and noises, of which the last are small."""
    g = fg.Graph()
    x, y = g.real("x", n, over="point"), g.real("y", p, over="point")
    loadings = g.random("loadings")
    g.add(
        NormalGamma(loadings, mean=0, precision=0.01, shape=1, rate=np.full(p, 0.1)),
        Normal(x, 0, 1),
        Regression(y, loadings, on=[x, 1.0]),
    )
    signal = rng.normal(size=(length, n)) @ rng.normal(size=(n, p))
    return g, 3 + signal + 0.2 * rng.normal(size=(length, p))


if __name__ == "__main__":
    print(f"| Model (n, p, length) | Sweeps | Time | Nats below {PLAIN_SWEEPS:,} plain sweeps |")
    print("|---|---|---|---|")
    for model, *sizes in [
        (linear_system, 2, 5, 300),
        (linear_system, 4, 10, 500),
        (linear_system, 8, 30, 2000),
        (factor_analysis, 3, 10, 500),
        (factor_analysis, 8, 40, 2000),
    ]:
        g, y = model(np.random.default_rng(0), *sizes)
        plain = fg.infer(g, {"y": y}, Variational(PLAIN_SWEEPS, tol=0))
        began = time.process_time()
        post = fg.infer(g, {"y": y})
        seconds, gain = time.process_time() - began, post.log_evidence - plain.log_evidence
        name = f"{model.__name__.replace('_', ' ').capitalize()} {tuple(sizes)}"
        print(f"| {name} | {len(post.free_energy)} | {seconds:.2f} s | {gain:.2f} |")
