import numpy as np
import pytest
import xarray as xr
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracle import Degenerate, Gauss, Model, Solution, random_cov

import factorgraph as fg
from factorgraph.nodes import Normal
from factorgraph.schedules import Loopy

SWEEPS = Loopy(damping=0, order="sequential")


def random_chain(rng):
    """A tree with noise of any rank, and perhaps no prior."""
    n, m = rng.integers(1, 5), rng.integers(1, 3)
    model = Model({"x": int(n), "y": int(m)})
    for child, size, lag in (("x", n, 1), ("y", m, 0)):
        cov = random_cov(rng, (), size, rng.integers(size) if rng.random() < 0.4 else None)
        parent = ("x", lag, rng.normal(size=(size, n)))
        model.factors.append(Gauss(child, [parent], [], rng.normal(size=size), cov))
    if rng.random() < 0.6:
        model.factors.append(Gauss("x", [], [], rng.normal(size=n), random_cov(rng, (), n), only=0))
    y = rng.normal(size=(4, m))
    return model, {"y": np.where(rng.random(y.shape) < 0.25, np.nan, y)}


@settings(max_examples=25)
@given(st.integers(0, 10**6))
def test_a_tree_is_exact_with_singular_noise_flat_priors_and_gaps(seed):
    model, data = random_chain(np.random.default_rng(seed))
    try:
        truth = Solution(model, data, 4)
    except Degenerate:
        assume(False)
    g = model.template()
    post = fg.infer(g, data, SWEEPS, compiled=False)
    assert post.exact
    assert_allclose(post.log_evidence, truth.log_evidence, rtol=1e-6)
    for name in "xy":
        means, covs = zip(*(truth.moments((name, t)) for t in range(4)), strict=True)
        assert_allclose(post[name].mean, means, rtol=1e-6, atol=1e-6)
        assert_allclose(post[name].cov, covs, rtol=1e-6, atol=1e-6)
    pair = post.joint(g["x"], g["x"].prev).cov[-1]
    assert_allclose(pair, truth.moments(("x", 3), ("x", 2))[1], rtol=1e-6, atol=1e-6)


def test_a_tree_of_unlike_factors_is_padded_to_a_few_shapes():
    rng = np.random.default_rng(0)
    model = Model({f"x{i}": int(n) for i, n in enumerate(rng.integers(1, 4, 30))})
    names, child = list(model.reals), "x0"
    for name in names:
        model.factors.append(
            Gauss(name, [], [], np.ones(model.reals[name]), np.eye(model.reals[name]))
        )
    while len(names) > 1:
        n, parents = model.reals[child], [names.pop() for _ in names[1 : rng.integers(2, 5)]]
        terms = [(name, 0, rng.normal(size=(n, model.reals[name]))) for name in parents]
        model.factors.append(Gauss(child, terms, [], np.zeros(n), random_cov(rng, (), n)))
        child = parents[0]
    g, truth = model.unrolled(1), Solution(model, {}, 1)
    post = fg.infer(g, None, SWEEPS, compiled=False)
    assert post.exact and len(fg.bind(g, None, SWEEPS).program.loops) == 5
    assert_allclose(post.log_evidence, truth.log_evidence)
    for name in model.reals:
        assert_allclose(post[f"{name}0"].mean, truth.moments((name, 0))[0], atol=1e-8)
    both = truth.moments(*((name, 0) for name in (model.factors[-1].child, child)))[1]
    assert_allclose(post.joint(f"{model.factors[-1].child}0", f"{child}0").cov, both, atol=1e-8)


def test_a_loop_starts_by_itself():
    g = fg.Graph()
    a, b = g.real("a"), g.real("b")
    g.add(Normal(a, cov=1), Normal(b, cov=1), Normal(a + b, 3, 1), Normal(a - b, 1, 1))
    post = fg.infer(g, schedule=Loopy())
    assert_allclose([post["a"], post["b"]], [[4 / 3], [2 / 3]], atol=1e-8)
    assert post.converged and not post.exact


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_loops_with_no_prior_start_if_they_pin_their_variables_down(unit):
    t, y = np.linspace(-1, 1, 6), np.array([[0, 1, 0, 2, 3, 3.0], [5, 1, 0, 0, 1, 0]])
    line, level = fg.Graph(), fg.Graph()
    a, b, seen = line.real("a"), line.real("b"), line.real("y", over="case")
    line.add(
        Normal(seen, a + fg.array(xr.DataArray(t[:, None], dims=["case", "b"])) @ b, cov=unit**2)
    )
    post = fg.infer(line, {"y": xr.DataArray(y * unit, dims=["run", "case"])}, SWEEPS)
    assert post.converged and not post.exact
    assert_allclose(np.c_[post["b"], post["a"]].T / unit, np.polyfit(t, y.T, 1), atol=1e-7)
    x, (i, j) = level.real("x", over="point"), np.triu_indices(4, 1)
    assert fg.infer(level.add(Normal(x.at(i), x.at(j), unit**2)), None, SWEEPS)["x"].improper


def lattice(side, unit=1.0, level=0.0):
    cells = np.arange(side * side).reshape(side, side)
    left, right = (
        np.r_[cells[:, :-1].flat, cells[:-1].flat],
        np.r_[cells[:, 1:].flat, cells[1:].flat],
    )
    g = fg.Graph()
    x, y = g.real("x", over="cell"), g.real("y", over="cell")
    g.add(Normal(y, x, cov=unit**2), Normal(x.at(left), x.at(right), cov=0.5 * unit**2))
    readings = np.random.default_rng(0).normal(size=cells.size)
    D = np.eye(cells.size)[left] - np.eye(cells.size)[right]
    mean = np.linalg.solve(np.eye(cells.size) + 2 * D.T @ D, readings)
    return g, {"y": (readings + level) * unit}, mean


@pytest.mark.parametrize("order", ["flooding", "residual"])
def test_the_means_on_a_grid_are_exact(order):
    g, data, mean = lattice(6)
    post = fg.infer(g, data, Loopy(order=order), compiled=True)
    assert post.converged and not post.exact
    assert_allclose(np.ravel(post["x"]), mean, atol=1e-7)


@pytest.mark.parametrize(("unit", "level"), [(1e-30, 0.0), (1e30, 0.0), (1.0, 1e7)])
def test_results_do_not_depend_on_units_or_origin(unit, level):
    plain, other = (fg.infer(*lattice(6, *how)[:2], Loopy()) for how in ((), (unit, level)))
    assert other.converged
    assert_allclose(np.asarray(other["x"]) / unit - level, plain["x"], atol=1e-5)
    assert_allclose(other["x"].cov / unit**2, plain["x"].cov)
    assert_allclose(other.log_evidence + 60 * np.log(unit), plain.log_evidence, atol=1e-5)


def test_a_sum_of_many_variables_with_tiny_noise_and_wide_priors():
    g = fg.Graph()
    parts = [g.real(f"x{i}") for i in range(6)]
    variances = np.array([1e12, 1, 2, 3, 1e-9, 5])
    g.add(*(Normal(x, 0, v) for x, v in zip(parts, variances, strict=True)))
    post = fg.infer(g.add(Normal(sum(parts), 7.0, cov=1e-14)), None, SWEEPS, compiled=False)
    assert_allclose(post["x0"].mean, 7 * variances[0] / variances.sum(), rtol=1e-12)
    assert_allclose(post["x0"].var, 11, rtol=1e-9)


def test_a_batch_with_its_own_gaps_matches_the_smoother():
    g = fg.Graph()
    x, y, u = g.real("x", 2, over="time"), g.real("y", 2, over="time"), g.input("u", over="time")
    g.add(Normal(x, [[1, 1], [0, 1]] @ x.prev + np.ones((2, 1)) @ u, [0, 0.5]), Normal(y, x, 1.0))
    readings = np.random.default_rng(0).normal(size=(3, 5, 2))
    readings[0, 1, 0] = readings[1, 2] = np.nan
    data = {"y": xr.DataArray(readings, dims=["run", "time", "y"]), "u": np.arange(5.0)}
    post, truth = fg.infer(g, data, SWEEPS, compiled=True), fg.infer(g, data, compiled=False)
    xr.testing.assert_allclose(post.to_dataset(), truth.to_dataset())
    xr.testing.assert_allclose(post.log_evidence, truth.log_evidence)


def test_a_weakly_pinned_ring_settles_at_the_exact_means():
    g, ring = fg.Graph(), np.arange(5)
    x, y = g.real("x", 2, over="place"), g.real("y", 2, over="place")
    g.add(Normal(x.at(ring), x.at(np.roll(ring, 1)), [[1, 0.5], [0.5, 2]]), Normal(y, x, 1e3))
    data = {"y": 30 * np.random.default_rng(0).normal(size=(5, 2))}
    post = fg.infer(g, data, Loopy(400), compiled=False)
    assert post.converged
    assert_allclose(post["x"].mean, fg.infer(g, data, compiled=False)["x"].mean, atol=1e-6)


def test_divergence_is_reported_without_overflow():
    g = fg.Graph()
    x = [g.real(f"x{i}") for i in range(3)]
    rng = np.random.default_rng(0)
    g.add(*(Normal(each, 0, 10.0) for each in x))
    g.add(*(Normal(sum(x) + 0.1 * each, rng.normal(), 0.1) for each in x * 2))
    with pytest.warns(fg.ConvergenceWarning, match="diverge"):
        post = fg.infer(g, schedule=Loopy(5000, damping=0))
    assert not post.converged and np.isfinite(post["x0"].mean).all()


def test_an_unpinned_level_and_a_contradiction_are_errors():
    g = fg.Graph()
    a, b = g.real("a"), g.real("b")
    post = fg.infer(g.add(Normal(b - a, 2.0, 1.0)), schedule=Loopy())
    for ask in (lambda: post["a"].mean, lambda: post.log_evidence):
        with pytest.raises(fg.ImproperError, match="nothing pins"):
            ask()
    with pytest.raises(fg.ImpossibleEvidenceError, match="contradict"):
        fg.infer(g.add(Normal(a, 0.0, 0.0), Normal(a, 1.0, 0.0)), None, SWEEPS)


def test_the_debugger_stops_at_a_flat_message_and_replaces_it():
    g = fg.Graph()
    a, b = g.real("a"), g.real("b")
    run = fg.start(g.add(Normal(a, 0, 1), Normal(b, a, 1)), schedule=Loopy(1, damping=0, tol=0))
    step = run.until(fg.schedules.Improper())
    assert step.message["precision"].values.ravel().tolist() == [1, 0]
    run.replace(precision=[[[1.0]], [[1.0]]], shift=[[0.0], [3.0]])
    assert_allclose(run.finish()["a"].mean, 1)
