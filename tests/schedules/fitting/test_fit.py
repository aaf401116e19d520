import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.special import gammaln

import factorgraph as fg
from factorgraph import Parameter, schedules
from factorgraph.data.problem import Problem
from factorgraph.engine.tree import leaves
from factorgraph.expressions import affine, coefficient
from factorgraph.nodes import Categorical, Normal, Table
from factorgraph.nodes.gates import GaussianGate, SoftmaxGate
from factorgraph.schedules.fitting.expectation import statistics


def local_level(Q=1.0, R=1.0):
    g = fg.Graph()
    x, y = g.real("x", 1, over="time"), g.real("y", 1, over="time")
    return g.add(Normal(x, x.prev, cov=Parameter("Q", Q)), Normal(y, x, cov=Parameter("R", R)))


def mixture(means, cov):
    g = fg.Graph()
    z, y = g.discrete("z", len(means), over="n"), g.real("y", len(means[0]), over="n")
    return g.add(
        Categorical(z, Parameter("w", np.full(len(means), 1 / len(means)))),
        Normal(y, fg.select(Parameter("m", means), z), cov=fg.select(Parameter("V", cov), z)),
    )


def hmm(means=(-1.0, 1.0)):
    g = fg.Graph()
    s, y = g.discrete("s", 2, over="time"), g.real("y", 1, over="time")
    return g.add(
        Categorical(s.first, [0.5, 0.5]),
        Categorical(s, fg.select(Parameter("P", [[0.8, 0.2], [0.3, 0.7]]), s.prev)),
        Normal(y, fg.select(Parameter("m", means), s), cov=fg.select(Parameter("v", [1, 1]), s)),
    )


def evidence(g, parts, values, schedule=None):
    parts = parts if isinstance(parts, list) else [parts]
    found = (fg.infer(g, each, schedule, parameters=values).log_evidence for each in parts)
    return sum(float(np.sum(each)) for each in found)


def assert_maximum(g, data, fit, symmetric=(), rows=(), masks=None, schedule=None):
    """No small move in a random direction raises the evidence, as `infer` computes it."""
    assert fit.converged
    top, rng = evidence(g, data, fit, schedule), np.random.default_rng(0)
    assert fit.log_evidence == pytest.approx(top, abs=1e-8)
    assert (np.diff(fit.history) > -1e-9).all()
    for name, value in fit.items():
        move = 1e-4 * rng.normal(size=value.shape) * ~np.asarray((masks or {}).get(name, False))
        if name in symmetric:
            move = move + move.mT
        for sign in (1, -1):
            moved = value + sign * move
            if name in rows:
                moved = value * np.exp(sign * move)
                moved /= moved.sum(-1, keepdims=True)
            assert evidence(g, data, {**fit, name: moved}, schedule) < top + 1e-8, name


@pytest.mark.parametrize("start", [(1.0, 1.0), (1e6, 1e2), (10.0, 1e8)])
def test_reaches_the_nile_maximum(public_data, start):
    flow = pd.read_csv(public_data / "series" / "nile.csv").iloc[:, -1].to_numpy()
    fit = fg.fit(local_level(*start), {"y": flow})
    assert fit.converged
    assert fit.iterations < 60
    assert fit.log_evidence == pytest.approx(-632.545625, abs=1e-5)
    assert (fit["R"], fit["Q"]) == pytest.approx((15098.5, 1469.2), rel=1e-4)


@pytest.mark.parametrize("means", [[[2, 60], [4, 70]], [[0, 0], [0, 0]], [[0, 0], [1, 1]]])
def test_reaches_the_old_faithful_maximum_even_from_degenerate_starts(public_data, means):
    table = pd.read_csv(public_data / "series" / "old_faithful_272.csv").select_dtypes("number")
    fit = fg.fit(mixture(means, [np.eye(2)] * 2), {"y": table.to_numpy()[:, -2:]})
    assert fit.log_evidence == pytest.approx(-1130.264, abs=1e-3)
    assert sorted(fit["w"]) == pytest.approx([0.355873, 0.644127], abs=1e-5)


def test_reaches_hamiltons_switching_autoregression(public_data):
    g, mu = fg.Graph(), Parameter("mu", [-0.5, 1.0])
    s, y = g.discrete("s", 2, over="time"), g.real("y", 1, over="time")
    past = (Parameter(f"a{k}", 0.0) * (y.lag(k) - fg.select(mu, s.lag(k))) for k in (1, 2, 3, 4))
    g.add(
        Categorical(s.first, [0.28, 0.72]),  # the published chain's stationary distribution
        Categorical(s, fg.select(Parameter("P", [[0.8, 0.2], [0.2, 0.8]]), s.prev)),
        Normal(y, sum(past, fg.select(mu, s)), cov=Parameter("v", 1.0)),
    )
    fit = fg.fit(g, {"y": pd.read_csv(public_data / "series" / "hamilton_gnp.csv").growth})
    assert fit.log_evidence == pytest.approx(-181.26339, abs=1e-3)
    assert (*fit["mu"], fit["a3"]) == pytest.approx((-0.358811, 1.163516, -0.246983), abs=2e-3)


def test_one_step_is_the_textbook_m_step():
    y = np.random.default_rng(0).normal(size=(40, 2))
    g = mixture([[1, 0], [-1, 0]], [np.eye(2)] * 2)
    r = np.exp(-0.5 * ((y[:, None] - [[1, 0], [-1, 0]]) ** 2).sum(-1))
    r /= r.sum(1, keepdims=True)
    fit = fg.fit(g, {"y": y}, iterations=1, tol=0)
    assert not fit.converged
    np.testing.assert_allclose(fit["w"], r.mean(0))
    np.testing.assert_allclose(fit["m"], r.T @ y / r.sum(0)[:, None])
    np.testing.assert_allclose(fit["V"][1], np.cov(y.T, aweights=r[:, 1], bias=True))
    assert fit.log_evidence == pytest.approx(evidence(g, {"y": y}, fit))


def test_state_space_model_with_inputs_gaps_fixed_entries_and_several_sequences():
    g = fg.Graph()
    x, y, u = g.real("x", 2, "time"), g.real("y", 3, "time"), g.input("u", 1, "time")
    A, B = Parameter("A", [[0.8, 0.2], [0, 0.5]]), Parameter("B", [[1.0], [0.5]])
    C, d = Parameter("C", [[1, 0], [0, 1], [1, -1]]), Parameter("d", np.zeros(3))
    g.add(
        Normal(x.first, 0.0, cov=1.0),
        Normal(x, A @ x.prev + B @ u.prev, cov=Parameter("Q", [[1, 0.3], [0.3, 1]])),
        Normal(y, C @ x + d, cov=Parameter("R", 0.5 * np.eye(3))),
    )
    rng, data = np.random.default_rng(1), []
    for n in (150, 90, 30):
        push = rng.normal(size=n)
        seen = fg.sample(g, {"u": push}, seed=rng)["y"].values
        data.append({"y": np.where(rng.random(seen.shape) < 0.1, np.nan, seen), "u": push})
    mask = np.array([[True], [True], [False]])
    fit = fg.fit(g, data, fixed={"C": mask}, diagonal="R")
    assert_maximum(g, data, fit, symmetric="QR", masks={"C": mask, "R": ~np.eye(3, dtype=bool)})
    np.testing.assert_array_equal(fit["C"][:2], np.eye(2))
    assert np.count_nonzero(fit["R"]) == 3
    np.testing.assert_array_equal(g.parameters["d"].value, 0)
    assert evidence(fit.graph, data, None) == pytest.approx(fit.log_evidence)


def test_parameters_in_any_place_of_an_expression_and_shared_among_factors():
    rng, g = np.random.default_rng(2), fg.Graph()
    u, y, w = g.input("u", 2, "time"), g.real("y", 2, "time"), g.real("w", 1, "time")
    k, c = Parameter("k", 0.5), Parameter("c", [0.1, 0.2])
    M, v = Parameter("M", np.eye(2)), Parameter("v", 1.0)
    gain = fg.array(xr.DataArray(rng.uniform(1, 2, 60), dims="time"))
    g.add(
        Normal(y, k * (u - c) + u.prev @ M + gain * (c * u[0]), cov=v),
        Normal(w - k * u[1], c @ y, cov=v),
    )
    data = {"u": rng.normal(size=(60, 2)), "y": rng.normal(size=(60, 2)), "w": rng.normal(size=60)}
    assert_maximum(g, data, fg.fit(g, data))


def test_a_batch_equals_its_sequences():
    y = fg.sample(hmm((-2.0, 2.0)), n=3, sizes={"time": 60}, seed=0)["y"]
    fit = fg.fit(hmm(), {"y": y})
    assert_maximum(hmm(), {"y": y}, fit, rows="P")
    np.testing.assert_allclose(fit["P"], fg.fit(hmm(), [{"y": x} for x in y.values])["P"], 1e-4)


def test_a_parameter_over_a_plate_is_matched_by_label():
    g = fg.Graph()
    y = g.real("y", 1, over=("time", "site"))
    start = xr.DataArray([0.0, 0.0], coords={"site": ["b", "a"]})
    g.add(Normal(y, Parameter("m", start), cov=Parameter("v", 1.0)))
    data = xr.DataArray([[1, 10], [3, 14.0]], dims=("time", "site"), coords={"site": ["a", "b"]})
    fit = fg.fit(g, {"y": data})
    assert fit["m"].sel(site=["a", "b"]).values == pytest.approx([2, 12])
    assert fit["v"] == pytest.approx(2.5)


def switching():
    g = fg.Graph()
    s, x, y = g.discrete("s", 2, "time"), g.real("x", 1, "time"), g.real("y", 1, "time")
    return g.add(
        Categorical(s.first, [0.5, 0.5]),
        Categorical(s, fg.select(Parameter("P", [[0.95, 0.05], [0.05, 0.95]]), s.prev)),
        Normal(x.first, 0.0, cov=1.0),
        Normal(x, fg.select([Parameter("a", 0.9), -0.5], s) * x.prev, cov=Parameter("Q", 1.0)),
        Normal(y, x, cov=0.1),
    )


def test_a_switching_chain_is_at_a_maximum_under_exact_beliefs():
    g, data = switching(), {"y": [1.0, 1.5, 0.7, -0.9]}
    options = {"fixed": "P", "compiled": False}
    fit = fg.fit(g, data, schedules.Exact(), **options)
    assert_maximum(g, data, fit, masks={"P": True}, schedule=schedules.Exact())


def test_a_long_switching_chain_is_recovered_and_marked_approximate():
    g = switching()
    data = {"y": fg.sample(g, sizes={"time": 2000}, seed=0)["y"]}
    fit = fg.fit(g, data, parameters={"a": 0.3, "Q": 3.0, "P": [[0.6, 0.4], [0.4, 0.6]]})
    assert fit.converged
    assert not fit.exact
    assert (fit["a"], fit["Q"], fit["P"][0, 0]) == pytest.approx((0.9, 1.0, 0.95), abs=0.07)


def test_a_static_network_with_missing_cases():
    g = fg.Graph()
    a, b, c = (g.discrete(name, 2) for name in "abc")
    g.add(
        Categorical(a, Parameter("a", [0.4, 0.6])),
        Categorical(b, fg.select(Parameter("b", [[0.7, 0.3], [0.2, 0.8]]), a)),
        Categorical(c, fg.select(Parameter("c", np.full((2, 2, 2), 0.5)), a, b)),
    )
    rng, data = np.random.default_rng(0), dict(fg.sample(g, n=200, seed=0))
    data |= {name: data[name].where(rng.random(200) > 0.3) for name in "ab"}
    assert_maximum(g, data, fg.fit(g, data), rows="abc")


def test_tables_are_normalised_by_the_whole_graph():
    g = fg.Graph()
    a, b, c = (g.discrete(name, 2) for name in "abc")
    pairs = {"ab": [a, b], "bc": [b, c], "ac": [a, c]}
    g.add(*(Table(pair, Parameter(name, np.ones((2, 2)))) for name, pair in pairs.items()))
    cases = (np.random.default_rng(0).normal(size=(300, 3)) @ np.triu(np.ones((3, 3))) > 0.3) * 1
    fit = fg.fit(g, {n: xr.DataArray(x, dims="case") for n, x in zip("abc", cases.T, strict=True)})
    joint = np.einsum("ab,bc,ac->abc", fit["ab"], fit["bc"], fit["ac"])
    joint /= joint.sum()
    seen = np.histogramdd(cases, 2)[0] / 300
    assert fit.converged
    assert fit.log_evidence == pytest.approx(np.log(joint[tuple(cases.T)]).sum())
    for axis in range(3):
        np.testing.assert_allclose(joint.sum(axis), seen.sum(axis), atol=1e-5)


def test_zeros_stay_zeros_and_an_unvisited_row_is_unchanged():
    g = fg.Graph()
    s = g.discrete("s", 3, over="time")
    P = Parameter("P", [[0.8, 0.2, 0], [0, 0.7, 0.3], [0, 0, 1]])
    g.add(Categorical(s.first, [1, 0, 0]), Categorical(s, fg.select(P, s.prev)))
    fit = fg.fit(g, {"s": [0, 0, 1, 1]})
    np.testing.assert_array_equal(fit["P"], [[0.5, 0.5, 0], [0, 1, 0], [0, 0, 1]])
    assert fit.converged


@pytest.mark.parametrize("floor", [None, {"v": 1e-3}])
def test_a_collapsing_variance_is_held_and_reported(floor):
    fit = fg.fit(hmm((0.5, 4.0)), {"y": [0.0] * 50 + [4.0, 6.0] * 25}, floor=floor)
    assert fit.held == ("v[0]",)
    assert fit.converged
    assert "v[0]" in repr(fit)
    assert 0 < fit["v"][0] <= 1e-3
    assert fit["v"] == pytest.approx([1e-3 if floor else 0, 1.0])
    assert np.isfinite(fit.log_evidence)


def test_a_covariance_that_collapses_onto_a_line_is_held():
    t = np.random.default_rng(0).normal(size=30)
    fit = fg.fit(mixture([[0, 0]], [np.eye(2)]), {"y": np.c_[t, 2 * t]})
    assert fit.held == ("V[0, 1, 1]",)
    assert fit.converged
    assert np.linalg.eigvalsh(fit["V"]).min() > 0


def test_a_covariance_with_one_fixed_variance():
    g = fg.Graph()
    g.add(Normal(g.real("y", 2, over="n"), 0.0, cov=Parameter("V", np.eye(2))))
    data = {"y": np.random.default_rng(0).normal(size=(50, 2)) @ [[2.0, 1], [0, 3]]}
    mask = np.array([[True, False], [False, False]])
    fit = fg.fit(g, data, fixed={"V": mask})
    assert fit["V"][0, 0] == 1
    assert_maximum(g, data, fit, symmetric="V", masks={"V": mask})


def test_a_coefficient_of_a_noiseless_relation_still_moves():
    g = fg.Graph()
    e, y = g.real("e", 1, "time"), g.real("y", 1, "time")
    g.add(Normal(e, 0.0, cov=Parameter("v", 1.0)), Normal(y.first, 0.0, cov=1.0))
    g.add(Normal(y, e + Parameter("ma", 0.1) * e.prev, cov=0.0))
    noise = np.random.default_rng(0).normal(size=201)
    data = {"y": noise[1:] + 0.6 * noise[:-1]}
    fit = fg.fit(g, data)
    # A coefficient and its reciprocal give one likelihood.
    assert min(fit["ma"], 1 / fit["ma"]) == pytest.approx(0.6, abs=0.1)
    assert_maximum(g, data, fit)


@pytest.mark.parametrize("kind", ["softmax", "gaussian"])
def test_gates_reach_the_conditional_maximum(kind):
    rng, g = np.random.default_rng(0), fg.Graph()
    u, s = g.input("u", 2, "n"), g.discrete("s", 3, "n")
    m = Parameter("m", np.zeros((3, 2)))
    if kind == "softmax":
        g.add(SoftmaxGate(s, u, m, Parameter("c", np.zeros(3))))
    else:
        V, p = Parameter("V", [np.eye(2)] * 3), Parameter("p", np.ones(3) / 3)
        g.add(GaussianGate(s, u, m, V, p))
    states = rng.integers(3, size=300)
    data = {"u": rng.normal(size=(300, 2)) + np.eye(3, 2)[states], "s": states}
    assert_maximum(g, data, fg.fit(g, data), symmetric="V", rows="p")


class Poisson(fg.Factor):
    def __init__(self, out, rate):
        super().__init__(out=affine(out), rate=coefficient(rate, "a rate"))

    def log_density(self, out, rate):
        return out[..., 0] * np.log(rate) - rate - gammaln(out[..., 0] + 1)


def test_a_users_node_without_statistics_is_fitted_too():
    g = fg.Graph()
    g.add(Poisson(g.real("k", 1, over="n"), Parameter("rate", 1.0)))
    assert fg.fit(g, {"k": [3, 9, 4, 8]})["rate"] == pytest.approx(6.0, rel=1e-4)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_results_do_not_depend_on_units(unit):
    rng = np.random.default_rng(0)
    y = rng.normal(size=80).cumsum() + 2 * rng.normal(size=80)
    plain, scaled = (fg.fit(local_level(), {"y": y * k}) for k in (1, unit))
    assert scaled["Q"] / unit**2 == pytest.approx(plain["Q"], rel=1e-3)
    assert not scaled.held


def test_restarts_are_seeded_and_escape_a_local_maximum():
    y = np.random.default_rng(0).normal(size=(150, 1)) + np.repeat([0, 20, 30], 50)[:, None]
    g = mixture([[-1], [1], [25]], np.ones(3))
    stuck = fg.fit(g, {"y": y}, restarts=0)
    one, other = (fg.fit(g, {"y": y}, restarts=6, seed=1, iterations=100) for _ in range(2))
    assert one.log_evidence > stuck.log_evidence + 20
    assert len(one.starts) == 7
    np.testing.assert_array_equal(one["m"], other["m"])


def test_a_ridge_is_a_gaussian_prior():
    g = fg.Graph()
    g.add(Normal(g.real("y", 1, over="n"), Parameter("m", 0.0), cov=1.0))
    assert fg.fit(g, {"y": [2.0, 4.0]}, ridge={"m": 1.0})["m"] == pytest.approx(2.0)


def test_many_unknowns_equal_least_squares():
    rng, g = np.random.default_rng(0), fg.Graph()
    u, y = g.input("u", 25, "n"), g.real("y", 20, "n")
    g.add(Normal(y, Parameter("W", np.zeros((20, 25))) @ u, cov=1.0))
    data = {"u": rng.normal(size=(60, 25)), "y": rng.normal(size=(60, 20))}
    expected = np.linalg.lstsq(data["u"], data["y"])[0].T
    np.testing.assert_allclose(fg.fit(g, data, compiled=False)["W"], expected, atol=1e-7)


def test_statistics_add_and_pickle_and_so_does_a_fit():
    y = xr.DataArray(np.random.default_rng(0).normal(size=(2, 9)), dims=("run", "time"))
    g = hmm()
    one, other, both = (statistics(Problem.read(g, {"y": x})) for x in (y[0], y[1], y))
    added = pickle.loads(pickle.dumps(one)) + other
    np.testing.assert_allclose(added.sums[1].count, both.sums[1].count)
    assert added.log_evidence == pytest.approx(both.log_evidence)
    fit = fg.fit(g, {"y": y}, iterations=1, tol=0)
    assert pickle.loads(pickle.dumps(fit)).log_evidence == fit.log_evidence


def test_a_junction_tree_gives_the_chains_statistics():
    g = switching()
    u = g.input("u", 1, "time")
    gain = Parameter("gain", xr.DataArray([1.0, 2.0, 3.0], dims="time"))
    g.add(Normal(g.real("w", 1, "time"), gain * u.prev + g["x"], cov=Parameter("R", 1.0)))
    y = xr.DataArray([[1.0, np.nan, 0.3], [0.0, 2.0, 1.0]], dims=("run", "time"))
    problem = Problem.read(g, {"y": y, "w": [0.5, 1.0, 2.0], "u": [1.0, -1.0, 0.0]})
    chain, tree = (
        statistics(problem.replaced(compiled=False), x)
        for x in (schedules.Exact(), schedules.JunctionTree())
    )
    for ours, theirs in zip(leaves(tree.sums), leaves(chain.sums), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-10)


def test_a_wide_network_with_missing_cases():
    rng, g = np.random.default_rng(0), fg.Graph()
    root = g.discrete("root", 2)
    g.add(Categorical(root, Parameter("prior", [0.3, 0.7])))
    for i in range(45):
        table = [[0.6, 0.4], [0.4, 0.6]]
        given = Parameter(f"P{i}", table) if i < 2 else table
        g.add(Categorical(g.discrete(f"v{i}", 2), fg.select(given, root)))
    data = {f"v{i}": xr.DataArray(rng.integers(2, size=40), dims="case") for i in range(45)}
    data["v0"] = data["v0"].where(rng.random(40) > 0.2)
    assert_maximum(g, data, fg.fit(g, data), rows=("prior", "P0", "P1"))


def test_factors_with_index_arrays_are_fitted_on_any_graph():
    rng, g = np.random.default_rng(0), fg.Graph()
    effect, y = g.real("effect", 1, over="group"), g.real("y", 1, over="n")
    group = np.arange(150) % 50
    g.add(
        Normal(effect, Parameter("mean", 0.0), cov=Parameter("between", 1.0)),
        Normal(y, effect.at(group), cov=Parameter("within", 1.0)),
    )
    table = 5 + 2 * rng.normal(size=50) + rng.normal(size=(3, 50))
    fit, within = fg.fit(g, {"y": table.ravel()}), table.var(0, ddof=1).mean()
    expected = table.mean(), table.mean(0).var() - within / 3, within
    assert (fit["mean"], fit["between"], fit["within"]) == pytest.approx(expected, rel=1e-4)


def test_shows_progress_on_request(capsys):
    fg.fit(local_level(), {"y": [1.0, 2.0, 1.5]}, iterations=2, tol=0, progress=True)
    assert "log evidence" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"fixed": "q"}, "no parameter 'q'"),
        ({"fixed": {"Q": [True, False]}}, "has shape"),
        ({"diagonal": "Q"}, "square"),
        ({"ridge": {"Q": 1.0}}, "matrices and offsets"),
        ({"iterations": -1}, "whole number"),
        ({"schedule": schedules.Iterated()}, "chooses inputs"),
        ({"data": []}, "needs data"),
        ({"data": [{"y": [1.0]}, {"y": [np.inf]}]}, "In sequence 1"),
        ({"data": {"y": [np.nan] * 3}}, "nothing pins down"),
    ],
)
def test_bad_input_is_refused_by_name(options, words):
    with pytest.raises(fg.FactorGraphError, match=words):
        fg.fit(local_level(), **{"data": {"y": [1.0, 2.0, 3.0]}, **options})


def test_a_start_below_its_floor_is_raised_to_it():
    g, y = mixture([[0.0, 0.0]], [np.eye(2)]), np.random.default_rng(0).normal(size=(50, 2))
    fit = fg.fit(g, {"y": y * [1, 9]}, floor={"V": 5.0}, compiled=False)
    assert fit["V"][0, 0, 0] == pytest.approx(5.0) and fit.held == ("V[0, 0, 0]",)
    np.testing.assert_allclose(fit["m"][0], y.mean(0) * [1, 9])
    with pytest.raises(fg.GraphError, match="a number by name"):
        fg.fit(g, {"y": y}, floor=["V"])


def test_loadings_that_start_at_zero_leave_their_saddle():
    """Probabilistic PCA, whose maximum is known from the eigenvalues (Tipping and Bishop 1999)."""
    rng, g = np.random.default_rng(0), fg.Graph()
    data = rng.normal(size=(60, 1)) * [2.0, 1.0, -1.0] + 0.5 * rng.normal(size=(60, 3))
    x, y = g.real("x", 1, over="n"), g.real("y", 3, over="n")
    W, R = Parameter("W", np.zeros((3, 1))), Parameter("R", 1.0)
    fit = fg.fit(g.add(Normal(x, 0.0, cov=1.0), Normal(y, W @ x, cov=R)), {"y": data})
    assert fit["R"] == pytest.approx(np.linalg.eigvalsh(data.T @ data / 60)[:2].mean(), rel=1e-4)
