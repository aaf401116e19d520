"""Where a fit ends, and whether it says so truly."""

import numpy as np
import pandas as pd
import pytest

import factorgraph as fg
from factorgraph import Parameter, models
from factorgraph.learning import Quadratic
from factorgraph.nodes import Categorical, Node, Normal, Probit


def test_a_collapsed_fit_of_the_bee_dance_does_not_beat_a_sound_one(public_data):
    dance = pd.read_csv(public_data / "series" / "bee_dance.csv")[["x", "y", "angle"]].to_numpy()
    g = fg.Graph()
    s, y = g.discrete("s", 3, "time"), g.real("y", 3, "time")
    starts = {"A": [np.eye(3)] * 3, "b": np.zeros((3, 3)), "Q": [0.01 * np.eye(3)] * 3}
    A, b, Q = (fg.select(Parameter(name, start), s) for name, start in starts.items())
    g.add(
        Categorical(s.first, np.ones(3) / 3),
        Categorical(s, fg.select(Parameter("P", 0.9 * np.eye(3) + 0.1 / 3), s.prev)),
        Normal(y, A @ y.prev + b, cov=Q),
    )
    fit = fg.fit(g, {"y": dance})
    assert not fit.held and fit.starts.max() > fit.log_evidence
    assert fit.log_evidence == pytest.approx(3996.2, abs=0.1)


class Misled(Probit):
    """Its statistics always call for a higher score, as badly approximate beliefs might."""

    def statistics(self, regressors, out, score):
        return None

    def surrogates(self, total, cells):
        entries = cells.entries(self.coefficients[0])[..., None, None]
        return [Quadratic(entries, np.ones((1, 1)), np.ones((1, 1)), np.ones((1, 1)), bound=True)]


def test_a_stalled_approximate_fit_warns_and_returns_its_best():
    g = fg.Graph()
    x, b = g.real("x", 1, "time"), g.discrete("b", 2, "time")
    g.add(Normal(x, 0.0, cov=1.0), Misled(b, x + Parameter("c", -2.0)))
    with pytest.warns(fg.ConvergenceWarning, match="stalled"):
        fit = fg.fit(g, {"b": [0, 1]}, compiled=False)
    assert not fit.converged
    assert (fit["c"], fit.log_evidence) == pytest.approx((0, fit.history.max()), abs=1e-9)


def test_slopes_on_hidden_states_do_not_take_up_the_mean():
    y = 1000 + np.random.default_rng(0).normal(size=60)
    far, near = (fg.fit(models.arima((1, 0, 1)), {"y": y - k}) for k in (0, 1000))
    assert far.converged and far.log_evidence == pytest.approx(near.log_evidence, abs=1e-5)


class Counts(Node):
    def log_density(self, y, rate):
        return y * np.log(rate) - rate


def test_a_rate_of_zero_is_approached_without_stalling_the_others():
    g = fg.Graph()
    g.add(Counts(g.real("y", 2, "n"), Parameter("rate", [1.0, 1.0])))
    fit = fg.fit(g, {"y": [[0, 300], [0, 340], [0, 290]]}, compiled=False)
    assert fit.converged and fit.on_bound == ("rate[0]",)
    assert fit["rate"] == pytest.approx([0, 310], abs=1e-3)
