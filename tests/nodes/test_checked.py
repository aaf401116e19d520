"""The checker, on every built-in node."""

import numpy as np
import pytest

import factorgraph as fg
from factorgraph import nodes

G = fg.Graph()
a, b, x, y = G.real("a"), G.real("b"), G.real("x", 2), G.real("y", 2)
s, bit, other = G.discrete("s", 3), G.discrete("bit", 2), G.discrete("other", 2)
w = G.random("w")
COV, PROBS = [[1.0, 0.3], [0.3, 0.5]], [[0.2, 0.3, 0.5], [0.9, 0.1, 0.0]]
NARROW = {"beliefs": {"arg0": (0.4, 1e-3)}}
CASES = {
    "Normal": (nodes.Normal(y, np.ones((2, 2)) @ x, cov=fg.select([COV, np.eye(2)], bit)), {}),
    "Categorical": (nodes.Categorical(s, fg.select(PROBS, bit)), {}),
    "Table": (nodes.Table([bit, s], PROBS), {}),
    "Parity": (nodes.Parity([bit, other, G.discrete("third", 2)], odd=True), {}),
    "Probit": (nodes.Probit(bit, a - b), {}),
    "Poisson": (
        nodes.Poisson(y, x),
        {"known": {"out": [0, 3]}, "beliefs": {"log_rate": ([1.0, 2.0], 0.05 * np.array(COV))}},
    ),
    "Binomial": (nodes.Binomial(y, x, 5), {"known": {"out": [2, 5]}}),
    "StudentT": (nodes.StudentT(a, b, 0.7, 4), {"known": {"out": 1.5}}),
    "GreaterThan": (nodes.GreaterThan(a, b), {}),
    "SoftmaxGate": (nodes.SoftmaxGate(s, x, [[1, 0], [0, 1], [-1, -1]]), {}),
    "GaussianGate": (nodes.GaussianGate(bit, a, [[-1], [1]], [[[1]], [[2]]]), {}),
    "Nonlinear": (nodes.Nonlinear(b, np.sin, a, cov=0.1), NARROW),
    "Angular": (nodes.Angular(b, a, cov=0.1), {}),
    "Cost": (nodes.Cost(x - 1.0, COV), {}),
    "table Cost": (nodes.Cost([bit, s], PROBS), {}),
    "function Cost": (nodes.Cost([x, a], function=lambda x, a: np.sum((x - a) ** 4)), {}),
    "Sticky": (nodes.Sticky(G.discrete("mode", 3, over="time"), hazard=0.1), {}),
    "PointWeights": (nodes.Categorical(s, w), {"prior": nodes.PointWeights(w)}),
    "Dirichlet": (nodes.Categorical(s, w), {"prior": nodes.Dirichlet(w, [1, 2, 3])}),
    "Gamma": (nodes.NormalPrecision(a, b, w), {"prior": nodes.Gamma(w, 3, 2)}),
    "Wishart": (nodes.NormalPrecision(y, x, w), {"prior": nodes.Wishart(w, 5, COV)}),
    "NormalGamma": (nodes.Regression(a, w, x), {"prior": nodes.NormalGamma(w, 0.5, 2, 3, 2)}),
    "NormalWishart": (nodes.Regression(y, w), {"prior": nodes.NormalWishart(w, 0.5, 2, 5, COV)}),
    "MatrixNormalWishart": (
        nodes.Regression(y, w, [x, 1.0]),
        {"prior": nodes.MatrixNormalWishart(w, 0.5, 2, 5, COV)},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_built_in_node_agrees_with_quadrature_and_enumeration(name):
    node, options = CASES[name]
    report = nodes.check(node, cases=2, **options)
    assert report, report
    assert not report.untraced


def test_a_cost_with_a_wrong_curvature_fails():
    class TooStiff(type(CASES["Cost"][0])):
        def expansion(self, error, weight):
            model = super().expansion(error, weight)
            return type(model)(model.value, model.gradient, 2 * model.hessian)

    assert [each.against for each in nodes.check(TooStiff(x)).failures] == ["the gradient's slope"]


def test_a_node_that_chooses_an_input_is_refused():
    with pytest.raises(fg.GraphError, match="chooses an input"):
        nodes.check(nodes.Aim(G.input("u"), w, [x], goal=1.0))


def test_an_approximate_rule_shows_its_error_on_a_wide_belief():
    report = nodes.check(CASES["Nonlinear"][0], beliefs={"arg0": (0.4, 25.0)}, cases=1)
    assert [each.against for each in report.failures] == ["its average over the parents"]
