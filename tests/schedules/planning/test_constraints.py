"""Constrained plans, against general optimisers, enumeration and closed forms."""

import itertools

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog, minimize
from scipy.stats import norm

import factorgraph as fg
from factorgraph import schedules
from factorgraph.nodes import Categorical, Constraint, Cost, Nonlinear, Normal

PLAIN = {"compiled": False}


def scalar(cov=0.0):
    g = fg.Graph()
    x, u = g.real("x", 1, "time"), g.input("u", 1, "time")
    return g.add(Normal(x, x.prev + u.prev, cov=cov)), x, u


def general():
    g = fg.Graph()
    x, u = g.real("x", 2, "time"), g.input("u", 2, "time")
    A, B, top = fg.Parameter("A", np.eye(2)), fg.Parameter("B", np.eye(2)), fg.Parameter("top", 1.0)
    g.add(Normal(x, A @ x.prev + B @ u.prev, cov=0.0), Cost(x), Cost(u, 0.1))
    return g.add(Constraint(x, -top, top))


GENERAL = general()


@settings(max_examples=25, deadline=None)
@given(st.integers(0, 10**6), st.sampled_from([1e-4, 1.0, 1e4]))
def test_a_linear_plan_is_the_optimum_or_the_least_violation_in_any_units(seed, unit):
    rng, T = np.random.default_rng(seed), 6
    A, B, start = 0.7 * rng.normal(size=(2, 2)), rng.normal(size=(2, 2)), rng.normal(size=2)
    rows, free = [np.zeros((2, 2 * T))], [start]
    for t in range(T - 1):
        rows.append(A @ rows[-1] + B @ np.eye(2, 2 * T, 2 * t))
        free.append(A @ free[-1])
    G, h, k = np.vstack(rows[1:]), np.hstack(free[1:]), 2 * T - 2
    both, room = np.vstack([G, -G]), np.r_[0.3 - h, 0.3 + h]
    numbers = {"A": A, "B": B, "top": 0.3 * unit}
    policy = fg.plan(GENERAL, "u", T, unit * start, limits=unit, parameters=numbers, compiled=True)
    box = [(-1, 1)] * 2 * T
    least = linprog(
        np.r_[np.zeros(2 * T), np.ones(2 * k)],
        np.hstack([both, -np.eye(2 * k)]),
        room,
        bounds=box + [(0, None)] * 2 * k,
    ).fun
    assert policy.converged and abs(policy.path["u"]).max() <= unit
    assert policy.feasible == (least == 0)
    assert policy.violations.sum() / unit == pytest.approx(least, abs=1e-5)
    if policy.feasible:
        best = minimize(
            lambda u: (start @ start + ((G @ u + h) ** 2).sum() + 0.1 * u @ u) / 2,
            np.zeros(2 * T),
            jac=lambda u: G.T @ (G @ u + h) + 0.1 * u,
            bounds=box,
            constraints={"type": "ineq", "fun": lambda u: room - both @ u, "jac": lambda u: -both},
            tol=1e-14,
        )
        np.testing.assert_allclose(policy.action / unit, best.x[:2], atol=1e-5)


def test_bounds_follow_time_data_and_the_end():
    g, x, u = scalar()
    ceiling = xr.DataArray([0.0, 0.5, np.inf, 0.2, 9.0], dims="time")
    floor = g.input("floor", 1, "time")
    g.add(Cost(x - 1.0), Constraint(x, upper=ceiling), Constraint(x, lower=floor))
    g.add(Constraint(x.last, 3.0, 3.0))
    policy = fg.plan(g, u, 5, 7.0, data={"floor": [0, 0, 2.0, 0, 0]}, **PLAIN)
    assert policy.feasible and policy.violation < 1e-8
    np.testing.assert_allclose(policy.path["x"][:, 0], [7, 0.5, 2, 0.2, 3], atol=1e-8)


def test_a_bound_that_is_dear_to_hold_does_not_give_way():
    g = fg.Graph()
    x, u = g.real("x", 1, "time"), g.input("u", 1, "time")
    g.add(Normal(x, x.prev + 1e-4 * u.prev, cov=0.0), Cost(u), Constraint(x.last, lower=1.0))
    policy = fg.plan(g, u, 3, 0.0, **PLAIN)
    assert policy.feasible and policy.action == pytest.approx(5000, rel=1e-4)


def test_the_state_gives_way_before_the_inputs_and_the_policy_says_where():
    g, x, u = scalar()
    g.add(Cost(x - 9.0), Constraint(x, upper=1.0), Constraint(u - u.prev, -0.5, 0.5))
    policy = fg.plan(g, u, 5, {"x": 4.0, "u.prev": 0.0}, limits=1.0, **PLAIN)
    assert not policy.feasible and policy.violation == pytest.approx(2.5)
    assert policy.action == pytest.approx(-0.5, abs=1e-12) and "Constraint(x)" in repr(policy)
    broken = policy.violations.sel(constraint="Constraint(x)")
    np.testing.assert_allclose(broken, [0, 2.5, 1.5, 0.5, 0], atol=1e-6)


def test_a_curved_constraint_on_a_nonlinear_plant_matches_a_general_optimiser():
    def move(x, u):
        return x + u + 0.2 * np.sin(x[::-1])

    def ring(x, u):
        return np.array([x @ x, u @ u])

    def path(flat):
        inputs = flat.reshape(-1, 2)
        return np.array([*itertools.accumulate(inputs[:-1], move, initial=start)]), inputs

    g, start = fg.Graph(), np.array([-1.5, 0.3])
    x, u = g.real("x", 2, "time"), g.input("u", 2, "time")
    g.add(Nonlinear(x, move, x.prev, u.prev, cov=0.0), Cost(x - [2.0, 0.0]), Cost(u, 0.01))
    g.add(Constraint([x, u], function=ring, lower=[1.0, -np.inf], upper=[np.inf, 0.8]))
    policy = fg.plan(g, u, 6, start, compiled=True)
    best = minimize(
        lambda v: (((path(v)[0] - [2, 0]) ** 2).sum() + 0.01 * v @ v) / 2,
        np.tile([0.3, 0.5], 6),
        constraints={
            "type": "ineq",
            "fun": lambda v: np.r_[(path(v)[0] ** 2).sum(1) - 1, 0.8 - (path(v)[1] ** 2).sum(1)],
        },
        tol=1e-12,
    )
    assert policy.converged and policy.violation < 1e-7
    assert policy.cost == pytest.approx(best.fun, rel=1e-6)


def switching():
    g = fg.Graph()
    s, x, u = g.discrete("s", 2, "time"), g.real("x", 1, "time"), g.input("u", 1, "time")
    g.add(Categorical(s, fg.select([[0.9, 0.1], [0.0, 1.0]], s.prev)), Cost(x - 5.0), Cost(u, 0.1))
    return g.add(Normal(x, x.prev + u.prev + fg.select([0.0, 0.3], s), cov=0.0)), s, x, u


def test_one_first_input_keeps_the_bound_of_every_mode_that_can_come():
    g, s, x, u = switching()
    g.add(Constraint(x, upper=fg.select([1.0, 2.0], s)))
    for probs, wanted in [([0.5, 0.5], 1.0), ([0.0, 1.0], 1.7)]:
        policy = fg.plan(g, u, 4, {"s": probs, "x": 0.0}, **PLAIN)
        assert policy.converged and policy.feasible
        assert policy.action == pytest.approx(wanted, abs=1e-7)


def test_a_constraint_that_never_binds_changes_nothing():
    g, _, x, u = switching()
    start = {"s": [0.5, 0.5], "x": 0.0}
    exact = fg.plan(g, u, 4, start)
    loose = fg.plan(g.add(Constraint(x, upper=99.0, probability=0.9)), u, 4, start, **PLAIN)
    np.testing.assert_allclose(loose.action, exact.action)
    np.testing.assert_allclose(loose.gain, exact.gain)


def test_a_switch_keeps_a_real_state_within_bounds():
    g = fg.Graph()
    x, a = g.real("x", 1, "time"), g.discrete("a", ["off", "on"], "time")
    g.add(Normal(x, 0.8 * x.prev + fg.select([0.0, 1.0], a.prev), cov=0.0), Cost(a, [0.0, 1.0]))
    policy = fg.plan(g.add(Constraint(x, 1.0, 2.5)), a, 7, 1.1, compiled=True)

    def allowed(path):
        states = itertools.accumulate(path[:-1], lambda x, on: 0.8 * x + on, initial=1.1)
        return all(1 <= x <= 2.5 for x in states)

    fewest = min(map(sum, filter(allowed, itertools.product([0, 1], repeat=7))))
    assert policy.feasible and policy.path["a"][:, 1].sum() == fewest


def test_a_chance_constraint_keeps_the_closed_loops_spread_from_its_bound():
    g, x, u = scalar(cov=0.04)
    g.add(Cost(x - 9.0), Cost(u, 1.0), Constraint(x, upper=1.0, probability=0.95))
    policy = fg.plan(g, u, 3, 0.0, **PLAIN)
    # The last decision that counts has the gain -1/2, which halves the first step's noise.
    spreads = np.sqrt([0.04, 0.04 / 4 + 0.04])
    np.testing.assert_allclose(policy.path["x"][1:, 0], 1 - norm.ppf(0.95) * spreads, atol=1e-7)


def test_a_controller_counts_the_filters_doubt_and_a_bound_that_moves():
    g, x, u = scalar(cov=0.04)
    y, top = g.real("y", 1, "time"), fg.Parameter("top", 1.0)
    g.add(Normal(x.first, 0.0, cov=1.0), Normal(y, x, cov=0.25), Cost(x - 9.0), Cost(u, 0.1))
    pilot = fg.Controller(g.add(Constraint(x, upper=top, probability=0.99)), u, 3, **PLAIN)
    for reading, bound in [(0.1, 1.0), (np.nan, 1.0), (0.3, 2.0)]:
        push, belief = pilot.act(reading, parameters={"top": bound}), pilot.beliefs["x"]
        margin = norm.ppf(0.99) * np.sqrt(belief.cov.item() + 0.04)
        assert belief.mean.item() + push.item() == pytest.approx(bound - margin, abs=1e-4)


def test_only_plans_read_constraints(tmp_path):
    def walk(*more):
        g = fg.Graph()
        x, y = g.real("x", 1, "time"), g.real("y", 1, "time")
        g.add(Normal(x, x.prev, cov=fg.Parameter("q", 1.0)), Normal(y, x, cov=1.0))
        return g.add(*(each(x) for each in more))

    data = {"y": [3.0, 5.0, 1.0, 9.0]}
    fg.save(walk(lambda x: Constraint(x, upper=fg.Parameter("top", 0.0))), tmp_path / "g.nc")
    bounded, plain = fg.load(tmp_path / "g.nc"), walk()
    for job in (
        lambda g: fg.infer(g, data, **PLAIN)["x"].mean,
        lambda g: fg.stream(g).update({"y": 3.0})["x"].mean,
        lambda g: fg.fit(g, data, **PLAIN)["q"],
    ):
        np.testing.assert_allclose(job(bounded), job(plain))


def test_every_message_of_a_constrained_plan_can_be_shown():
    g, _, x, u = switching()
    g.add(Constraint(x, upper=1.0, probability=0.9), Constraint([u], function=np.square, upper=4.0))
    how, seen = schedules.Iterated(2, restarts=0, tol=0), set()
    for step in fg.start_plan(g, u, 2, {"s": 0, "x": 0.0}, how, limits=3.0):
        if step.rule not in seen:
            seen.add(step.rule)
            assert len(step.message)
    assert {"price the bounds", "carry the step forward", "keep a margin"} <= seen


@pytest.mark.parametrize(
    ("make", "match"),
    [
        (lambda x, u: Constraint(x), "needs lower="),
        (lambda x, u: Constraint(x, 2.0, 1.0), "nothing lies between"),
        (lambda x, u: Constraint(x, upper=np.nan), "NaN"),
        (lambda x, u: Constraint(x, upper=[1.0, 2.0]), "one for each entry"),
        (lambda x, u: Constraint(x, upper=1.0, probability=1.0), "below 1"),
        (lambda x, u: Constraint(u, upper=x), "known in advance"),
        (lambda x, u: Constraint(x, upper=u), "being planned"),
        (lambda x, u: Constraint([x, u], upper=1.0), "function="),
    ],
)
def test_a_constraint_that_makes_no_sense_is_refused(make, match):
    g, x, u = scalar()
    with pytest.raises(fg.GraphError, match=match):
        fg.plan(g.add(Cost(x), make(x, u)), u, 2, 0.0)


@pytest.mark.parametrize("how", [schedules.DynamicProgramming(), schedules.PathIntegral()])
def test_a_planner_that_cannot_keep_a_constraint_says_so(how):
    g, x, u = scalar(cov=1.0)
    with pytest.raises(fg.ScheduleError, match="Iterated"):
        fg.plan(g.add(Cost(x), Cost(u), Constraint(x, upper=1.0)), u, 2, 0.0, how)


def test_an_unstable_plant_is_held_where_it_can_be_and_never_by_breaking_a_limit():
    g = fg.Graph()
    x, u = g.real("x", 1, "time"), g.input("u", 1, "time")
    g.add(Normal(x, 2 * x.prev + u.prev, cov=0.0), Cost(u), Cost(x - 3), Constraint(x, upper=0.9))
    assert fg.plan(g, u, 1500, 0.5, limits=1.0).action == pytest.approx(-0.1)
    lost = fg.plan(g, u, 12, 1.5, limits=1.0)
    assert lost.action == -1 and lost.violation == pytest.approx(0.5 * 2**11 + 0.1)
