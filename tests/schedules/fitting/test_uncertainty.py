"""Standard errors, criteria and bounds, against closed forms and statsmodels."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import factorgraph as fg
from factorgraph import Parameter
from factorgraph.nodes import Categorical, Node, Normal, Table

RNG = np.random.default_rng(0)
Y = RNG.normal(size=(40, 2)) @ [[2.0, 1], [0, 1]] + [3, -1]


def sample_of(mean, cov, size=1):
    g = fg.Graph()
    return g.add(Normal(g.real("y", size, over="n"), mean, cov=cov))


def local_level(Q=None):
    g, Q = fg.Graph(), Parameter("Q", 1.0) if Q is None else Q
    x, y = g.real("x", 1, over="time"), g.real("y", 1, over="time")
    return g.add(Normal(x, x.prev, cov=Q), Normal(y, x, cov=Parameter("R", 1.0)))


GAUSSIAN = sample_of(Parameter("m", [0.0, 0.0]), Parameter("V", np.eye(2)), 2)


@settings(max_examples=8)
@given(st.integers(-8, 8))
def test_a_mean_and_a_covariance_have_their_textbook_errors_in_any_units(power):
    y = Y * [10.0**power, 1]
    fit, V = fg.fit(GAUSSIAN, {"y": y}), np.cov(y.T, bias=True)
    np.testing.assert_allclose(fit.stderr["m"], np.sqrt(np.diag(V) / 40), 1e-3)
    wishart = (np.outer(np.diag(V), np.diag(V)) + V * V) / 40
    np.testing.assert_allclose(fit.stderr["V"], np.sqrt(wishart), 1e-3)
    assert list(fit.cov) == ["m[0]", "m[1]", "V[0, 0]", "V[0, 1]", "V[1, 1]"]
    assert fit.cov.loc["m[0]", "m[1]"] == pytest.approx(V[0, 1] / 40, 1e-3)
    assert fit.aic == pytest.approx(10 - 2 * fit.log_evidence)
    assert fit.bic == pytest.approx(5 * np.log(40) - 2 * fit.log_evidence)


def test_the_nile_equals_statsmodels():
    sm = pytest.importorskip("statsmodels.api")
    flow = sm.datasets.nile.load_pandas().data.volume.to_numpy()
    fit = fg.fit(local_level(), {"y": flow})
    peer = sm.tsa.UnobservedComponents(flow, "llevel", use_exact_diffuse=True)
    theirs = peer.smooth([fit["R"], fit["Q"]], cov_type="approx")
    np.testing.assert_allclose(fit.cov.loc[["R", "Q"], ["R", "Q"]], theirs.cov_params(), 1e-3)
    table = fit.summary().loc[["R", "Q"]]
    np.testing.assert_allclose(table[["lower", "upper"]], theirs.conf_int(), 1e-3)
    np.testing.assert_allclose(table.p, theirs.pvalues, 1e-2)


def test_probabilities_count_one_less_a_row_and_an_empty_cell_is_on_its_bound():
    g, start = fg.Graph(), pd.Series({"a": 0.4, "b": 0.3, "c": 0.3, "d": 0.0})
    g.add(Categorical(g.discrete("s", list("abcd"), over="n"), Parameter("p", start)))
    fit = fg.fit(g, {"s": [*"aaab", None]})
    assert (fit.n_parameters, fit.n_observations, fit.on_bound) == (2, 4, ("p[c]",))
    error = np.sqrt(0.75 * 0.25 / 4)
    np.testing.assert_allclose(fit.stderr["p"], [error, error, np.nan, 0], 1e-4)
    assert fit.summary().note.to_dict() == {"p[a]": "", "p[b]": "", "p[c]": "on a bound"}
    smoothed = fg.fit(g, {"s": [*"aaab"]}, pseudocounts=1)
    np.testing.assert_allclose(smoothed["p"], np.array([4, 2, 1, 0]) / 7)


@pytest.mark.parametrize(
    "Q", [Parameter("Q", 1.0), Parameter("Q", 1.0, bounds=(0, None)) ** 2, 2 * Parameter("Q", 1.0)]
)
def test_a_variance_of_zero_is_reached_and_named(Q):
    y = np.tile([1.0, -1.0], 15) + Y[:30, 1] / 10
    fit = fg.fit(local_level(Q), {"y": y})
    assert fit.converged and fit.on_bound == ("Q",) and np.isnan(fit.stderr["Q"])
    assert fit["Q"] < 1e-4 and fit.iterations < 40
    assert fit["R"] == pytest.approx(y.var(ddof=1), 1e-4)
    assert fit.stderr["R"] == pytest.approx(fit["R"] * np.sqrt(2 / 29), 1e-3)


def test_bounds_hold_and_the_other_errors_are_given_them():
    y, top = Y[:, 0], Parameter("m", 0.0, bounds=(None, 1.0))
    fit = fg.fit(sample_of(top, Parameter("v", 1.0)), {"y": y})
    assert (fit["m"], fit.on_bound) == (1.0, ("m",))
    assert fit["v"] == pytest.approx(np.mean((y - 1) ** 2))
    assert fit.stderr["v"] == pytest.approx(fit["v"] * np.sqrt(2 / 40), 1e-3)
    fit = fg.fit(sample_of(Parameter("m", 0.0), Parameter("v", 1.0, bounds=(0.5, 2))), {"y": y})
    assert (fit["v"], fit["m"], fit.on_bound) == (pytest.approx(2), pytest.approx(y.mean()), ("v",))


@pytest.mark.parametrize("combine", [np.add, np.multiply, lambda a, b: a + 0 * b], ids=list("+*0"))
def test_what_the_data_do_not_identify_gets_no_error(combine):
    mean = combine(Parameter("a", 1.0), Parameter("b", 2.0))
    fit = fg.fit(sample_of(mean, Parameter("v", 1.0)), {"y": Y[:, 0]})
    assert fit.converged and np.isnan(fit.stderr["b"])
    assert set(fit.unidentified) == set("ab" if isinstance(combine, np.ufunc) else "b")
    assert fit.stderr["v"] == pytest.approx(Y[:, 0].var() * np.sqrt(2 / 40), 1e-3)


def test_nearly_collinear_regressors_are_still_identified():
    g, u = fg.Graph(), np.vander(np.arange(1960.0, 2000), 3)
    slopes = Parameter("b", np.zeros(3)) @ g.input("u", 3, "n")
    fit = fg.fit(g.add(Normal(g.real("y", 1, "n"), slopes, cov=1.0)), {"u": u, "y": Y[:, 0]})
    np.testing.assert_allclose(fit.stderr["b"], np.linalg.norm(np.linalg.pinv(u), axis=1), 0.02)


class Laplace(Node):
    def log_density(self, y, centre):
        return -abs(y - centre) - np.log(2)


def test_a_kink_does_not_pass_for_curvature():
    g, y = fg.Graph(), np.random.default_rng(0).laplace(size=101)
    fit = fg.fit(g.add(Laplace(g.real("y", 1, "n"), Parameter("m", 1.0))), {"y": y})
    assert fit["m"] == pytest.approx(np.median(y), abs=1e-3)
    assert fit.stderr["m"] == pytest.approx(0.1, rel=0.4)


def test_potentials_count_only_what_changes_the_distribution():
    g = fg.Graph()
    a, b = g.discrete("a", 2, "n"), g.discrete("b", 2, "n")
    g.add(Table([a, b], Parameter("ab", np.ones((2, 2)))), Table(a, Parameter("a", np.ones(2))))
    assert fg.fit(g, {"a": [0, 0, 1, 1, 1], "b": [0, 1, 0, 1, 1]}).n_parameters == 3


def test_errors_are_saved_and_pickled_and_a_fit_without_them_says_so(tmp_path):
    fit = fg.fit(GAUSSIAN, {"y": Y}, fixed={"m": [True, False]})
    fg.save(fit, tmp_path / "fit.nc")
    for copy in (fg.load(tmp_path / "fit.nc"), pickle.loads(pickle.dumps(fit))):
        pd.testing.assert_frame_equal(copy.summary(), fit.summary())
        assert (copy.bic, copy.stderr["m"][0]) == (fit.bic, 0)
    fg.save(fit.stderr, tmp_path / "errors.nc")
    np.testing.assert_array_equal(fg.load(tmp_path / "errors.nc")["m"], fit.stderr["m"])
    old = fg.Fit.from_saved({k: x for k, x in fit.to_saved().items() if k != "uncertainty"})
    with pytest.raises(fg.FactorGraphError, match="saved without"):
        old.summary()


def test_a_covariance_that_inputs_scale_stays_symmetric_and_counts_its_triangle():
    g = fg.Graph()
    cov = Parameter("V", np.eye(2)) * g.input("dt", 1, "n")
    g.add(Normal(g.real("y", 2, "n"), 0.0, cov=cov))
    fit = fg.fit(g, {"y": Y[:8], "dt": np.full(8, 2.0)}, compiled=False)
    np.testing.assert_allclose(fit["V"], Y[:8].T @ Y[:8] / 16, 1e-3)
    assert (fit.n_parameters, fit.unidentified) == (3, ())


def test_a_matrix_of_which_only_the_symmetric_part_is_read_counts_its_triangle():
    M = Parameter("M", np.zeros((2, 2)))
    fit = fg.fit(sample_of(0.0, 9 * np.eye(2) + M + M.T, 2), {"y": Y[:8]}, compiled=False)
    np.testing.assert_allclose(2 * fit["M"], Y[:8].T @ Y[:8] / 8 - 9 * np.eye(2), 1e-3)
    assert (fit.n_parameters, fit.unidentified) == (3, ())
