"""`Stationary`, against chains that have been left to run for a long time."""

import numpy as np
import pandas as pd
import pytest

import factorgraph as fg
from factorgraph.expressions import ParameterTape
from factorgraph.nodes import Categorical, Nonlinear, Normal, Stationary

BURN, KEPT = 80, 5
P = fg.Parameter


def autoregression(g):
    x, ar = g.real("x", over="time"), P("ar", [0.5, -0.3, 0.2])
    mean = P("c", 1.5) + sum(a * x.lag(k + 1) for k, a in enumerate(ar))
    return [Normal(x, mean, P("sd", 0.7) ** 2)]


def arma(g):
    x, e, mu = g.real("x", over="time"), g.real("e", over="time"), P("mu", 2.0)
    past = P("a", 0.6) * (x.prev - mu) - 0.2 * (x.lag(2) - mu) + P("b", 0.4) * e.prev
    return [Normal(e, 0, P("var", 1.3)), Normal(x - mu, past + e, 0.0)]


def coupled(g):
    x, z = g.real("x", ["pos", "vel"], over="time"), g.real("z", over="time")
    A = P("A", pd.DataFrame([[0.1, 0.5], [0.6, -0.2]], ["vel", "pos"], ["vel", "pos"]))
    Q = P("Q", [[1.0, 0.3], [0.3, 0.5]])
    drift = A @ x.prev + P("b", [1.0, -0.5]) * z + 0.1 * x.lag(2)[["vel", "pos"]]
    return [Normal(z, 0.3 + z.prev @ P("f", [[0.7]]), 0.4), Normal(x, drift, Q @ Q.T)]


def companion(g):
    x, u = g.real("x", 2, over="time"), g.input("u", over="time")
    drift = [[P("a", 0.5), -0.4], [1, 0]] @ x.prev + P("b", [[2.0], [0]]) @ u.prev + [1, 0] * u
    return [Normal(x, drift, [P("q", 0.8), 0])]


def components(g):
    x = g.real("x", ["pos", "vel"], over="time")
    turn = Normal(x["vel"], 1 + P("k", [-0.3, 0.4]) @ x.prev, P("q", 0.8))
    return [turn, Normal(x["pos"], 0.5 * x.prev["pos"] + x.prev["vel"], 0)]


def started(dynamics):
    g = fg.Graph()
    factors = dynamics(g)
    return g.add(Stationary(g["x"]), *factors)


@pytest.mark.parametrize("dynamics", [autoregression, arma, coupled, companion, components])
def test_real_chains_start_where_a_long_run_ends(dynamics):
    g, plain = started(dynamics), fg.Graph()
    plain.add(*dynamics(plain))
    for variable in (v for v in plain.variables.values() if v.name in "xz"):
        plain.add(
            *(
                Normal(variable.at(time=t), 0, 1e-2)
                for t in range(
                    {autoregression: 3, companion: 1, components: 1}.get(
                        dynamics, 2 if variable.name == "x" else 1
                    )
                )
            )
        )
    values = {name: 0.9 * each.value for name, each in g.parameters.items()}
    inputs = np.r_[np.ones(BURN + 1), np.arange(KEPT - 1.0)]

    def window(graph, n):
        data = {"u": inputs[-n:]} if "u" in graph else None
        post = fg.infer(graph, data, sizes={"time": n}, parameters=values, compiled=False)
        reals = [v for v in graph.variables.values() if v.kind == "real"]
        return post.joint(*(v.at(time=n - 1 - k) for v in reals for k in range(KEPT)))

    found, wanted = window(g, KEPT), window(plain, BURN + KEPT)
    np.testing.assert_allclose(found.mean, wanted.mean, atol=1e-8)
    np.testing.assert_allclose(found.cov, wanted.cov, atol=1e-8)


def second_order(g):
    x, r = g.discrete("x", ["a", "b", "c"], over="time"), g.discrete("r", 2, over="time")
    rng, stay = np.random.default_rng(0), P("stay", 0.8)
    table = P("table", rng.dirichlet(np.ones(3), (3, 2, 3)))
    return [
        Categorical(r, fg.select([[stay, 1 - stay], [0.4, 0.6]], r.prev)),
        Categorical(x, fg.select(table, x.lag(2), r, x.prev)),
    ]


def test_discrete_chains_start_where_a_long_run_ends():
    g, plain = started(second_order), fg.Graph()
    plain.add(*second_order(plain))

    def window(graph, n):
        refs = [graph[name].at(time=n - 1 - k) for name in "xr" for k in range(3)]
        return fg.infer(graph, sizes={"time": n}, compiled=False).joint(*refs).probs.values

    np.testing.assert_allclose(window(g, 3), window(plain, 60), atol=1e-10)


def markov(table):
    g = fg.Graph()
    s = g.discrete("s", len(table), over="time")
    return g.add(Stationary(s), Categorical(s, fg.select(table, s.prev)))


def test_rare_moves_count_and_states_that_are_left_for_good_get_zero():
    table = [[1 - 1e-15, 1e-15, 0], [3e-15, 1 - 3e-15, 0], [0.2, 0.3, 0.5]]
    first = fg.infer(markov(table), sizes={"time": 1})["s"].probs.values[0]
    np.testing.assert_allclose(first, [0.75, 0.25, 0], rtol=1e-12)


@pytest.mark.parametrize("dynamics", [autoregression, arma, coupled, companion, second_order])
def test_the_start_has_exact_derivatives(dynamics):
    template = started(dynamics).template
    tape, rng = ParameterTape.of(template), np.random.default_rng(1)
    at = np.hstack([places.ravel() for places in tape.coefficients.values()])
    seeds = np.bincount(at, rng.normal(size=len(at)), tape.size)
    theta = tape.vector({})
    steps = 1e-6 * np.eye(len(theta))
    wanted = [seeds @ (tape.forward(theta + h) - tape.forward(theta - h)) / 2e-6 for h in steps]
    np.testing.assert_allclose(tape.backward(tape.forward(theta), seeds), wanted, atol=1e-6)


def test_each_member_of_a_plate_and_each_fixed_regime_has_its_own_start():
    g = fg.Graph()
    x, s = g.real("x", over=["time", "unit"]), g.discrete("s", 2)
    ar = P("ar", pd.Series([0.6, 0.8], pd.Index(["a", "b"], name="unit")))
    g.add(Categorical(s, [0.5, 0.5]), Stationary(x), Normal(x, ar * x.prev, fg.select([1, 4], s)))
    found = fg.infer(g, {"s": 1}, sizes={"time": 2})["x"].var.values[..., 0]
    np.testing.assert_allclose(found, [4 / (1 - np.array([0.36, 0.64]))] * 2)


def test_a_start_is_saved_with_the_order_of_its_labels(tmp_path):
    g, data = started(coupled), {"x": np.random.default_rng(0).normal(size=(4, 2))}
    fg.save(g, tmp_path / "graph.nc")
    found = fg.infer(fg.load(tmp_path / "graph.nc"), data).log_evidence
    assert found == pytest.approx(fg.infer(g, data).log_evidence)


REFUSED = {
    "root of modulus 1\\.": lambda x, s, u: [Normal(x, x.prev + 1, 1)],
    "root of modulus 1.2": lambda x, s, u: [Normal(x, 0.7 * x.prev + 0.6 * x.lag(2), 0)],
    "changes with s": lambda x, s, u: [Normal(x, fg.select([0.1, 0.2], s) * x.prev, 1)],
    "changes with .*u": lambda x, s, u: [Normal(x, 0.5 * x.prev, u)],
    "needs one Normal.*Nonlinear": lambda x, s, u: [Nonlinear(x, np.sin, x.prev, cov=1)],
    "there is none": lambda x, s, u: [],
    "starts x already": lambda x, s, u: [Normal(x.first, 0, 1), Normal(x, 0.5 * x.prev, 1)],
}


@pytest.mark.parametrize("message", REFUSED)
def test_dynamics_without_a_stationary_distribution_are_refused_by_name(message):
    g = fg.Graph()
    x = g.real("x", over="time")
    g.add(Stationary(x), *REFUSED[message](x, g.discrete("s", 2, "time"), g.input("u", 1, "time")))
    with pytest.raises(fg.GraphError, match=rf"Stationary\(x\).*{message}"):
        fg.infer(g, sizes={"time": 3})


def test_values_that_leave_no_single_stationary_distribution_are_refused():
    with pytest.raises(fg.GraphError, match=r"Stationary\(s\).*never lead to each other"):
        fg.infer(markov(np.eye(2)), sizes={"time": 2})
    with pytest.raises(fg.GraphError, match=r"x\.first.*no stationary distribution"):
        fg.infer(started(arma), sizes={"time": 3}, parameters={"a": 1.5})
