"""State-space systems against SciPy's own simulation and discretisation, and the filter's limit."""

import numpy as np
import pytest
from scipy import signal

import factorgraph as fg
from factorgraph import models
from factorgraph.nodes import Normal

A, B = np.array([[0.9, 0.2], [-0.1, 0.7]]), np.array([[0.0], [0.5]])
C, D = np.array([[1.0, 0.3]]), np.array([[0.4]])


def matrices(system):
    return np.block([[system.A, system.B], [system.C, system.D]])


@pytest.mark.parametrize("dt", [None, 0.1])
@pytest.mark.parametrize("library", ["scipy", "control"])
def test_a_system_comes_back_as_it_went_in(library, dt):
    if library == "scipy":
        system = signal.StateSpace(A, B, C, D, **{"dt": dt} if dt else {})
    else:
        system = pytest.importorskip("control").ss(A, B, C, D, dt or 0, states=["p", "v"])
    back = fg.to_statespace(fg.from_statespace(system, 0.1, 0.2), library)
    np.testing.assert_allclose(matrices(back), matrices(system), atol=1e-12)
    assert back.dt == system.dt
    assert library == "scipy" or back.state_labels == ["p", "v"]


def test_a_sampled_transfer_function_responds_as_scipys():
    system, u = signal.lti([1.0, 0.5, 2.0], [1.0, 0.4, 3.0]), np.sin(np.arange(12.0))
    g = fg.from_statespace(system, 0.0, 1.0, dt=0.25, cov=0.0)
    wanted = signal.lsim(system, u, 0.25 * np.arange(12), interp=False)[1]
    np.testing.assert_allclose(fg.infer(g, {"u": u}, compiled=False)["y"].mean[:, 0], wanted)
    np.testing.assert_allclose(signal.dlsim(fg.to_statespace(g), u)[1][:, 0], wanted)


def test_lags_join_the_state():
    g = fg.Graph()
    x, u, y = g.real("x", 1, "time"), g.input("u", 1, "time"), g.real("y", 1, "time")
    g.add(Normal(x, 0.5 * x.prev - 0.2 * x.lag(2) + u.lag(2), 1.0), Normal(y, x - x.prev, 1.0))
    pushes = np.cos(np.arange(9.0))
    wanted = signal.lfilter([0, 0, 1, -1], [1, -0.5, 0.2], pushes)
    np.testing.assert_allclose(signal.dlsim(fg.to_statespace(g), pushes)[1][:, 0], wanted)


def test_the_steady_gain_is_where_the_filter_settles():
    g, P = models.linear_gaussian(A, 0.1, C, 0.2, B=B, D=D, names=["p", "v"]), np.eye(2)
    for _ in range(200):
        K = P @ C.T / (C @ P @ C.T + 0.2)
        P = A @ (P - K @ C @ P) @ A.T + 0.1 * np.eye(2)
    assert fg.kalman_gain(g).sel(x="v", y=0) == pytest.approx(K[1, 0])


def test_what_is_no_such_system_is_refused():
    with pytest.raises(fg.GraphError, match="not detectable"):
        fg.kalman_gain(models.linear_gaussian(np.diag([0.5, 1.2]), 1.0, [[1.0, 0.0]], 1.0))
    with pytest.raises(fg.GraphError, match="not linear"):
        fg.to_statespace(models.switching([1.0], [[1.0]], [A], 1.0, C, 1.0))
    with pytest.raises(fg.GraphError, match="plain matrices"):
        fg.from_statespace((A, B, C, D), 1.0, 1.0)
