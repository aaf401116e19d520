"""A slow, obvious reference: enumerate the discrete paths and condition one dense Gaussian on each.

A `Model` is written as plain lists of terms, and builds both the oracle and the graphs under test.
Flat priors are handled as flat: the posterior solves a saddle-point system of the factors.
"""

import itertools
from dataclasses import dataclass, field

import numpy as np
from scipy.special import logsumexp

import factorgraph as fg
from factorgraph.nodes import Categorical, Normal, Table


@dataclass
class Gauss:
    """child = sum(matrix[modes] @ parent) + offset[modes] + noise of cov[modes]."""

    child: str
    parents: list  # of (name, lag, matrices)
    modes: list  # of (name, lag)
    offset: np.ndarray
    cov: np.ndarray
    only: int | None = None

    @property
    def mentions(self):
        return [(self.child, 0), *((name, lag) for name, lag, _ in self.parents), *self.modes]


@dataclass
class Discrete:
    """A table over `mentions`; if `normalised`, the distribution of the last of them."""

    mentions: list
    values: np.ndarray
    normalised: bool = True
    only: int | None = None


@dataclass
class Model:
    reals: dict = field(default_factory=dict)
    discretes: dict = field(default_factory=dict)
    factors: list = field(default_factory=list)

    def steps(self, factor, length):
        if factor.only is not None:
            return [factor.only] if factor.only < length else []
        return range(max(lag for _, lag in factor.mentions), length)

    def node(self, factor, ref):
        if isinstance(factor, Discrete):
            *given, child = refs = [ref(*each) for each in factor.mentions]
            if not factor.normalised:
                return Table(refs, factor.values)
            return Categorical(child, fg.select(factor.values, *given) if given else factor.values)
        modes = [ref(*each) for each in factor.modes]

        def picked(array):
            return fg.select(array, *modes) if modes else fg.array(array)

        terms = [picked(matrices) @ ref(name, lag) for name, lag, matrices in factor.parents]
        return Normal(ref(factor.child, 0), sum(terms, picked(factor.offset)), picked(factor.cov))

    def template(self):
        g = fg.Graph()
        for name, size in self.reals.items():
            g.real(name, size, over="time")
        for name, size in self.discretes.items():
            g.discrete(name, size, over="time")
        for f in self.factors:
            if f.only is None:
                g.add(self.node(f, lambda name, lag: g[name].lag(lag)))
            else:
                g.add(self.node(f, lambda name, lag, f=f: g[name].at(time=f.only - lag)))
        return g

    def unrolled(self, length):
        g = fg.Graph()
        for t in range(length):
            for name, size in self.reals.items():
                g.real(f"{name}{t}", size)
            for name, size in self.discretes.items():
                g.discrete(f"{name}{t}", size)
        for f in self.factors:
            for t in self.steps(f, length):
                g.add(self.node(f, lambda name, lag, t=t: g[f"{name}{t - lag}"]))
        return g


class Solution:
    """Every path with its weight and its Gaussian."""

    def __init__(self, model, data, length):
        self.model, self.length = model, length
        keys = [(name, t) for t in range(length) for name in model.reals]
        ends = np.cumsum([0] + [model.reals[name] for name, _ in keys])
        self.rows = {key: np.arange(ends[i], ends[i + 1]) for i, key in enumerate(keys)}
        self.size = ends[-1]
        sites = [(name, t) for t in range(length) for name in model.discretes]
        options = [
            range(model.discretes[name])
            if name not in data or np.isnan(data[name][t])
            else [int(data[name][t])]
            for name, t in sites
        ]
        self.paths = [dict(zip(sites, p, strict=True)) for p in itertools.product(*options)]
        solved = [self._given(path, data) for path in self.paths]
        self.log_weights, self.means, self.covs = (np.array(x) for x in zip(*solved, strict=True))
        self.log_evidence = logsumexp(self.log_weights)
        self.weights = np.exp(self.log_weights - self.log_evidence)

    def _given(self, path, data):
        log_weight, rows, targets, noises = 0.0, [np.zeros((0, self.size))], [], []
        eye = np.eye(self.size)
        for f in self.model.factors:
            for t in self.model.steps(f, self.length):
                if isinstance(f, Discrete):
                    with np.errstate(divide="ignore"):
                        log_weight += np.log(f.values[tuple(path[n, t - k] for n, k in f.mentions)])
                    continue
                mode = tuple(path[name, t - lag] for name, lag in f.modes)
                row = eye[self.rows[f.child, t]]
                for name, lag, matrices in f.parents:
                    row = row - matrices[mode] @ eye[self.rows[name, t - lag]]
                rows.append(row)
                targets.extend(f.offset[mode])
                noises.append(f.cov[mode])
        for (name, t), where in self.rows.items():
            if name in data:
                seen = ~np.isnan(data[name][t])
                rows.append(eye[where[seen]])
                targets.extend(data[name][t][seen])
                noises.append(np.zeros((seen.sum(),) * 2))
        H, b = np.vstack(rows), np.array(targets)
        m, at = len(b), 0
        system = np.zeros((m + self.size,) * 2)  # [[R, H], [H.T, 0]], with the noises along R
        system[:m, m:], system[m:, :m] = H, H.T
        for noise in noises:
            system[at : at + len(noise), at : at + len(noise)] = noise
            at += len(noise)
        spectrum = abs(np.linalg.eigvalsh(system))
        if len(system) and spectrum.max() >= 1e9 * spectrum.min():
            raise Degenerate
        inverse = np.linalg.inv(system)
        log_weight -= 0.5 * (b @ inverse[:m, :m] @ b + np.linalg.slogdet(system)[1])
        log_weight -= 0.5 * (m - self.size) * np.log(2 * np.pi)
        return log_weight, inverse[m:, :m] @ b, -inverse[m:, m:]

    def probs(self, *sites):
        found = np.zeros([self.model.discretes[name] for name, _ in sites])
        for path, weight in zip(self.paths, self.weights, strict=True):
            found[tuple(path[site] for site in sites)] += weight
        return found

    def moments(self, *sites, given=None):
        where = np.concatenate([self.rows[site] for site in sites])
        weights = self.weights * [
            given is None or path[given[0]] == given[1] for path in self.paths
        ]
        weights = weights / weights.sum()
        means = self.means[:, where]
        mean = weights @ means
        second = (
            self.covs[:, where][:, :, where] + (means - mean)[:, :, None] * (means - mean)[:, None]
        )
        return mean, np.tensordot(weights, second, 1)


class Degenerate(Exception):  # noqa: N818
    """The posterior is improper or the evidence has no density, so the oracle has no answer."""


def random_cov(rng, lead, n, rank=None):
    half = rng.normal(size=(*lead, n, n if rank is None else rank))
    return half @ half.mT + (0.2 * np.eye(n) if rank is None else 0)


def random_model(rng, reals=2, discretes=0, switching=True, singular=False, flat=False):
    """Interacting chains with lags, read by y (real) and o (discrete)."""
    model = Model()
    for name in "sr"[:discretes]:
        n = model.discretes[name] = 2 if reals else int(rng.integers(2, 4))
        others = [(other, 0) for other in model.discretes if other != name and rng.random() < 0.6]
        for past, only in (([], 0), ([(name, 1)], None)):
            mentions = [*past, *others, (name, 0)]
            lead = [model.discretes[each] for each, _ in mentions[:-1]]
            model.factors.append(Discrete(mentions, rng.dirichlet(np.ones(n), lead), only=only))
    chains = list(model.discretes)

    def gauss(child, parents, only=None, rank=None, lags=(0,)):
        modes = [(s, int(rng.choice(lags))) for s in chains if switching and rng.random() < 0.6]
        lead, n = [model.discretes[s] for s, _ in modes], model.reals[child]
        parents = [
            (p, lag, 0.6 * rng.normal(size=(*lead, n, model.reals[p]))) for p, lag in parents
        ]
        cov = random_cov(rng, lead, n, rank)
        model.factors.append(Gauss(child, parents, modes, rng.normal(size=(*lead, n)), cov, only))

    states = list("xw"[:reals])
    model.reals = {name: int(rng.integers(1, 4)) for name in states}
    for i, name in enumerate(states):
        depth = int(rng.integers(1, 3))
        parents = [(name, depth), *((other, 1) for other in states if rng.random() < 0.5)]
        parents += [(other, 0) for other in states[:i] if rng.random() < 0.5]
        rank = int(rng.integers(model.reals[name])) if singular and rng.random() < 0.7 else None
        gauss(name, list(dict.fromkeys(parents)), rank=rank, lags=(0, 0, 1))
        for t in range(depth):
            if not flat or rng.random() < 0.4:
                gauss(name, [], only=t)
    model.reals["y"] = int(rng.integers(1, 4))
    rank = model.reals["y"] - 1 if singular and states and rng.random() < 0.4 else None
    gauss("y", [(name, 0) for name in states], rank=rank)
    if chains:
        model.discretes["o"] = 2
        emission = rng.dirichlet(np.ones(2), [model.discretes[chains[-1]]])
        model.factors.append(Discrete([(chains[-1], 0), ("o", 0)], emission))
        mentions = [(chains[0], int(rng.integers(1, 3))), (chains[-1], 0)]
        values = rng.random([model.discretes[name] for name, _ in mentions])
        model.factors.append(Discrete(mentions, values, normalised=False))
    return model


def random_data(rng, model, length, gaps=True):
    data = {"y": rng.normal(size=(length, model.reals["y"]))}
    if "o" in model.discretes:
        data["o"] = rng.integers(2, size=length).astype(float)
    if gaps:
        data["y"][rng.random(data["y"].shape) < 0.2] = np.nan
        if "o" in data:
            data["o"][rng.integers(length)] = np.nan
    return data
