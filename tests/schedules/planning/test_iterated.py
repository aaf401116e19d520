"""Plans along a path, against direct optimisation, enumeration and the exact pass."""

import itertools

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import softmax

import factorgraph as fg
from factorgraph import schedules
from factorgraph.nodes import Categorical, Cost, Node, Normal, SoftmaxGate
from factorgraph.nodes.nonlinear import Nonlinear

A, B = np.array([[1.0, 0.3], [0.1, 1.1]]), np.array([[0.1, 0.3], [0.5, -0.2]])


def total(step, cost, x, inputs):
    spent = 0.0
    for u in inputs:
        spent, x = spent + cost(x, u), step(x, u)
    return spent


def refined(step, cost, x0, inputs, limit=None):
    """What a general optimiser makes of a plan."""
    bounds = limit and [(-limit, limit)] * inputs.size
    return minimize(
        lambda flat: total(step, cost, np.array(x0), flat.reshape(inputs.shape)),
        inputs.ravel(),
        bounds=bounds,
        tol=1e-13,
    )


def test_limits_on_two_inputs_give_the_constrained_optimum():
    g = fg.Graph()
    x, u = g.real("x", 2, "time"), g.input("u", 2, "time")
    g.add(Normal(x, A @ x.prev + B @ u.prev, cov=0.1), Cost(x), Cost(u, 0.1))
    policy = fg.plan(g, u, 12, [2.0, 0.5], limits=1.0, compiled=True)
    best = refined(
        lambda x, u: A @ x + B @ u,
        lambda x, u: (x @ x + 0.1 * u @ u) / 2,
        [2.0, 0.5],
        np.zeros((12, 2)),
        1.0,
    )
    assert policy.converged and not policy.exact and (abs(best.x) == 1).any()
    np.testing.assert_allclose(policy.path["u"].values.ravel(), best.x, atol=1e-4)
    np.testing.assert_allclose(policy.action, best.x[:2], atol=1e-4)
    assert policy.nominal_cost == pytest.approx(best.fun)
    # Left alone this plant would grow by 10^190 over the horizon.
    long = fg.plan(g, u, 2000, [0.2, 0.1], limits=1.0)
    np.testing.assert_allclose(long.action, fg.plan(g, u, 2000, [0.2, 0.1]).action)


def test_with_modes_and_slack_limits_the_path_gives_the_exact_plan():
    g = fg.Graph()
    s, x, u = g.discrete("s", 2, "time"), g.real("x", 2, "time"), g.input("u", 1, "time")
    g.add(
        Categorical(s, fg.select([[0.8, 0.2], [0.4, 0.6]], s.prev)),
        Normal(x, fg.select([A, -A.T], s) @ x.prev + B[:, :1] @ u.prev + 0.3, cov=0.1),
        Cost(x),
        Cost(u, 0.1),
    )
    start = {"s": [0.3, 0.7], "x": [1.0, -1.0]}
    exact, local = fg.plan(g, u, 6, start), fg.plan(g, u, 6, start, limits=99.0, compiled=False)
    assert local.converged and local.cost == pytest.approx(exact.cost)
    for name in ("action", "gain", "offset"):
        np.testing.assert_allclose(getattr(local, name), getattr(exact, name), atol=1e-9)


def swing(x, u):
    rate = x[1] + 0.1 * (u[0] - 9.81 * np.sin(x[0]) - 0.1 * x[1])
    return np.array([x[0] + 0.1 * rate, rate])


def height(x):
    return 30 * (1 + np.cos(x[0])) + 0.1 * x[1] ** 2


def test_restarts_swing_a_weak_pendulum_up_from_rest():
    g = fg.Graph()
    x, u = g.real("x", 2, "time"), g.input("u", 1, "time")
    g.add(Nonlinear(x, swing, x.prev, u.prev, cov=1e-4), Cost(x, function=height), Cost(u))
    policy = fg.plan(g, u, 50, [0.0, 0.0], limits=3.0, compiled=True)
    inputs = policy.path["u"].values
    assert np.cos(policy.path["x"][-1, 0]) < -0.95 and abs(inputs).max() == 3.0
    best = refined(swing, lambda x, u: height(x) + u @ u / 2, [0.0, 0.0], inputs, 3.0)
    assert policy.nominal_cost == pytest.approx(best.fun, rel=1e-4)
    alone = schedules.Iterated(restarts=0)
    assert fg.plan(g, u, 50, [0.0, 0.0], alone, limits=3.0).nominal_cost == pytest.approx(50 * 60)
    warm = fg.plan(g, u, 50, [0.0, 0.0], alone, limits=3.0, guess=inputs)
    assert warm.nominal_cost <= policy.nominal_cost * (
        1 + 1e-12
    )  # an interior point ends just inside
    with pytest.warns(fg.ConvergenceWarning):
        hasty = fg.plan(g, u, 50, [0.3, 0.0], schedules.Iterated(1), limits=3.0)
    assert not hasty.converged


def test_a_gated_plan_is_optimal_for_the_mean_dynamics():
    rng = np.random.default_rng(0)
    As, bs, H = (
        A + 0.3 * rng.normal(size=(3, 2, 2)),
        rng.normal(size=(3, 2)),
        rng.normal(size=(3, 2)),
    )
    g = fg.Graph()
    s, x, u = g.discrete("s", 3, "time"), g.real("x", 2, "time"), g.input("u", 2, "time")
    g.add(
        SoftmaxGate(s, x.prev, H),
        Normal(x, fg.select(As, s) @ x.prev + B @ u.prev + fg.select(bs, s), cov=0.1),
        Cost(x - 1.0),
        Cost(u, 0.1),
    )
    policy = fg.plan(g, u, 5, [0.5, -0.5], compiled=True)
    best = refined(
        lambda x, u: softmax(H @ x) @ (As @ x + bs) + B @ u,
        lambda x, u: ((x - 1) @ (x - 1) + 0.1 * u @ u) / 2,
        [0.5, -0.5],
        np.zeros((5, 2)),
    )
    assert policy.converged and policy.gain.dims == ("time", "u", "x")
    np.testing.assert_allclose(policy.action, best.x[:2], atol=1e-3)


def test_a_switch_on_a_real_state_finds_the_best_sequence():
    heat, price = np.array([0.0, 1.0, 2.5]), np.array([0.0, 0.2, 0.9])
    g = fg.Graph()
    x, a = g.real("x", 1, "time"), g.discrete("a", ["off", "low", "high"], "time")
    g.add(Normal(x, 0.7 * x.prev + fg.select(heat, a.prev), cov=0.0), Cost(x - 3.0), Cost(a, price))
    policy = fg.plan(g, a, 6, 0.0, compiled=True)
    costs = {
        path: total(
            lambda x, k: 0.7 * x + heat[k], lambda x, k: (x - 3) ** 2 / 2 + price[k], 0, path
        )
        for path in itertools.product(range(3), repeat=6)
    }
    best = min(costs, key=costs.get)
    assert policy.cost == pytest.approx(costs[best]) and policy.action == a.labels[best[0]]
    assert list(policy.choice.values) == [a.labels[k] for k in best]


def test_a_plan_whose_cost_is_undefined_says_so():
    g = fg.Graph()
    x, u = g.real("x", 1, "time"), g.input("u", 1, "time")
    g.add(Normal(x, x.prev + u.prev, cov=0.0), Cost(x, function=np.log), Cost(u))
    with pytest.raises(fg.DataError, match="undefined"):
        fg.plan(g, u, 2, -1.0, compiled=False)
    with pytest.raises(fg.ScheduleError, match="Iterated"):
        fg.plan(g, u, 2, 1.0, schedules.DynamicProgramming())


def test_linear_costs_drive_the_inputs_to_their_limits():
    g = fg.Graph()
    x, u = g.real("x", 1, "time"), g.input("u", 1, "time")
    g.add(Normal(x, x.prev + u.prev, cov=0.0), Cost([x, u], lambda x, u: 2.5 * u[0] - x[0]))
    policy = fg.plan(g, u, 6, 0.0, limits=(0, 1))
    np.testing.assert_allclose(policy.path["u"][:, 0], [1, 1, 1, 0, 0, 0], atol=1e-12)


@pytest.mark.parametrize(
    ("force", "inverse"),
    [
        (lambda u: np.where(u > 0, u, 0.0), lambda force: force),
        (lambda u: np.sqrt(np.maximum(u, 0.0)), np.square),
        (lambda u: u * abs(u), np.sqrt),
    ],
)
def test_a_plan_leaves_a_kink_that_it_starts_on(force, inverse):
    g = fg.Graph()
    x, u = g.real("x", 1, "time"), g.input("u", 1, "time")
    g.add(Nonlinear(x, lambda x, u: x + force(u), x.prev, u.prev, cov=0.0), Cost(x.last - 0.7))
    policy = fg.plan(
        g, u, 2, 0.0, schedules.Iterated(40, restarts=0, tol=0), limits=1.0, compiled=False
    )
    np.testing.assert_allclose(policy.action, inverse(0.7), rtol=1e-6)


def test_a_plan_leaves_a_jump_that_it_starts_on():
    g = fg.Graph()
    x, u = g.real("x", 1, "time"), g.input("u", 1, "time")
    g.add(
        Nonlinear(x, lambda x, u: x + np.sign(u), x.prev, u.prev, cov=0.0), Cost(x - 1.0), Cost(u)
    )
    policy = fg.plan(g, u, 2, 0.0, schedules.Iterated(3, restarts=0, tol=0), compiled=False)
    assert policy.action > 0 and policy.cost == pytest.approx(0.5)


def test_a_quadratic_written_as_a_function_gets_riccatis_gains_to_round_off():
    def gains(costs, move):
        g = fg.Graph()
        x, u = g.real("x", 2, "time"), g.input("u", 2, "time")
        g.add(move(x, u), *costs(x, u))
        return fg.plan(g, u, 4, [0.0, 0.0], compiled=False).gain

    def cost(x, u):
        return (np.hypot(*x) ** 2 + u @ u) / 2

    found = gains(
        lambda x, u: [Cost([x, u], function=cost)],
        lambda x, u: Nonlinear(x, lambda x, u: A @ x + B @ u, x.prev, u.prev, cov=0.0),
    )
    exact = gains(
        lambda x, u: [Cost(x), Cost(u)], lambda x, u: Normal(x, A @ x.prev + B @ u.prev, 0)
    )
    np.testing.assert_allclose(found, exact, atol=1e-13)


class Swing(Node):
    child = "now"

    def to_now(self, before, u):
        return before + 0.5 * np.sin(3 * before) + B @ u, 0.01


class Switch(Node):
    child = "s"

    def log_density(self, s, x):
        return s * (x[0] - 2 * x[1]) - np.log1p(np.exp(x[0] - 2 * x[1]))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_users_nodes_are_planned_through_as_the_built_in_ones_are(compiled):
    def gains(own):
        g = fg.Graph()
        s, x, u = g.discrete("s", 2, "time"), g.real("x", 2, "time"), g.input("u", 2, "time")
        before = fg.select([0.5, 1.0], s) * x.prev
        swing = Nonlinear(x, lambda x, u: Swing.to_now(None, x, u)[0], before, u.prev, cov=0.01)
        g.add(Swing(x, before, u.prev) if own else swing, Cost(x), Cost(u))
        g.add(Switch(s, x.prev) if own else SoftmaxGate(s, x.prev, [[0, 0], [1, -2]]))
        how = schedules.Iterated(3, restarts=0, tol=0)
        return fg.plan(g, u, 3, [0.4, 0.3], how, compiled=compiled and own).gain

    np.testing.assert_allclose(gains(True), gains(False), atol=1e-12)
