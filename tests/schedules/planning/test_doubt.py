"""Costs, plans over beliefs and adaptive control, against enumeration and loops written by hand."""

import copy
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, optimize, stats

import factorgraph as fg
from factorgraph import schedules
from factorgraph.engine.interpreter import Interpreter
from factorgraph.engine.native.kernel import Kernel
from factorgraph.nodes import (
    Categorical,
    Constraint,
    Cost,
    Dirichlet,
    Nonlinear,
    Normal,
    NormalGamma,
    Regression,
)

PLAIN = {"compiled": False}


def scalar():
    g = fg.Graph()
    return g, g.real("x", 1, "time"), g.input("u", 1, "time")


@pytest.mark.parametrize("bias", [0.0, 0.5])
def test_the_cost_of_lqg_counts_the_estimates_error(bias):
    g, x, u = scalar()
    y, b = g.real("y", 1, "time"), g.real("b", 1)
    g.add(Normal(x.first, 2.0, 1.0), Normal(x, 1.1 * x.prev + u.prev, 0.3), Normal(b, 0.0, bias))
    g.add(Normal(y, x + b + 0.3 * u, 0.8), Cost(x), Cost(u, 0.4))
    policy = fg.plan(g, u, 6, discount=0.9, **PLAIN)
    # The truth and its estimate, both with the bias, move as one linear system.
    A, C, P = np.diag([1.1, 1.0]), np.ones(2), np.diag([1.0, bias])
    known, paid = np.diag([4.0, 0.0]), 0.0
    for t, gain in enumerate(policy.gain.values.ravel()):
        paid += 0.9**t * (known[0, 0] * (1 + 0.4 * gain**2) + P[0, 0]) / 2
        closed, P = A + np.diag([gain, 0.0]), A @ P @ A + np.diag([0.3, 0.0])
        learned = np.outer(P @ C, P @ C) / (C @ P @ C + 0.8)
        known, P = closed @ known @ closed + learned, P - learned
    assert policy.exact and policy.cost == pytest.approx(paid) and not policy.cost_stderr
    assert fg.plan(g, u, 6, measured=x, discount=0.9, **PLAIN).cost == policy.nominal_cost < paid


def test_a_steep_cost_is_averaged_over_the_noise():
    g, x, u = scalar()
    g.add(Normal(x, x.prev + u.prev, cov=0.04), Cost(x - 2.0), Cost(u, weight=0.01))
    g.add(Cost([x], function=lambda x: np.maximum(x[0] - 1, 0) ** 2, weight=1e3))

    def cost(u):
        wall = integrate.quad(lambda x: (x - 1) ** 2 * stats.norm.pdf(x, u, 0.2), 1, 4)[0]
        return 2 + ((u - 2) ** 2 + 0.04) / 2 + 0.005 * u**2 + 1e3 * wall

    policy = fg.plan(g, u, 2, [0.0], schedules.Iterated(restarts=0), **PLAIN)
    assert policy.cost == pytest.approx(cost(policy.action.item()), abs=4 * policy.cost_stderr)
    assert cost(policy.action.item()) < 1.01 * optimize.minimize_scalar(cost, (0, 1)).fun


def test_a_nonlinear_plan_costs_what_its_law_pays():
    g, x, u = scalar()
    g.add(Nonlinear(x, lambda x, u: np.sin(x) + u, x.prev, u.prev, cov=0.2), Cost(x), Cost(u))
    policy = fg.plan(g, u, 3, [1.0], schedules.Iterated(restarts=0), **PLAIN)
    rng, state, paid = np.random.default_rng(0), np.ones(100_000), 0.0
    for gain, offset in zip(policy.gain.values.ravel(), policy.offset.values.ravel(), strict=True):
        push = gain * state + offset
        paid += np.mean(state**2 + push**2) / 2
        state = np.sin(state) + push + rng.normal(0, 0.2**0.5, len(state))
    assert policy.cost == pytest.approx(paid, rel=0.02) and policy.nominal_cost < 0.9 * paid


def decision_process(moves, readings, costs, start):
    g = fg.Graph()
    s, a = g.discrete("s", len(costs), "time"), g.discrete("a", len(costs[0]), "time")
    o = g.discrete("o", readings.shape[-1], "time")
    g.add(Categorical(s.first, start), Categorical(s, fg.select(moves, s.prev, a.prev)))
    return g.add(Categorical(o, fg.select(readings, s, a.prev)), Cost([s, a], costs))


def tiger():
    moves, readings = np.full((2, 2, 3, 2), 0.5)
    moves[:, 0], readings[:, 0] = np.eye(2), [[0.85, 0.15], [0.15, 0.85]]
    return decision_process(moves, readings, [[1, 100, -10], [1, -10, 100]], [0.5, 0.5])


@settings(max_examples=10)
@given(st.integers(0, 999), st.integers(2, 4), st.integers(1, 5), st.sampled_from([0.8, 1.0]))
def test_the_bounds_hold_the_enumerated_optimum(seed, states, horizon, discount):
    rng = np.random.default_rng(seed)
    moves = rng.dirichlet(np.full(states, 0.3), (states, 2))
    readings, costs = rng.dirichlet(np.ones(2), (states, 2)), rng.normal(size=(states, 2))
    start = rng.dirichlet(np.ones(states))

    def best(b, left):
        later = [[b @ moves[:, a] * readings[:, a, o] for o in range(2)] for a in range(2)]
        rest = [sum(best(x, left - 1) for x in row) if left > 1 else 0 for row in later]
        return min(b @ costs + discount * np.array(rest))

    g = decision_process(moves, readings, costs, start)
    lower, upper = fg.plan(g, "a", horizon, discount=discount, **PLAIN).bounds
    optimum = best(start, horizon)
    assert lower - 1e-9 <= optimum <= upper + 1e-9 and upper - lower <= 0.01 * abs(upper)


@pytest.mark.parametrize("horizon", [300, np.inf])
def test_the_tiger_is_heard_twice_before_a_door_opens(horizon, tmp_path):
    policy = fg.plan(tiger(), "a", horizon, discount=0.95, **PLAIN)
    assert policy.bounds == pytest.approx((-19.3714, -19.3714), rel=1e-4)
    fg.save(policy, tmp_path / "tiger.nc")
    assert fg.load(tmp_path / "tiger.nc").bounds == policy.bounds
    pilot = fg.Controller(tiger(), "a", horizon, discount=0.95, **PLAIN)
    assert [pilot.act(x) for x in (None, 0, 1, 0, 0, 1)] == [0, 0, 0, 0, 2, 0]


def test_it_pays_to_look_at_a_real_reading():
    g = fg.Graph()
    s, a, y = g.discrete("s", 2), g.discrete("a", 3, "time"), g.real("y", 1, "time")
    g.add(Categorical(s, [0.5, 0.5]), Cost([s, a], [[1.2, 0, 2], [1.2, 2, 0]]))
    g.add(Normal(y, fg.select([[-1.0, 0, 0], [1.0, 0, 0]], s, a), cov=1.0))
    policy = fg.plan(g, a, 2, **PLAIN)
    assert policy.action == 0 and not policy.exact
    assert policy.cost == pytest.approx(1.2 + 2 * stats.norm.cdf(-1), rel=0.01)
    blind = fg.plan(g, a, 2, schedule=schedules.DynamicProgramming(), **PLAIN)
    assert blind.action != 0 and blind.cost == pytest.approx(2.0) and not blind.exact


def polarity(gains=(1.0, -1.0)):
    g, x, u = scalar()
    s, y = g.discrete("s", 2), g.real("y", 1, "time")
    g.add(Categorical(s, [0.5, 0.5]), Normal(x.first, 5.0, cov=0.01), Normal(y, x, cov=0.01))
    g.add(Normal(x, x.prev + fg.select(gains, s) * u.prev, cov=1e-4))
    return g.add(Cost(x), Cost(u, weight=0.1))


def test_an_actuator_of_unknown_sign_is_probed():
    blind = fg.plan(polarity(), "u", 10, schedule=schedules.DynamicProgramming(), **PLAIN)
    assert not blind.exact and blind.action == pytest.approx(0) and blind.cost > 100
    policy = fg.plan(polarity(), "u", 10, **PLAIN)
    assert 26 < policy.cost < 28 and (policy.gain == blind.gain).all()
    pilot = fg.Controller(polarity(), "u", 10, **PLAIN)
    run = fg.simulate(pilot, lambda x, u: x - u, 10, 5.0 * np.ones(1))
    assert (run.x**2).sum() / 2 + 0.05 * (run.u**2).sum() < 31
    assert fg.plan(polarity(), "u", 10, {"s": 1, "x": 5.0}, **PLAIN).exact


def test_a_probe_keeps_the_inputs_bounds_and_is_left_out_where_it_is_no_use():
    g = polarity()
    push = fg.plan(g.add(Constraint(g["u"], lower=-0.1, upper=0.3)), "u", 6, **PLAIN).action
    assert abs(push) > 0.05 and -0.1 <= push <= 0.3
    g, exact = polarity((1.0, 0.5)), schedules.DynamicProgramming()
    assert fg.plan(g, "u", 6, **PLAIN).action == fg.plan(g, "u", 6, None, exact, **PLAIN).action


def test_probes_are_compiled_by_the_first_act_and_agree_with_numpy(monkeypatch):
    g, x, u = scalar()
    s, y, goal = g.discrete("s", 2), g.real("y", 1, "time"), fg.Parameter("goal", 0.0)
    g.add(Categorical(s, [0.5, 0.5]), Normal(x.first, 0.0, cov=1e-4), Normal(y, x, cov=0.01))
    g.add(Normal(x, x.prev + fg.select([1.0, -1.0], s) * u.prev, cov=1e-4))
    g.add(Cost(x - goal), Cost(u, weight=0.1))
    pilot, slow = (fg.Controller(g, u, 10, compiled=how) for how in (None, False))
    assert abs(pilot.act(0.0)) < 0.01 and abs(slow.act(0.0)) < 0.01
    wanted = slow.act(0.0, parameters={"goal": 5.0})
    monkeypatch.delattr(Kernel, "of")
    monkeypatch.delattr(Interpreter, "run")
    assert abs(wanted) > 0.1 and pilot.act(0.0, parameters={"goal": 5.0}) == pytest.approx(wanted)


def test_a_timetable_of_modes_says_when_an_inputs_effect_is_in_doubt():
    g, x, u = scalar()
    s, fitted, y = g.discrete("s", 2), g.discrete("fitted", 2, "time"), g.real("y", 1, "time")
    g.add(Categorical(s, [0.5, 0.5]), Normal(x.first, 5.0, cov=0.01), Normal(y, x, cov=0.01))
    g.add(Normal(x, x.prev + fg.select([[0.0, 0.0], [1.0, -1.0]], fitted, s) * u.prev, cov=1e-4))
    g.add(Categorical(fitted, [0.5, 0.5]), Cost(x), Cost(u, weight=0.1))
    pilot = fg.Controller(g, u, 6, data={"fitted": [0, 0, 1]}, **PLAIN)
    assert pilot.act(5.0) == 0 and abs(pilot.act(5.0)) > 0.1


def learner(mean, precision):
    g, x, u = scalar()
    theta = g.random("theta")
    g.add(NormalGamma(theta, mean, precision, shape=2, rate=0.02), Normal(x.first, 0.0, cov=1.0))
    return g.add(Regression(x, theta, on=[x.prev, u.prev]), Cost(x), Cost(u, 0.1))


def test_doubt_about_the_inputs_effect_makes_a_controller_cautious():
    precision = np.array([[2.0, 0.1], [0.1, 0.15]])
    doubt = 0.01 * np.linalg.inv(precision)
    pilot = fg.Controller(learner([0.9, 1.0], precision), "u", 2, **PLAIN)
    assert pilot.act(2.0) == pytest.approx(-2 * (0.9 + doubt[0, 1]) / (1.1 + doubt[1, 1]))


def test_a_controller_that_knows_nothing_learns_an_unstable_plant(tmp_path):
    rng, pilot = np.random.default_rng(0), fg.Controller(learner(0.0, 0.01), "u", 5, **PLAIN)
    run = fg.simulate(pilot, lambda x, u: 1.3 * x - 0.7 * u + rng.normal(0, 0.1), 30, [1.0])
    assert abs(run.x[15:]).max() < 0.5
    np.testing.assert_allclose(run.theta_mean[-1, 0], [1.3, -0.7], atol=0.1)
    pilot.act(1.0)
    with pytest.raises(fg.FileError, match="Save its controller"):
        fg.save(pilot.policy, tmp_path / "policy.nc")
    fg.save(pilot, tmp_path / "pilot.nc")
    assert fg.load(tmp_path / "pilot.nc").act(0.5) == copy.copy(pilot).act(0.5) == pilot.act(0.5)


def test_excitation_keeps_the_inputs_constraints():
    g = learner(0.0, 0.01)
    pilot = fg.Controller(g.add(Constraint(g["u"], lower=0.0, upper=0.03)), "u", 2, **PLAIN)
    assert 0.01 < pilot.act(1.0) <= 0.03


def test_a_controller_learns_where_actions_lead():
    g = fg.Graph()
    s, a, rows = g.discrete("s", 2, "time"), g.discrete("a", 2, "time"), g.random("rows", "action")
    g.add(Dirichlet(rows, 1.0), Categorical(s.first, [0.5, 0.5]))
    g.add(Categorical(s, fg.select(rows, a.prev)), Cost(s, [1.0, 0.0]), Cost(a, [0.0, 0.1]))
    run = fg.simulate(fg.Controller(g, a, 3, **PLAIN), lambda s, a: a, 8, 0)
    assert [key for key, _ in itertools.groupby(run.a.values)] == [0, 1]
