"""Infinite horizons against SciPy, and against long finite ones."""

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st

import factorgraph as fg
from factorgraph.nodes import Categorical, Cost, Normal


def plant(As, Bs, P=((1.0,),), noise=0.1, goal=0.0):
    g = fg.Graph()
    x, u = g.real("x", np.shape(Bs)[1], "time"), g.input("u", np.shape(Bs)[2], "time")
    A, B = As[0], Bs[0]
    if len(P) > 1:
        s = g.discrete("s", len(P), "time")
        g.add(Categorical(s, fg.select(P, s.prev)))
        A, B = fg.select(As, s), fg.select(Bs, s)
    return g.add(Normal(x, A @ x.prev + B @ u.prev, cov=noise), Cost(x - goal), Cost(u, 0.5))


@settings(max_examples=6)
@given(st.integers(0, 999), st.integers(1, 4), st.integers(1, 2))
def test_the_steady_gain_is_scipys(seed, n, m):
    rng = np.random.default_rng(seed)
    A, B = rng.normal(size=(n, n)), rng.normal(size=(n, m))
    policy = fg.plan(plant([A], [B]), "u", np.inf, compiled=False)
    P = scipy.linalg.solve_discrete_are(A, B, np.eye(n), 0.5 * np.eye(m))
    assert policy.exact and policy.gain.dims == ("u", "x")
    K = -np.linalg.solve(0.5 * np.eye(m) + B.T @ P @ B, B.T @ P @ A)
    np.testing.assert_allclose(policy.gain, K, rtol=1e-6)
    assert policy.average_cost == pytest.approx(0.05 * np.trace(P))


@pytest.mark.parametrize(("discount", "noise", "goal"), [(0.8, 0.1, 1.0), (1.0, 0.0, 0.0)])
def test_a_jump_linear_plan_is_the_limit_of_finite_ones(discount, noise, goal):
    As, Bs = [[[1.2, 0.3], [0.0, 0.9]], [[0.7, 0.0], [0.4, 1.1]]], [[[1.0], [0.2]], [[0.0], [0.6]]]
    g = plant(np.array(As), np.array(Bs), [[0.9, 0.1], [0.3, 0.7]], noise, goal)
    steady, long = (
        fg.plan(g, "u", horizon, {"s": 0, "x": [1.0, 2.0]}, discount=discount, compiled=False)
        for horizon in (np.inf, 150)
    )
    for part in ("gain", "offset", "value", "hessian"):
        np.testing.assert_allclose(getattr(steady, part), getattr(long, part)[0], atol=1e-8)
    assert steady.cost == pytest.approx(long.cost)


def test_a_goal_that_can_be_held_has_a_finite_cost_and_a_controller():
    g, golden = plant([np.eye(1)], [np.eye(1)], noise=0.0, goal=fg.Parameter("goal", 3.0)), 3**0.5
    assert fg.plan(g, "u", np.inf, [1.0], compiled=False).cost == pytest.approx(1 + golden)
    assert fg.plan(plant([np.eye(1)], [np.eye(1)]), "u", np.inf, [1.0]).cost == np.inf
    pilot = fg.Controller(g, "u", np.inf, compiled=False)
    assert pilot.act(1.0, parameters={"goal": 2.0}) == pytest.approx(golden - 1)


@pytest.mark.parametrize("states", [4, 120])
def test_a_decision_process_meets_bellmans_equation(states):
    rng, g = np.random.default_rng(0), fg.Graph()
    P, costs = rng.dirichlet(np.ones(states), (states, 3)), rng.normal(size=(states, 3))
    s, a = g.discrete("s", states, "time"), g.discrete("a", 3, "time")
    g.add(Categorical(s, fg.select(P, s.prev, a.prev)), Cost([s, a], costs))
    policy = fg.plan(g, a, np.inf, discount=0.999, compiled=False)
    options = costs + 0.999 * P @ policy.value.values
    np.testing.assert_allclose(policy.value, options.min(-1), rtol=1e-11)
    assert (policy.choice == options.argmin(-1)).all()
    value = np.zeros(states)
    for _ in range(40):
        value = (costs + P @ value).min(-1)
    np.testing.assert_allclose(fg.plan(g, a, 40, compiled=states > 4).value[0], value, rtol=1e-12)
    with pytest.raises(fg.ScheduleError, match="discount="):
        fg.plan(g, a, np.inf)


@pytest.mark.parametrize("pole", [1.0, 1.3])
def test_an_unstabilisable_plant_is_refused_by_name(pole):
    g = plant([np.diag([0.5, pole])], [np.array([[1.0], [0.0]])])
    with pytest.raises(fg.ScheduleError, match=r"not stabilisable.*\[1\] in x"):
        fg.plan(g, "u", np.inf)


def test_steps_that_differ_or_have_limits_are_refused():
    g = plant([np.eye(1)], [np.eye(1)])
    with pytest.raises(fg.ScheduleError, match="inputs have limits"):
        fg.plan(g, "u", np.inf, [1.0], limits=1.0)
    with pytest.raises(fg.ScheduleError, match="every step must be alike"):
        fg.plan(g.add(Cost(g["x"].last)), "u", np.inf)
