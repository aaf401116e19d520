"""Loopy sum-product on grids, beside PGMax; and skill ratings, beside plain NumPy."""

import functools
import types

import numpy as np
from contest import Contest, Row

import factorgraph as fg
from factorgraph.nodes import Normal, Probit, Table
from factorgraph.schedules import Loopy

ITERATIONS, DAMPING = 100, 0.5


def grid(side, labels, shared):
    """Return the pairs of neighbours, and log weights for the cells and for the pairs."""
    rng, cells = np.random.default_rng(0), np.arange(side * side).reshape(side, side)
    first = np.r_[cells[:, :-1].flat, cells[:-1].flat]
    second = np.r_[cells[:, 1:].flat, cells[1:].flat]
    strength = 0.8 if shared else rng.uniform(0.2, 1.0, (len(first), 1, 1))
    return np.c_[first, second], rng.normal(size=(cells.size, labels)), strength * np.eye(labels)


def on_a_plate(pairs, unary, pairwise):
    g = fg.Graph()
    x = g.discrete("x", unary.shape[1], over="cell")
    g.add(Table([x.at(np.arange(len(unary)))], np.exp(unary)))
    return g.add(Table([x.at(pairs[:, 0]), x.at(pairs[:, 1])], np.exp(pairwise)))


def one_by_one(pairs, unary, pairwise):
    g = fg.Graph()
    x = g.discrete("x", unary.shape[1], over="cell")
    for i, logs in enumerate(unary):
        g.add(Table([x.at(i)], np.exp(logs)))
    for i, j in pairs:
        g.add(Table([x.at(i), x.at(j)], np.exp(pairwise)))
    return g


def pgmax(pairs, unary, pairwise):
    import jax
    import jax.extend.backend

    jax.config.update("jax_enable_x64", True)
    # PGMax 0.6.1 asks for the backend under a name that JAX has since dropped.
    jax.lib.xla_bridge = types.SimpleNamespace(get_backend=jax.extend.backend.get_backend)
    from pgmax import fgraph, fgroup, infer, vgroup

    cells = vgroup.NDVarArray(num_states=unary.shape[1], shape=(len(unary),))
    graph = fgraph.FactorGraph(variable_groups=cells)
    neighbours = [[cells[i], cells[j]] for i, j in pairs.tolist()]
    graph.add_factors(fgroup.PairwiseFactorGroup(neighbours, log_potential_matrix=pairwise))
    bp = infer.build_inferer(graph.bp_state, backend="bp")
    start = bp.init(evidence_updates={cells: unary})

    @jax.jit
    def marginals(arrays):
        arrays = bp.run(arrays, num_iters=ITERATIONS, damping=DAMPING, temperature=1.0)
        return infer.get_marginals(bp.get_beliefs(arrays))[cells]

    return lambda: marginals(start).block_until_ready()


def contest(side, labels, shared=True, build=on_a_plate):
    model = grid(side, labels, shared)
    g, schedule = build(*model), Loopy(iterations=ITERATIONS, damping=DAMPING, tol=0)
    return Contest(
        ours=lambda: np.asarray(fg.infer(g, schedule=schedule)["x"]),
        peers={"PGMax": pgmax(*model)},
        agree=functools.partial(np.testing.assert_allclose, rtol=0, atol=1e-9),
    )


def plain_ratings(winner, loser, players, prior):
    """Return the means from expectation propagation in which all matches send at once."""
    from scipy.special import log_ndtr

    pair, sign = np.stack([winner, loser]), np.array([[1.0], [-1.0]])
    sent, change = np.zeros((2, *pair.shape)), np.inf
    while change > 1e-9:
        precision, shift = (np.bincount(pair.ravel(), x.ravel(), players) for x in sent)
        precision += 1 / prior
        v = 1 / (precision[pair] - sent[0])
        m, spread = v * (shift[pair] - sent[1]), np.sqrt(1 + v.sum(0))
        z = (m[0] - m[1]) / spread
        ratio = np.exp(-z * z / 2 - log_ndtr(z)) / np.sqrt(2 * np.pi)
        mean, var = m + sign * v * ratio / spread, v - (v / spread) ** 2 * ratio * (z + ratio)
        new = np.stack([1 / var - 1 / v, mean / var - m / v])
        sent, change = new, abs((new - sent) * [var, np.sqrt(var)]).max()
    return shift / precision


def ratings(players, matches, prior=4.0):
    rng = np.random.default_rng(0)
    truth, a = rng.normal(size=players), rng.integers(players, size=matches)
    b = (a + rng.integers(1, players, size=matches)) % players
    wins = truth[a] - truth[b] + rng.normal(size=matches) > 0
    g = fg.Graph()
    skill, won = g.real("skill", over="player"), g.discrete("won", 2, over="match")
    g.add(Normal(skill, 0.0, cov=prior), Probit(won, skill.at(a) - skill.at(b)))
    ordered = np.where(wins, [a, b], [b, a])
    return Contest(
        ours=lambda: np.ravel(fg.infer(g, {"won": wins.astype(int)})["skill"]),
        peers={"plain NumPy": lambda: plain_ratings(*ordered, players, prior)},
        agree=functools.partial(np.testing.assert_allclose, rtol=0, atol=1e-5),
    )


ROWS = [
    Row("Skill ratings, 1,000 players, 20,000 matches", None, lambda: ratings(1000, 20_000)),
    Row("Loopy, 100 iterations, 100x100 binary", 2, lambda: contest(100, 2)),
    Row("Loopy, the same as 29,800 single factors", 2, lambda: contest(100, 2, build=one_by_one)),
    Row("Loopy, 100 iterations, 64x64 with 16 labels", 8, lambda: contest(64, 16)),
    Row("Loopy, the same with a table for each pair", 8, lambda: contest(64, 16, shared=False)),
]
