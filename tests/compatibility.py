"""Every node under every schedule and driver, on problems that a grid or a formula solves.

Run as a script, this writes the tables in docs/compatibility.md.
"""

import functools
import re
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit, logsumexp, ndtri

import factorgraph as fg
from factorgraph import nodes, schedules

PAGE = Path(__file__).parents[1] / "docs" / "compatibility.md"
GRID = np.linspace(-7.5, 7.5, 240)
STAY = np.array([[0.8, 0.2], [0.3, 0.7]])
READINGS, VOTES, NOISE = np.array([0.9, 0.4]), np.array([1, 1]), 0.5
COUNTS = np.array([3.0, 0.0])
#: How far an approximation may be from the oracle, and how far anything that claims to be exact.
NEAR, EXACT = 0.1, 1e-6


class Oracle(NamedTuple):
    """The beliefs about the last step, by name, and the log evidence."""

    beliefs: dict
    log_evidence: float


class Laplace(nodes.Node):
    child = "y"

    def log_density(self, y, x):
        return -abs(y - x) - np.log(2)


def bend(x):
    return x + 0.2 * np.sin(x)


@dataclass(frozen=True, eq=False)
class Chain:
    """A node on a real chain x and a discrete one s. `weight(x, s)` is its value, at each step."""

    node: Callable
    weight: Callable
    data: np.ndarray | None = None
    sticky: bool = False
    #: Whether the data give the discrete chain, at its first state.
    told: bool = False

    @functools.cache  # noqa: B019
    def graph(self, planned=True):
        g = fg.Graph()
        x, u = g.real("x", 1, over="time"), g.input("u", 1, over="time")
        s = g.discrete("s", 2, over="time")
        g.add(
            nodes.Normal(x.first, fg.Parameter("start", 0.3), cov=1.0),
            nodes.Normal(x, 0.8 * x.prev + u.prev, cov=NOISE),
            nodes.Categorical(s.first, [0.6, 0.4]),
            nodes.Sticky(s, 0.2) if self.sticky else nodes.Categorical(s, fg.select(STAY, s.prev)),
            nodes.Cost(x),
            nodes.Cost(u),
        )
        declare = g.discrete if self.data is VOTES else g.real
        y = None if self.data is None else declare("y", 2 if self.data is VOTES else 1, over="time")
        return g.add(self.node(g, y, x, s))

    def given(self):
        states = {"s": np.zeros(2, int)} if self.told else {}
        return {"u": np.zeros(2)} | states | ({} if self.data is None else {"y": self.data})

    def logs(self, start=0.3, steps=2):
        """Return the log weights on a grid over (x0, s0) or (x0, s0, x1, s1)."""
        x, s, width = GRID[:, None], np.arange(2), np.log(GRID[1] - GRID[0])
        readings = [None] * 2 if self.data is None else self.data
        with np.errstate(divide="ignore"):
            own = [np.log(self.weight(y, x, s) * np.ones((len(x), 2))) + width for y in readings]
        own = [np.where(s * self.told, -np.inf, each) for each in own]
        first = stats.norm.logpdf(x, start) + np.log([0.6, 0.4]) + own[0]
        if steps == 1:
            return first
        moves = stats.norm.logpdf(GRID, 0.8 * x, np.sqrt(NOISE))[:, None, :, None]
        stay = np.log([[0.8, 0.2], [0.2, 0.8]] if self.sticky else STAY)[:, None]
        return first[..., None, None] + moves + stay + own[1]

    @functools.cache  # noqa: B019
    def oracle(self, start=0.3, steps=2):
        logs = self.logs(start, steps)
        last = np.exp(logs - logsumexp(logs)).reshape(-1, len(GRID), 2).sum(0)
        return Oracle({"x": GRID @ last.sum(1), "s": last.sum(0)}, logsumexp(logs))


@dataclass(frozen=True, eq=False)
class Conjugate:
    """A prior over a parameter w and the node that reads it, with only data below them."""

    factors: Callable
    right: Oracle
    data: np.ndarray

    @functools.cache  # noqa: B019
    def graph(self, planned=False):
        g = fg.Graph()
        y = g.discrete("y", 2, over="time") if self.data is VOTES else g.real("y", 1, over="time")
        g.add(*self.factors(g, y))
        if planned:
            x, u = g.real("x", 1, over="time"), g.variables.get("u") or g.input("u", 1, over="time")
            g.add(nodes.Normal(x, 0.8 * x.prev + u.prev, cov=NOISE), nodes.Cost(x), nodes.Cost(u))
        return g

    def given(self):
        return {"y": self.data}

    def oracle(self):
        return self.right


def student(shape, rate, precision=np.inf):
    """Return the log density of the readings under a Gamma precision and a mean about zero."""
    scale = rate / shape * (np.eye(2) + 1 / precision)
    return stats.multivariate_t(shape=scale, df=2 * shape).logpdf(READINGS)


def precision(prior):
    right = Oracle({"w": 3 / (1.5 + READINGS @ READINGS / 2)}, student(2, 1.5))
    return Conjugate(
        lambda g, y: [prior(w := g.random("w")), nodes.NormalPrecision(y, 0.0, w)], right, READINGS
    )


def mean(prior):
    right = Oracle({"w": READINGS.sum() / 2.5}, student(2, 1.5, 0.5))
    return Conjugate(
        lambda g, y: [prior(w := g.random("w")), nodes.Regression(y, w)], right, READINGS
    )


def experts():
    """Two regressions, and a sticky chain that picks one. The oracle sums over its four paths."""
    centres = np.array([0.5, 4.0])

    def factors(g, y):
        s, w = g.discrete("s", 2, over="time"), g.random("w", over="expert")
        start = nodes.Categorical(s.first, [0.5, 0.5])
        prior = nodes.NormalGamma(w, centres[:, None, None], 20.0, 20.0, 20.0)
        return start, nodes.Sticky(s, 0.2), prior, nodes.Regression(y, fg.select(w, s))

    alone = stats.t(40, centres, np.sqrt(1.05)).logpdf(READINGS[:, None])
    logs = np.log(0.5 * 0.2) + alone[0][:, None] + alone[1]
    for k, centre in enumerate(centres):
        both = stats.multivariate_t([centre] * 2, np.eye(2) + 0.05, 40)
        logs[k, k] = np.log(0.5 * 0.8) + both.logpdf(READINGS)
    right = Oracle({"s": np.exp(logs - logsumexp(logs)).sum(0)}, logsumexp(logs))
    return Conjugate(factors, right, READINGS)


def aim():
    """The input minimises ``E[tau (w u - 1)^2] = E[tau] (E[w] u - 1)^2 + u^2 / precision``."""

    def factors(g, y):
        u, w = g.input("u", 1, over="time"), g.random("w")
        reader = nodes.Regression(y, w, on=[u.prev])
        return nodes.NormalGamma(w, 2.0, 1.0, 3.0, 1.0), reader, nodes.Aim(u, w, [], goal=1.0)

    def best_input(slope, precision, tau):
        return tau * slope / (tau * slope**2 + 1 / precision)

    u, y = best_input(2, 1, 3), READINGS[1]
    rate = 1 + (y - 2 * u) ** 2 / (2 + 2 * u * u)
    right = best_input((2 + u * y) / (1 + u * u), 1 + u * u, 3.5 / rate)
    return Conjugate(factors, Oracle({"u": right}, None), READINGS)


def blend(g, y):
    u, w = g.input("u", 1, over="time"), g.random("w")
    prior = nodes.NormalGamma(w, 0.0, 0.5, 2.0, 1.5)
    return prior, nodes.Regression(y, w), nodes.Blend(u, w, [1.0])


def gaussian_gate(x):
    return 1 / (1 + stats.norm.pdf(x, -1, 1.5) / stats.norm.pdf(x, 1, 1))


def parity(g, y, x, s):
    twin = g.discrete("twin", 2, over="time")
    g.add(nodes.Categorical(twin, [0.25, 0.75]))
    return nodes.Parity([s, twin])


def stationary(g, y, x, s):
    """Two chains of variance 1/4, whose correlations from step to step cancel in their sum."""
    z = g.real("z", 2, over="time")
    g.add(nodes.Stationary(z), nodes.Normal(z, [0.6, -0.6] * z.prev, cov=0.16))
    return nodes.Normal(y, x + z[0] + z[1], cov=0.5)


def diffusing(drift):
    """As `stationary`, with one chain in continuous time."""

    def node(g, y, x, s):
        z, w = g.real("z", 1, over="time"), g.real("w", 1, over="time")
        g.add(nodes.Normal(z.first, 0.0, 0.25), nodes.Normal(w.first, 0.0, 0.25))
        g.add(nodes.SDE(z, *drift(z), dt=-np.log(0.6), diffusion=0.5))
        g.add(nodes.Normal(w, -0.6 * w.prev, cov=0.16))
        return nodes.Normal(y, x + z + w, cov=0.5)

    return Chain(node, lambda y, x, s: stats.norm.pdf(y, x), READINGS)


NODES = {
    "Normal": Chain(
        lambda g, y, x, s: nodes.Normal(y, x, cov=1.0),
        lambda y, x, s: stats.norm.pdf(y, x),
        READINGS,
    ),
    "Normal with select": Chain(
        lambda g, y, x, s: nodes.Normal(y, x + fg.select([0.0, 0.5], s), cov=1.0),
        lambda y, x, s: stats.norm.pdf(y, x + 0.5 * s),
        READINGS,
    ),
    "Categorical": Chain(
        lambda g, y, x, s: nodes.Categorical(y, fg.select(STAY, s)),
        lambda y, x, s: STAY[s, y],
        VOTES,
    ),
    "Sticky": Chain(
        lambda g, y, x, s: nodes.Normal(y, fg.select([0.0, 1.0], s), cov=1.0),
        lambda y, x, s: stats.norm.pdf(y, s),
        READINGS,
        sticky=True,
    ),
    "Stationary": Chain(stationary, lambda y, x, s: stats.norm.pdf(y, x), READINGS),
    "SDE": diffusing(lambda z: [-z.prev]),
    "SDE with a function": diffusing(lambda z: [np.negative, z.prev]),
    "Table": Chain(lambda g, y, x, s: nodes.Table([s], [1, 3]), lambda y, x, s: 1 + 2 * s),
    "Constraint": Chain(lambda g, y, x, s: nodes.Constraint(x, upper=2.0), lambda y, x, s: 1.0),
    "Parity": Chain(parity, lambda y, x, s: 0.25 + 0.5 * s),
    "Nonlinear": Chain(
        lambda g, y, x, s: nodes.Nonlinear(y, bend, x, cov=1.0),
        lambda y, x, s: stats.norm.pdf(y, bend(x)),
        READINGS,
    ),
    "Angular": Chain(
        lambda g, y, x, s: nodes.Angular(y, x, 1.0, period=20),
        lambda y, x, s: stats.norm.pdf(y - 20, x),
        READINGS + 20,
    ),
    "Probit": Chain(
        lambda g, y, x, s: nodes.Probit(y, x), lambda y, x, s: stats.norm.cdf(x), VOTES
    ),
    "GreaterThan": Chain(lambda g, y, x, s: nodes.GreaterThan(x, 0.0), lambda y, x, s: x > 0),
    "SoftmaxGate": Chain(
        lambda g, y, x, s: nodes.SoftmaxGate(y, x, [[0.0], [1.5]]),
        lambda y, x, s: expit(1.5 * x),
        VOTES,
    ),
    "GaussianGate": Chain(
        lambda g, y, x, s: nodes.GaussianGate(y, x, [[-1.0], [1.0]], [[[2.25]], [[1.0]]]),
        lambda y, x, s: gaussian_gate(x),
        VOTES,
    ),
    "Poisson": Chain(
        lambda g, y, x, s: nodes.Poisson(y, x),
        lambda y, x, s: stats.poisson.pmf(y, np.exp(x)),
        COUNTS,
    ),
    "Binomial": Chain(
        lambda g, y, x, s: nodes.Binomial(y, x, 4),
        lambda y, x, s: stats.binom.pmf(y, 4, expit(x)),
        COUNTS,
    ),
    "StudentT": Chain(
        lambda g, y, x, s: nodes.StudentT(y, x, 1.0, 4),
        lambda y, x, s: stats.t.pdf(y, 4, x),
        READINGS,
    ),
    "CostLikelihood": Chain(
        lambda g, y, x, s: nodes.CostLikelihood(x - 1.0, weight=2.0),
        lambda y, x, s: stats.norm.pdf(np.sqrt(2) * (x - 1)),
    ),
    "Node": Chain(
        lambda g, y, x, s: Laplace(y, x), lambda y, x, s: stats.laplace.pdf(y, x), READINGS
    ),
    "Dirichlet": Conjugate(
        lambda g, y: [nodes.Dirichlet(w := g.random("w"), [1.0, 2.0]), nodes.Categorical(y, w)],
        Oracle({"w": np.array([0.2, 0.8])}, np.log(2 / 3 * 3 / 4)),
        VOTES,
    ),
    "PointWeights": Conjugate(
        lambda g, y: [nodes.PointWeights(w := g.random("w")), nodes.Categorical(y, w)],
        Oracle({"w": np.array([0.0, 1.0])}, None),
        VOTES,
    ),
    "Gamma, NormalPrecision": precision(lambda w: nodes.Gamma(w, 2.0, 1.5)),
    "Wishart, NormalPrecision": precision(lambda w: nodes.Wishart(w, 4.0, 3.0)),
    "NormalGamma, Regression": mean(lambda w: nodes.NormalGamma(w, 0.0, 0.5, 2.0, 1.5)),
    "NormalWishart, Regression": mean(lambda w: nodes.NormalWishart(w, 0.0, 0.5, 4.0, 3.0)),
    "MatrixNormalWishart, Regression": mean(
        lambda w: nodes.MatrixNormalWishart(w, 0.0, 0.5, 4.0, 3.0)
    ),
    "Sticky, Regression": experts(),
    "Aim": aim(),
    "Blend": Conjugate(blend, Oracle({"u": READINGS.sum() / 2.5}, None), READINGS),
}
TOLD = replace(NODES["Nonlinear"], told=True)
SCHEDULES = {
    "Filter": schedules.Filter(),
    "ForwardBackward": schedules.ForwardBackward(),
    "Exact": schedules.Exact(),
    "JunctionTree": schedules.JunctionTree(),
    "SumProduct": schedules.SumProduct(),
    "Loopy": schedules.Loopy(tol=1e-9, damping=0.0),
    "ExpectationPropagation": schedules.ExpectationPropagation(tol=1e-9, damping=0.0),
    "Particles": schedules.Particles(4000, seed=0),
    "GaussNewton": schedules.GaussNewton(),
    "JointPropagation": schedules.JointPropagation(),
    "Variational": schedules.Variational(),
    "Online": schedules.Online(),
    "Hypotheses": schedules.Hypotheses(),
}
PLANNERS = {
    "DynamicProgramming": schedules.DynamicProgramming(),
    "Iterated": schedules.Iterated(),
    "PathIntegral": schedules.PathIntegral(noise=1e-8),
}


def judged(found, right, exact):
    """Return the word for an answer, having held it to what that word claims."""
    assert_allclose(found, right, rtol=0, atol=EXACT if exact else NEAR)
    return "exact" if exact else "approx."


def verdict(post, right, last=lambda values: values):
    found = [np.ravel(last(post[name])) for name in right.beliefs]
    wanted = [np.ravel(values) for values in right.beliefs.values()]
    if right.log_evidence is not None:
        found.append(np.ravel(post.log_evidence)[:1])
        wanted.append([right.log_evidence])
    return judged(np.concatenate(found), np.concatenate(wanted), post.exact)


def at_end(belief):
    values = np.asarray(belief)
    return values[-1] if "time" in belief.dims else values


def integrates(case):
    """Tell whether each draw takes an integration, which is slow in NumPy."""
    return any(f.continuous and not f.linear for f in case.graph().factors)


def infer(case, schedule):
    many = isinstance(schedule, schedules.Particles) and integrates(case)
    post = fg.infer(case.graph(), case.given(), schedule, compiled=many)
    right = case.oracle()
    if isinstance(schedule, schedules.GaussNewton) and not post.exact:
        joint = logsumexp(case.logs(), (1, 3))
        right = right._replace(beliefs=right.beliefs | {"x": GRID[joint.max(0).argmax()]})
    return verdict(post, right, at_end)


def batch(case, schedule):
    data = {k: xr.DataArray([v, v], dims=("run", "time")) for k, v in case.given().items()}
    post = fg.infer(
        case.graph(), {k: v.chunk(run=1) for k, v in data.items()}, schedule, compiled=False
    )

    def last(belief):
        arrays = belief.to_dataset()
        values = arrays["probs" if "probs" in arrays else "mean"].isel(run=1)
        return values.isel(time=-1, missing_dims="ignore").values

    return verdict(post, case.oracle(), last)


def stream(case, schedule):
    live, given = fg.stream(case.graph(), 0, schedule, compiled=False), case.given()
    beliefs = [live.update({name: values[t] for name, values in given.items()}) for t in (0, 1)]
    return verdict(beliefs[-1], case.oracle())


def step(case, schedule):
    run = fg.start(case.graph(), case.given(), schedule, compiled=False)
    run.step()
    return verdict(run.finish(), case.oracle(), at_end)


def save(case, schedule):
    with tempfile.TemporaryDirectory() as folder:
        path, own = Path(folder) / "post.nc", [Laplace, bend]
        fg.save(fg.infer(case.graph(), case.given(), schedule, compiled=False), path, own=own)
        return verdict(fg.load(path, own=own), case.oracle(), at_end)


def fit(case, schedule):
    options = {"schedule": schedule, "iterations": 1, "tol": 0, "compiled": False}
    found = fg.fit(case.graph(), case.given(), **options)
    right = case.oracle(float(found["start"])).log_evidence
    assert right > case.oracle().log_evidence - EXACT
    return judged(found.log_evidence, right, found.exact)


def best(case, schedule):
    found = fg.most_probable(case.graph(), case.given(), schedule, compiled=False)
    paths = logsumexp(case.logs(), (0, 2))
    judged(found["s"].values, np.unravel_index(np.argmax(paths), paths.shape), True)
    return "exact" if found.exact else "approx."


class Stratified(np.random.Generator):
    """Fills arrays with a Latin hypercube along their first axis, which is that of the draws."""

    def random(self, *, out):
        strata = self.permuted(np.indices(out.shape)[0], axis=0)
        out[...] = (strata + super().random(out.shape)) / len(out)
        return out

    def standard_normal(self, *, out):
        return ndtri(self.random(out=out), out=out)


def sample(case, schedule):
    """A chain draws one at a time, so it gets few draws whose mean is as sure as that of many."""
    chains = schedules.Filter | schedules.ForwardBackward | schedules.Exact | None
    few = isinstance(case, Chain) and isinstance(schedule, chains)
    n, seed = (40, Stratified(np.random.PCG64(0))) if few else (500, 0)
    if schedule is None:
        compiled = integrates(case) or any(f.has.reweighted for f in case.graph().factors)
        draws = fg.sample(case.graph(), case.given(), n, seed=seed, compiled=compiled)
    else:
        draws = fg.infer(case.graph(), case.given(), schedule, compiled=False).sample(n, seed=seed)
    for name, right in case.oracle().beliefs.items():
        if name in case.given():
            continue
        last = draws[name].isel(time=-1, missing_dims="ignore").values
        found = np.mean(last, 0).ravel()
        assert_allclose(found, right[1] if name == "s" else right, atol=4 * np.sqrt(1.2 / 500))
    return "yes"


def plan(case, schedule):
    """From x = 1, the input u costs ``(u**2 + (0.8 + u)**2) / 2``."""
    start = {"x": [1.0], "s": 0} if isinstance(case, Chain) else {"x": [1.0]}
    policy = fg.plan(case.graph(True), "u", 2, start, schedule, compiled=False)
    judged(np.ravel(policy.action), [-0.4], True)
    return "yes"


def control(case, schedule):
    direct = case.data is None or isinstance(case, Conjugate)  # no reading there depends on x
    measured, reading = ("x", 1.0) if direct else ("y", case.data[0])
    pilot = fg.Controller(case.graph(True), "u", 2, measured=measured, compiled=False)
    action = np.ravel(pilot.act(reading))
    state = reading if direct else case.oracle(steps=1).beliefs["x"]
    judged(action, [-0.4 * state], False)
    return "yes"


def hardest(schedule):
    """Return the case to put through each call: one with a mixture, if the schedule takes those."""
    if isinstance(schedule, schedules.SumProduct):
        return NODES["Normal"]
    if isinstance(schedule, schedules.GaussNewton):
        return TOLD
    if isinstance(schedule, schedules.JointPropagation):
        return NODES["Poisson"]
    return NODES["Sticky, Regression" if schedule.bayesian else "Normal with select"]


def guessing():
    """A coin is seen through a sensor, and a wrong call costs 1: call what the sensor says."""
    g = fg.Graph()
    s, y, u = (g.discrete(name, 2, over="time") for name in "syu")
    g.add(
        nodes.Categorical(s.first, [0.5, 0.5]),
        nodes.Categorical(s, fg.select(np.eye(2), s.prev)),
        nodes.Categorical(y, fg.select([[0.8, 0.2], [0.2, 0.8]], s)),
        nodes.Cost([s, u], 1 - np.eye(2)),
    )
    return g, 1, lambda action: action == 1


def unknown_wiring():
    """Only a push shows which way the actuator is wired."""
    g = fg.Graph()
    s, u = g.discrete("s", 2), g.input("u", 1, over="time")
    x, y = g.real("x", 1, over="time"), g.real("y", 1, over="time")
    g.add(
        nodes.Categorical(s, [0.5, 0.5]),
        nodes.Normal(x.first, 5.0, cov=0.01),
        nodes.Normal(x, x.prev + fg.select([1.0, -1.0], s) * u.prev, cov=1e-4),
        nodes.Normal(y, x, cov=0.01),
        nodes.Cost(x),
        nodes.Cost(u, weight=0.1),
    )
    return g, 5.0, lambda action: 0.05 < abs(action).item() < 5


def under_doubt(case, call):
    (g, reading, right), schedule = case[0](), case[1]
    assert right(call(g, reading, schedule))
    return "yes"


def _after(g, reading):
    return fg.infer(g, {"y": [reading], "u": [0]}, compiled=False)


def _saved(policy):
    with tempfile.TemporaryDirectory() as folder:
        fg.save(policy, Path(folder) / "policy.nc")
        return fg.load(Path(folder) / "policy.nc")


BELIEF_PLANNERS = {
    "PointBased": (guessing, schedules.PointBased()),
    "DualControl": (unknown_wiring, schedules.DualControl()),
}
PLANNING_CALLS = {
    "plan": lambda g, y, how: fg.plan(g, "u", 4, _after(g, y), how, compiled=False).action,
    "start_plan": lambda g, y, how: fg.start_plan(g, "u", 4, _after(g, y), how).finish().action,
    "save": lambda g, y, how: _saved(fg.plan(g, "u", 4, _after(g, y), how, compiled=False)).action,
    "Controller": lambda g, y, how: fg.Controller(g, "u", 4, schedule=how, compiled=False).act(y),
}
DRIVERS = {
    "Dask batch": batch,
    "stream": stream,
    "start": step,
    "save": save,
    "fit": fit,
    "most_probable": best,
    "sample": sample,
}
#: Each table's heading, its rows, and for each column a function of the row.
TABLES = {
    "Nodes under each schedule": (
        NODES,
        {name: functools.partial(infer, schedule=how) for name, how in SCHEDULES.items()},
    ),
    "Nodes in each call, by default": (
        NODES,
        {name: functools.partial(call, schedule=None) for name, call in DRIVERS.items()}
        | {name: functools.partial(plan, schedule=how) for name, how in PLANNERS.items()}
        | {"Controller": functools.partial(control, schedule=None)},
    ),
    "Schedules in each call": (
        SCHEDULES | {"Particles(smooth=True)": schedules.Particles(2000, seed=0, smooth=True)},
        {name: lambda how, call=call: call(hardest(how), how) for name, call in DRIVERS.items()},
    ),
    "Planners over beliefs": (
        BELIEF_PLANNERS,
        {name: functools.partial(under_doubt, call=call) for name, call in PLANNING_CALLS.items()},
    ),
}


def row(table, name):
    """Return the cells of one row. A refusal must give its reason, in a sentence or more."""
    rows, columns, cells = *TABLES[table], []
    for column in columns.values():
        try:
            with warnings.catch_warnings(action="error", category=fg.ConvergenceWarning):
                cells.append(column(rows[name]))
        except fg.FactorGraphError as error:
            assert len(str(error).split()) > 5
            cells.append("no")
    return f"| {', '.join(f'`{x}`' for x in name.split(', '))} | {' | '.join(cells)} |"


def section(text, table):
    """Return the match for a table's lines in the page."""
    return re.search(rf"## {table}\n(?:(?!\|).*\n)*((?:\|.*\n)+)", text)


if __name__ == "__main__":
    text = PAGE.read_text("utf-8")
    for table, (rows, columns) in TABLES.items():
        head = [f"| | {' | '.join(columns)} |", "|---" * (len(columns) + 1) + "|"]
        lines = "".join(f"{line}\n" for line in [*head, *(row(table, name) for name in rows)])
        start, stop = section(text, table).span(1)
        text = text[:start] + lines + text[stop:]
    PAGE.write_text(text, "utf-8")
