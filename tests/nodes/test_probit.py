import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import factorgraph as fg
from factorgraph.messages.nonlinear import truncation
from factorgraph.nodes import GreaterThan, Normal, Probit
from factorgraph.schedules import ExpectationPropagation, Filter


@pytest.mark.parametrize("z", [-1e6, -300, -38, -6.01, -5.99, -1, 0, 2, 9, 50])
def test_truncated_moments_are_accurate_far_into_the_tail(z):
    with mpmath.workdps(80):
        hazard = mpmath.npdf(z) / mpmath.ncdf(z)
        truth = [mpmath.log(mpmath.ncdf(z)), z + hazard, 1 - hazard * (z + hazard)]
    found = truncation.standard(np.float64(z))
    assert_allclose(found, np.array(truth, float), rtol=1e-10, atol=1e-16)


@pytest.mark.parametrize("schedule", [Filter(), ExpectationPropagation()])
@pytest.mark.parametrize("hard", [False, True])
def test_the_same_nodes_serve_a_chain(schedule, hard):
    g = fg.Graph()
    x, up = g.real("x", over="time"), g.discrete("up", 2, over="time")
    g.add(Normal(x.first, 0.5, 1.0), Normal(x, x.prev, 1.0))
    g.add(GreaterThan(1.0, x.last) if hard else Probit(up.last, x.last - 1))
    post = fg.infer(g, {"up": [0, 0]}, schedule, compiled=False)

    def moment(k):
        def weighted(v):
            return v**k * stats.norm.pdf(v, 0.5, np.sqrt(2)) * (hard or stats.norm.cdf(1 - v))

        return integrate.quad(weighted, -15, 1 if hard else 15)[0]

    mass, first, second = map(moment, range(3))
    assert_allclose(post["x"].mean[-1], first / mass, atol=1e-7)
    assert_allclose(post["x"].var[-1], second / mass - (first / mass) ** 2, atol=1e-7)
    assert_allclose(post.log_evidence, np.log(mass), atol=1e-7)
    assert not post.exact


def test_known_scores_give_plain_probabilities():
    g = fg.Graph()
    x, up = g.input("x"), g.discrete("up", 2)
    g.add(Probit(up, x), GreaterThan(x, -1))
    assert_allclose(fg.infer(g, {"x": 0.3})["up"].probs[1], stats.norm.cdf(0.3))
    assert abs(fg.sample(g, {"x": 0.3}, 2000, seed=0)["up"].mean() - stats.norm.cdf(0.3)) < 0.04
    with pytest.raises(fg.ImpossibleEvidenceError):
        fg.infer(g, {"x": -2.0})


def test_shapes_that_do_not_fit_are_refused():
    g = fg.Graph()
    x, three, two = g.real("x", 2), g.discrete("three", 3), g.discrete("two", 2)
    for factor in (Probit(three, x[0]), Probit(two, x), GreaterThan(x)):
        with pytest.raises(fg.GraphError, match="but"):
            g.add(factor)
