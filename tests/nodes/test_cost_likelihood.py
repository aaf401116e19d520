import numpy as np
import pytest

import factorgraph as fg
from factorgraph import schedules
from factorgraph.nodes import CostLikelihood, Normal

A, B, W = np.array([[1.0, 0.5], [0.0, 1.1]]), np.array([[0.0], [1.0]]), np.diag([3.0, 0.0])


def test_the_posterior_of_a_path_without_noise_has_riccatis_input():
    g, start, P = fg.Graph(), np.array([1.0, -0.5]), W
    x, u = g.real("x", 2, over="time"), g.real("u", 1, over="time")
    g.add(
        Normal(x.first, start, cov=0.0),
        Normal(u, 0.0, cov=1 / 0.2),
        Normal(x, A @ x.prev + B @ u.prev, cov=0.0),
        CostLikelihood(x, weight=W),
    )
    for _ in range(4):
        gain = np.linalg.solve(0.2 + B.T @ P @ B, B.T @ P @ A)
        P = W + A.T @ P @ (A - B @ gain)
    post = fg.infer(g, {}, schedules.ForwardBackward(), sizes={"time": 5}, compiled=False)
    np.testing.assert_allclose(np.asarray(post["u"])[0], -gain @ start)


def test_a_negative_weight_is_refused():
    g = fg.Graph()
    with pytest.raises(fg.GraphError, match="weight"):
        g.add(CostLikelihood(g.real("x", 2), weight=[1.0, -1.0]))
