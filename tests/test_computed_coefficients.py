"""Computed coefficients, against graphs whose arrays were worked out beforehand in plain NumPy."""

import functools
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.special
import scipy.stats
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import factorgraph as fg
from factorgraph import nodes, schedules
from factorgraph.expressions import ParameterTape, computed
from factorgraph.nodes import Categorical, Cost, Nonlinear, Normal, Table

RNG = np.random.default_rng(0)
Y, DT = RNG.normal(size=(7, 2)), RNG.uniform(0.2, 2.0, 7)
START = {"a": 0.7, "v": np.array([0.4, 1.3]), "M": np.array([[0.5, 0.2], [-0.3, 0.8]])}
OTHER = {"a": 0.3, "v": np.array([0.9, 0.6]), "M": np.array([[0.2, -0.4], [0.1, 0.6]])}

#: Each takes a scalar, a vector and a matrix, as arrays or as expressions, and gives a matrix.
FORMULAS = {
    "ufuncs": lambda a, v, M: np.exp(-1 / a) * np.tanh(M) - abs(M) ** a / 2**a,
    "list": lambda a, v, M: [[a, 1], [0, v[1] * v[0]]],
    "object array": lambda a, v, M: np.array([[np.cos(a), np.sin(a)], [-np.sin(a), 0.5]]),
    "ufunc on objects": lambda a, v, M: np.exp(np.array([v, [a, M[0, 1]]])),
    "long sum": lambda a, v, M: np.diag(sum(v[::-1] * a / k**2 for k in range(1, 120))) / 4,
    "products": lambda a, v, M: M @ np.diag(v) @ M.T / (v @ v),
    "linear": lambda a, v, M: np.eye(2) - 0.1 * (np.ones((2, 2)) @ M),
    "scalar plus matrix": lambda a, v, M: 0.1 + M - a,
    "broadcast": lambda a, v, M: M * v + v[:, None] * (1 - a),
    "blocks": lambda a, v, M: np.vstack([v, np.concatenate([M[0, :1], [0.3]])]),
    "whole": lambda a, v, M: np.linalg.solve(M + 2 * np.eye(2), np.outer(v, v)) / v.sum(),
    "corners": lambda a, v, M: np.where(M > 0, np.square(M), scipy.special.expit(a)),
    "triangle": lambda a, v, M: np.tril(M)[::-1] * np.maximum(v, 0.5)[..., 0],
}


def parameters():
    return [fg.Parameter(name, value) for name, value in START.items()]


def chain(make):
    """A chain whose transition matrix and process noise are ``make(graph)``."""
    g = fg.Graph()
    x, y = g.real("x", 2, over="time"), g.real("y", 2, over="time")
    A, Q = make(g)
    return g.add(Normal(x.first, 0, 1.0), Normal(x, A @ x.prev, Q), Normal(y, x, 0.5))


def assert_same(one, other):
    np.testing.assert_allclose(one.log_evidence, other.log_evidence, rtol=1e-9)
    np.testing.assert_allclose(one["x"].mean, other["x"].mean, atol=1e-8)


def over_time(values):
    values = np.array(values)
    return fg.array(xr.DataArray(values, dims=["time", "i", "j"][: values.ndim]))


@pytest.mark.parametrize("name", FORMULAS)
def test_arithmetic_on_parameters_is_numpys(name):
    g = chain(lambda _: (FORMULAS[name](*parameters()), 0.3))
    for values in (START, OTHER):
        plain = chain(lambda _, at=values: (np.array(FORMULAS[name](**at), float), 0.3))
        used = {key: values[key] for key in g.parameters} if values is OTHER else None
        assert_same(fg.infer(g, {"y": Y}, parameters=used), fg.infer(plain, {"y": Y}))


def exponential(a, v, M):
    return computed(lambda M, a: scipy.linalg.expm(M * a), M, a * v[0])


@pytest.mark.parametrize("formula", [*FORMULAS.values(), exponential], ids=[*FORMULAS, "expm"])
def test_a_gradient_is_pulled_back_to_the_parameters(formula):
    g = fg.Graph()
    g.add(Table([g.discrete("r", 2), g.discrete("s", 2)], np.exp(fg.array(formula(*parameters())))))
    tape, (which,) = ParameterTape.of(g.template), g.template.factors[0].coefficients
    at, weights = tape.coefficients[which], np.array([[1.0, -2.0], [0.5, 3.0]])
    theta = tape.vector({name: OTHER[name] for name in g.parameters})

    def total(theta):
        return (weights * tape.forward(theta)[at]).sum()

    seeds = np.bincount(at.ravel(), weights.ravel(), tape.size)
    wanted = [(total(theta + h) - total(theta - h)) / 2e-6 for h in 1e-6 * np.eye(len(theta))]
    np.testing.assert_allclose(tape.backward(tape.forward(theta), seeds), wanted, atol=1e-6)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from("+-*/@"), *[st.integers(0, 99)] * 2), max_size=5))
def test_any_arithmetic_on_parameters_and_inputs_gives_numpys_mean(steps):
    g = fg.Graph()
    u, dt, x = g.input("u", 2), g.input("dt"), g.real("x", 2)
    ours = [*parameters(), u, dt, fg.array([1.5, 2.5]), fg.array(np.eye(2) + 1)]
    theirs = [*map(np.array, [*OTHER.values(), [1.2, 0.7], 0.4, [1.5, 2.5], np.eye(2) + 1])]
    for op, *picks in steps:
        i, j = (pick % len(ours) for pick in picks)
        fits = min(theirs[i].ndim, theirs[j].ndim) if op == "@" else op != "/" or theirs[j].all()
        for pool in (ours, theirs) if fits else ():
            pool.append(eval(f"left {op} right", {"left": pool[i], "right": pool[j]}))
    last, wanted = ours[-1], theirs[-1]
    g.add(Normal(x, last @ np.ones(2) if wanted.ndim == 2 else last * [1, 1], 1.0))
    values = {name: OTHER[name] for name in g.parameters}
    found = fg.infer(g, {"u": [1.2, 0.7], "dt": 0.4}, parameters=values)["x"].mean
    np.testing.assert_allclose(
        found, np.ones(2) * (wanted.sum(1) if wanted.ndim == 2 else wanted), atol=1e-9
    )


def transition(dt, tau):
    return np.array([[1, dt], [0, np.exp(-dt / tau)]])


def irregular(own=False):
    def make(g):
        dt, tau = g.input("dt", over="time"), fg.Parameter("tau", 3.0, bounds=(0, None))
        A = computed(transition, dt, tau) if own else [[1, dt], [0, np.exp(-dt / tau)]]
        return A, fg.Parameter("sd", 0.8) ** 2 * dt

    return chain(make)


def worked_out(dts, tau=3.0):
    return chain(lambda _: (over_time([transition(dt, tau) for dt in dts]), over_time(0.64 * dts)))


@pytest.mark.parametrize(
    ("schedule", "compiled", "own"),
    [
        (None, False, False),
        (None, True, False),
        (None, True, True),
        (schedules.JunctionTree(), False, True),
        (schedules.Loopy(), False, False),
    ],
)
def test_coefficients_follow_their_inputs(schedule, compiled, own):
    data = {"y": Y, "dt": np.r_[np.nan, DT[1:]]}
    found = fg.infer(irregular(own), data, schedule, parameters={"tau": 1.5}, compiled=compiled)
    assert_same(found, fg.infer(worked_out(DT, 1.5), {"y": Y}))


def test_each_member_of_a_batch_has_its_own_inputs():
    dts = xr.DataArray([DT, DT[::-1]], dims=["run", "time"])
    found = fg.infer(irregular(), {"y": Y, "dt": dts}).log_evidence
    wanted = [fg.infer(worked_out(each), {"y": Y}).log_evidence for each in dts.values]
    np.testing.assert_allclose(found, wanted)


def test_a_stream_and_a_forecast_follow_inputs_and_parameters():
    live = fg.stream(irregular(own=True), compiled=False)
    for y, dt in zip(Y, DT, strict=True):
        now = live.update({"y": y, "dt": dt}, parameters={"tau": 1.5})
    wanted = fg.infer(worked_out(DT, 1.5), {"y": Y})
    np.testing.assert_allclose(now["x"].mean, wanted["x"].mean[-1])
    post = fg.infer(irregular(), {"y": Y[:5], "dt": DT[:5]})
    wanted = fg.infer(worked_out(DT), {"y": np.r_[Y[:5], np.full((2, 2), np.nan)]})
    np.testing.assert_allclose(post.forecast(2, {"dt": DT[5:]})["y"].cov, wanted["y"].cov[5:])


@pytest.mark.parametrize("compiled", [False, True])
def test_a_stream_refuses_a_negative_time_step_and_stays_as_it_was(compiled):
    g = chain(lambda g: (np.eye(2), g.input("dt", over="time") * np.array([[1, 0.5], [0.5, 1]])))
    live = fg.stream(g, compiled=compiled)
    for y, dt in zip(Y, DT, strict=True):
        if live.time > 3:
            with pytest.raises(fg.DataError, match=r"At time \d.*dt = -0.1.*negative diagonal"):
                live.update({"y": y, "dt": -0.1})
        live.update({"y": y, "dt": dt})
    assert live.log_evidence == pytest.approx(fg.infer(g, {"y": Y, "dt": DT}).log_evidence)


def test_selections_and_inputs_combine_under_modes():
    def graph(worked):
        g = fg.Graph()
        s, x = g.discrete("s", ["calm", "wild"], over="time"), g.real("x", over="time")
        dt, p = g.input("dt", over="time"), fg.Parameter("p", 0.8, bounds=(0, 1))
        sd = fg.Parameter("sd", pd.Series({"wild": 2.0, "calm": 0.5}))
        stay = np.exp(-dt * p)
        P, cov = [[stay, 1 - stay], [1 - p, p]], fg.select(sd, s) ** 2 * fg.select(sd, s.prev) * dt
        if worked:
            P = over_time([[[np.exp(-0.8 * t), 1 - np.exp(-0.8 * t)], [0.2, 0.8]] for t in DT])
            cov = fg.select(over_time([np.outer([0.25, 4], [0.5, 2]) * t for t in DT]), s, s.prev)
        first = Categorical(s.first, [1 - p, p])
        return g.add(first, Categorical(s, fg.select(P, s.prev)), Normal(x, 0, cov))

    found, wanted = (fg.infer(graph(each), {"x": Y[:, 0], "dt": DT}) for each in (False, True))
    np.testing.assert_allclose(found["s"].probs, wanted["s"].probs)


def test_labels_survive_arithmetic_and_are_matched_by_name():
    g = fg.Graph()
    x, u = g.real("x", ["pos", "vel"]), g.input("u", ["vel", "pos"])
    sd = fg.Parameter(
        "sd", pd.Series({"vel": 2.0, "pos": 3.0}), bounds=(0, pd.Series({"pos": 9, "vel": 5}))
    )
    gain = pd.Series({"pos": 10.0, "vel": 1.0})
    g.add(Normal(x, np.exp(u) + sd["pos"], np.diag(sd**2 * gain)))
    for values, (pos, vel) in [({}, (3, 2)), ({"sd": pd.Series({"pos": 7.0, "vel": 1.0})}, (7, 1))]:
        found = fg.infer(g, {"u": [0.0, 1.0]}, parameters=values)["x"]
        np.testing.assert_allclose(found.mean, [np.e + pos, 1 + pos])
        np.testing.assert_allclose(found.var, [10 * pos**2, vel**2])
    with pytest.raises(fg.GraphError, match="labelled"):
        g.add(Normal(x, 0, sd**2 * pd.Series({"pos": 1.0, "speed": 1.0})))


def test_a_parameter_over_time_is_computed_at_each_step_and_may_be_extended():
    def sd(n):
        return xr.DataArray(DT[:n], dims="time")

    g = chain(lambda _: (np.eye(2), fg.Parameter("sd", sd(5)) ** 2))
    ahead = fg.infer(g, {"y": Y[:5]}).forecast(2, parameters={"sd": sd(7)})
    plain = chain(lambda _: (np.eye(2), over_time(DT**2)))
    wanted = fg.infer(plain, {"y": np.r_[Y[:5], np.full((2, 2), np.nan)]})
    np.testing.assert_allclose(ahead["x"].cov, wanted["x"].cov[5:])


def test_a_plan_reads_computed_coefficients():
    def graph(worked):
        g = fg.Graph()
        x, u, dt = g.real("x", over="time"), g.input("u", over="time"), g.input("dt", over="time")
        tau, dt = (2.0, over_time(DT)) if worked else (fg.Parameter("tau", 2.0), dt)
        move = Normal(x, np.exp(-dt / tau) * x.prev + u.prev * dt, dt)
        return g.add(move, Cost(x, tau**2), Cost(u, 1 / tau))

    found = fg.plan(graph(False), "u", 7, data={"dt": DT})
    np.testing.assert_allclose(found.gain, fg.plan(graph(True), "u", 7).gain)
    with pytest.raises(fg.MissingRuleError, match="dt is not known"):
        fg.plan(graph(False), ["u", "dt"], 7)


def test_a_fit_through_a_formula_and_an_input_ends_at_the_maximum():
    data = {"y": Y + np.c_[np.zeros(7), 9 * 0.7 ** np.cumsum(DT)], "dt": DT}
    fit = fg.fit(irregular(), data, compiled=False)

    def loss(theta):
        values = dict(zip(("tau", "sd"), np.exp(theta), strict=True))
        return -fg.infer(g, data, parameters=values, compiled=False).log_evidence

    g = fit.graph
    at = np.log([fit["tau"], fit["sd"]])
    assert g.parameters["tau"].lower == 0
    assert loss(at) == pytest.approx(-fg.infer(g, data).log_evidence)
    assert all(loss(at + step) > loss(at) for step in 1e-2 * np.r_[np.eye(2), -np.eye(2)])


def test_an_argument_of_a_function_keeps_its_shape():
    g = fg.Graph()
    a, _, M = parameters()
    g.add(Nonlinear(g.real("x", 2), lambda a, M: [a, M[1, 0]], 2 * a, M @ M, cov=1.0))
    np.testing.assert_allclose(fg.infer(g)["x"].mean, [1.4, -0.39])


def test_a_custom_node_takes_and_is_checked_with_a_port_that_reads_an_input():
    class Laplace(nodes.Node):
        def log_density(self, y, scale):
            return -abs(y) / scale - np.log(2 * scale)

    g = fg.Graph()
    node = Laplace(g.real("y", over="time"), np.sqrt(g.input("dt", over="time")))
    found = fg.infer(g.add(node), {"y": Y[:, 0], "dt": DT}).log_evidence
    assert found == pytest.approx(scipy.stats.laplace.logpdf(Y[:, 0], 0, np.sqrt(DT)).sum())
    assert nodes.check(node, cases=1)


def test_a_zero_time_step_is_an_exact_reading_that_outweighs_a_density():
    g = fg.Graph()
    s, y, dt = g.discrete("s", 2), g.real("y"), g.input("dt")
    g.add(Categorical(s, [0.25, 0.75]), Normal(y, fg.select([1, 0], s), fg.select([dt, 1], s)))
    post = fg.infer(g, {"y": 0.5, "dt": 0.0})
    assert post.log_evidence == pytest.approx(np.log(0.75 * scipy.stats.norm.pdf(0.5)))
    assert fg.infer(g, {"y": 1.0, "dt": 0.0})["s"].probs[0] == 1


def test_each_call_sees_the_function_as_it_is_and_earlier_results_do_not():
    scale = [1.0]
    g = chain(lambda _: (np.eye(2), computed(lambda q: q * scale[0], fg.Parameter("q", 0.5))))
    before = fg.infer(g, {"y": Y}, parameters={"q": 0.3})
    scale[0] = 4.0
    assert_same(fg.infer(g, {"y": Y}), fg.infer(chain(lambda _: (np.eye(2), 2.0)), {"y": Y}))
    wanted = fg.infer(chain(lambda _: (np.eye(2), 0.3)), {"y": Y})
    np.testing.assert_allclose(before.forecast(1)["x"].cov, wanted.forecast(1)["x"].cov)


def test_formulas_are_saved_without_code(tmp_path):
    data, path = {"y": Y, "dt": DT}, tmp_path / "graph.fg"
    whole = [
        chain(lambda _, f=f: (f(*parameters()), 0.3))
        for f in [FORMULAS["whole"], FORMULAS["triangle"]]
    ]
    for g in [irregular(), *whole]:
        given = {name: data[name] for name in data if name in g}
        fg.save(g, path)
        for twin in (fg.load(path), pickle.loads(pickle.dumps(g))):
            assert_same(fg.infer(twin, given), fg.infer(g, given))
    fg.save(irregular(own=True), path)
    with pytest.raises(fg.FileError, match="needs your own 'transition'"):
        fg.load(path)
    again = fg.load(path, own=[transition])
    assert_same(fg.infer(again, data), fg.infer(irregular(), data))
    assert again.parameters["tau"].lower == 0


MISTAKES = {
    r"'tau' is -1, outside its bounds \(0, inf\)": lambda: fg.infer(
        irregular(), {"y": Y, "dt": DT}, parameters={"tau": -1.0}
    ),
    r"'v'\[1\] is 3, outside": lambda: fg.Parameter("v", [1, 3], bounds=(None, [2, 2])),
    r"at time 3, where dt = -0.5.*negative diagonal": lambda: fg.infer(
        irregular(), {"y": Y, "dt": np.where(np.arange(7) == 3, -0.5, DT)}
    ),
    "must be a pair": lambda: fg.Parameter("v", 1, bounds=0),
    "bounds of Parameter 'v' do not fit": lambda: fg.Parameter("v", [1, 2], bounds=([0] * 3, 5)),
    r"log\(a\) is not finite at a = -1": lambda: chain(
        lambda _: (np.eye(2), np.log(fg.Parameter("a", -1.0)))
    ),
    "negative diagonal": lambda: chain(lambda _: (np.eye(2), 1 - fg.Parameter("a", 2.0))),
    "cannot take a value of shape": lambda: fg.infer(
        irregular(), {"y": Y, "dt": DT}, parameters={"sd": [1.0, 2.0]}
    ),
    r"shapes \(2, 2\) and \(3, 3\)": lambda: chain(
        lambda _: (np.exp(parameters()[2] @ np.eye(3)), 1.0)
    ),
    "exp of x.*Nonlinear": lambda: chain(lambda g: (np.exp(g["x"]), 1.0)),
    "no fixed value.*fg.computed": lambda: float(parameters()[0]),
    "no fixed answer": lambda: max(parameters()[0], 0.5),
    "has no fixed value": lambda: np.asarray(parameters()[0], float),
    "Wrap it first": lambda: fg.array(xr.DataArray(DT, dims="time") * parameters()[0] ** 2),
    "100 operations deep": lambda: functools.reduce(np.hypot, [parameters()[0]] * 200),
    "fails on": lambda: chain(lambda _: (computed(lambda v: v[5], parameters()[1]), 1.0)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(fg.FactorGraphError, match=message):
        MISTAKES[message]()


def test_standard_errors_see_a_function_as_it_was_when_fitted():
    gain = [1.0]

    def fitted():
        g = fg.Graph()
        mean = computed(lambda m: gain[0] * m, fg.Parameter("m", 0.0))
        g.add(Normal(g.real("y", 1, "case"), mean, cov=1.0))
        return fg.fit(g, {"y": [1.0, 2.0, 3.0, 4.0]}, compiled=False)

    fit = fitted()
    gain[0] = 2.0
    np.testing.assert_allclose(fit.stderr["m"], 0.5, rtol=1e-4)
