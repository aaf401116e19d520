"""Sum-product as a textbook gives it, in plain NumPy, and random trees to run it on."""

import functools

import numpy as np

import factorgraph as fg
from factorgraph.nodes import Normal, Table


def scopes(rng, count):
    """Return the variables of each factor of a random tree, with some factors of one variable."""
    found, n = [], 1
    while n < count:
        new = min(int(rng.integers(1, 3)), count - n)
        found.append([*range(n, n + new), int(rng.integers(n))])
        n += new
    return found + [[v] for v in range(count) if rng.random() < 0.6]


class DiscreteTree:
    """Tables, some with zeros, and evidence that is possible."""

    def __init__(self, seed, count=5):
        rng, self.graph = np.random.default_rng(seed), fg.Graph()
        self.sizes = rng.integers(2, 5, count)
        self.variables = [self.graph.discrete(f"v{i}", int(n)) for i, n in enumerate(self.sizes)]
        self.scopes, truth = scopes(rng, count), rng.integers(self.sizes)
        self.tables = []
        for scope in self.scopes:
            table = rng.random(self.sizes[scope]) * (rng.random(self.sizes[scope]) < 0.7)
            table[tuple(truth[scope])] += 0.1
            self.tables.append(table)
        pairs = zip(self.scopes, self.tables, strict=True)
        self.factors = [Table([self.variables[v] for v in s], table) for s, table in pairs]
        self.graph.add(*self.factors)
        self.seen = {v: int(truth[v]) for v in range(count) if rng.random() < 0.25}
        self.data = {f"v{v}": state for v, state in self.seen.items()}

    def to_factor(self, v, f, total=np.sum):
        message = np.eye(self.sizes[v])[self.seen[v]] if v in self.seen else np.ones(self.sizes[v])
        for other, scope in enumerate(self.scopes):
            if other != f and v in scope:
                message = message * self.to_variable(other, v, total)
        return message / message.sum()

    def to_variable(self, f, v, total=np.sum):
        scope = self.scopes[f]
        terms = [np.ones(self.sizes[u]) if u == v else self.to_factor(u, f, total) for u in scope]
        weighted = self.tables[f] * functools.reduce(np.multiply.outer, terms)
        message = total(weighted, tuple(k for k, u in enumerate(scope) if u != v))
        return message / message.sum()


class GaussianTree:
    """Linear factors. A message is ``(precision, shift)``, or the value of an observed variable."""

    def __init__(self, seed, count=4):
        rng, self.graph = np.random.default_rng(seed), fg.Graph()
        self.sizes = rng.integers(1, 3, count)
        self.variables = [self.graph.real(f"v{i}", int(n)) for i, n in enumerate(self.sizes)]
        self.scopes = [s for s in scopes(rng, count) if len(s) > 1] + [[v] for v in range(count)]
        self.factors, self.forms = [], []
        for child, *parents in self.scopes:
            n, var = self.sizes[child], rng.uniform(0.5, 2.0)
            slopes, offset = (
                [rng.normal(size=(n, self.sizes[p])) for p in parents],
                rng.normal(size=n),
            )
            mean = sum(
                (a @ self.variables[p] for a, p in zip(slopes, parents, strict=True)), offset
            )
            self.factors.append(Normal(self.variables[child], mean, cov=var))
            rows = np.hstack([np.eye(n), *(-a for a in slopes)])
            self.forms.append((rows.T @ rows / var, rows.T @ offset / var))
        self.graph.add(*self.factors)
        self.seen = {v: rng.normal(size=self.sizes[v]) for v in range(count) if rng.random() < 0.3}
        self.data = {f"v{v}": value for v, value in self.seen.items()}

    def to_factor(self, v, f):
        others = [k for k, scope in enumerate(self.scopes) if k != f and v in scope]
        messages = [self.to_variable(k, v) for k in others]
        zeros = np.zeros((self.sizes[v],) * 2), np.zeros(self.sizes[v])
        return tuple(map(sum, zip(zeros, *messages, strict=True)))

    def to_variable(self, f, v):
        precision, shift = (x.copy() for x in self.forms[f])
        owner = np.repeat(self.scopes[f], self.sizes[self.scopes[f]])
        for u in set(self.scopes[f]) - {v}:
            own = np.flatnonzero(owner == u)
            if u in self.seen:
                shift -= precision[:, own] @ self.seen[u]
            else:
                more, push = self.to_factor(u, f)
                precision[np.ix_(own, own)] += more
                shift[own] += push
        kept, gone = owner == v, (owner != v) & ~np.isin(owner, list(self.seen))
        gain = precision[kept][:, gone] @ np.linalg.inv(precision[gone][:, gone])
        return (
            precision[kept][:, kept] - gain @ precision[gone][:, kept],
            shift[kept] - gain @ shift[gone],
        )


def edges(tree):
    """Yield the number of the factor and of the variable at each edge, and then the two objects."""
    for f, scope in enumerate(tree.scopes):
        for v in scope:
            yield f, v, tree.factors[f], tree.variables[v]
