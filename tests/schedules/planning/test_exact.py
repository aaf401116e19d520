"""Exact plans against Riccati's recursion, its coupled form, and value iteration."""

import itertools

import numpy as np
import pytest
import scipy.linalg
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import factorgraph as fg
from factorgraph.nodes import Categorical, Cost, Normal, Table

A, B = np.array([[1.0, 0.1], [0.2, 1.1]]), np.array([[0.0], [0.5]])


def riccati(As, Bs, Qs, R, P, horizon, last=None):
    """Gains (time, mode) where the next mode picks the dynamics, and the first cost to go."""
    modes = range(len(P))
    V, gains = list(Qs if last is None else last), [np.zeros((len(P), *Bs[0].T.shape))]

    def mean(j, left, right):
        return sum(P[j, k] * left[k].T @ V[k] @ right[k] for k in modes)

    for _ in range(horizon - 1):
        K = [-np.linalg.solve(R + mean(j, Bs, Bs), mean(j, Bs, As)) for j in modes]
        V = [Qs[j] + mean(j, As, As) + mean(j, As, Bs) @ K[j] for j in modes]
        gains.insert(0, np.array(K))
    return np.array(gains), np.array(V)


def lqr(A, B, Q, R, horizon, last=None):
    return riccati([A], [B], [Q], R, np.ones((1, 1)), horizon, last and [last[0]])[0][:, 0]


def plant(prompt=True):
    g = fg.Graph()
    x, u = g.real("x", ["pos", "vel"], "time"), g.input("u", 1, "time")
    g.add(Normal(x, A @ x.prev + B @ (u.prev if prompt else u), cov=0.1))
    return g, x, u


@settings(max_examples=8)
@given(st.integers(0, 999), st.integers(1, 3), st.integers(1, 4), st.integers(1, 3))
def test_gains_equal_the_coupled_riccati_solution(seed, modes, n, m):
    rng = np.random.default_rng(seed)
    As, Bs = rng.normal(size=(modes, n, n)), rng.normal(size=(modes, n, m))
    rows, P = rng.normal(size=(modes, 1, n)), rng.dirichlet(np.ones(modes), modes)
    Qs, R = rows.mT @ rows, np.diag(rng.uniform(0.5, 2, m))
    g = fg.Graph()
    s, x, u = g.discrete("s", modes, "time"), g.real("x", n, "time"), g.input("u", m, "time")
    y = g.real("y", n, "time")
    g.add(
        Categorical(s, fg.select(P, s.prev)),
        Normal(x, fg.select(As, s) @ x.prev + fg.select(Bs, s) @ u.prev, cov=1.0),
        Normal(y, x, cov=1.0),
        Cost(x, weight=fg.select(Qs, s)),
        Cost(u, weight=R),
    )
    policy = fg.plan(g, u, horizon=6, compiled=seed == 0)
    gains, V = riccati(As, Bs, Qs, R, P, 6)
    assert policy.exact == (modes == 1) and policy.gain.dims == ("time", "s", "u", "x")
    np.testing.assert_allclose(policy.gain, gains, atol=1e-8)
    np.testing.assert_allclose(policy.hessian[0], V, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("prompt", [True, False])
def test_a_long_horizon_reaches_the_stationary_gain(prompt):
    g, x, u = plant(prompt)
    policy = fg.plan(g.add(Cost(x), Cost(u, weight=0.3)), u, horizon=2000, start=[1.0, -2.0])
    P = scipy.linalg.solve_discrete_are(A, B, np.eye(2), 0.3)
    K = -np.linalg.solve(0.3 + B.T @ P @ B, B.T @ P @ A)
    assert policy.gain.dims == ("time", "u", "x") and list(policy.gain.x) == ["pos", "vel"]
    np.testing.assert_allclose(policy.gain[0], K)
    np.testing.assert_allclose(policy.action, K @ [1, -2])


@pytest.mark.parametrize("variance", [0.0, 1.0, 9.0])
def test_noise_does_not_make_the_default_plan_optimistic(variance):
    g = fg.Graph()
    x, u = g.real("x", 1, "time"), g.input("u", 1, "time")
    g.add(Normal(x, x.prev + u.prev, cov=variance), Cost(u), Cost(x.last))
    policy = fg.plan(g, u, horizon=2, start=2.0)
    assert policy.gain[0].item() == pytest.approx(-0.5)
    assert policy.cost == pytest.approx(1 + variance / 2)


def test_tracking_with_lags_rates_and_two_inputs_equals_least_squares():
    rng, T = np.random.default_rng(1), 7
    goal, weight, wind = rng.normal(size=(T, 1)), rng.uniform(0, 2, T), rng.normal(size=(T, 1))
    g = fg.Graph()
    x, z, y = g.real("x", 2, "time"), g.real("z", 1, "time"), g.real("y", 1, "time")
    u, v, w = g.input("u", 1, "time"), g.input("v", 1, "time"), g.input("w", 1, "time")
    g.add(
        Normal(x, A @ x.prev + B @ u.lag(2) + B @ w.prev + [0.1, 0.0], cov=0.0),
        Normal(z, 0.5 * z.prev - 0.2 * z.lag(2) + x[0] + v, cov=0.0),
        Normal(y, z + 0.3 * u, cov=0.0),
        Cost(y - xr.DataArray(goal, dims=("time", "y")), xr.DataArray(weight, dims="time")),
        Cost(u - u.prev, 0.7),
        Cost(v + x.prev[1], 0.2),
        Cost(x.last - [1.0, 0.0], [5.0, 0.0]),
        Cost(z.at(time=3) - 2.0, 4.0),
    )
    start = {"x": [1.0, -1.0], "z": 0.5, z.prev: 0.2, "u.prev": -0.4}

    def residuals(flat):
        us, vs = [-0.4, *flat[:T]], flat[T:]
        xs, zs, found = [np.array([1.0, -1.0])], [0.2, 0.5], []
        for t in range(T):
            if t:
                xs.append(A @ xs[-1] + B[:, 0] * (us[t - 1] + wind[t - 1]) + [0.1, 0.0])
                zs.append(0.5 * zs[-1] - 0.2 * zs[-2] + xs[-1][0] + vs[t - 1])
                found.append(0.2**0.5 * (vs[t - 1] + xs[-2][1]))
            found.append(weight[t] ** 0.5 * (zs[-1] + 0.3 * us[t + 1] - goal[t, 0]))
            found.append(0.7**0.5 * (us[t + 1] - us[t]))
        return np.array([*found, 5**0.5 * (xs[-1][0] - 1), 2 * (zs[4] - 2)])

    base = residuals(np.zeros(2 * T - 1))
    best = np.linalg.lstsq(np.array([residuals(e) - base for e in np.eye(2 * T - 1)]).T, -base)[0]
    policy = fg.plan(g, [u, v], T, start, data={"w": wind})
    np.testing.assert_allclose([policy.action["u"], policy.action["v"]], best[[0, T], None])
    assert policy.cost == pytest.approx(0.5 * (residuals(best) ** 2).sum())
    np.testing.assert_allclose(policy.path["u"][:, 0], best[:T], atol=1e-9)


def test_costs_on_the_past_or_on_a_reading_leave_the_state_as_it_is():
    g, x, u = plant()
    y = g.real("y", 1, "time")
    g.add(Normal(y, x["pos"], cov=1.0), Cost(y, 2.0), Cost(u.prev, 0.3))
    np.testing.assert_allclose(fg.plan(g, u, 9).gain, lqr(A, B, np.diag([2.0, 0]), 0.3, 9))


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_gains_do_not_depend_on_units(unit):
    g, D = fg.Graph(), np.diag([unit, 1.0])
    x, u, E = g.real("x", 2, "time"), g.input("u", 1, "time"), np.linalg.inv(D)
    g.add(
        Normal(x, D @ A @ E @ x.prev + (D @ B * unit) @ u.prev, cov=0), Cost(E @ x), Cost(unit * u)
    )
    gain = fg.plan(g, u, 9).gain.values
    np.testing.assert_allclose(unit * gain @ D, lqr(A, B, np.eye(2), 1.0, 9), atol=1e-12)


@pytest.mark.parametrize(("prompt", "compiled"), [(True, True), (False, False)])
def test_discrete_plans_equal_value_iteration(prompt, compiled):
    rng = np.random.default_rng(0)
    P, W = rng.dirichlet(np.ones(5), (5, 3, 2)), rng.dirichlet(np.ones(2), 2)
    by_state, by_action = rng.normal(size=(5, 2)), rng.normal(size=3) / 3
    g = fg.Graph()
    s, w = g.discrete("s", 5, "time"), g.discrete("w", ["dry", "wet"], "time")
    a = g.discrete("a", ["left", "stay", "right"], "time")
    g.add(
        Categorical(s, fg.select(P, s.prev, a.prev if prompt else a, w)),
        Categorical(w, fg.select(W, w.prev)),
        Cost([s, w], by_state),
        Cost(a, by_action * (1 if prompt else 1 / 0.9)),
    )
    policy = fg.plan(g, a, 8, {"s": 2, "w": "wet"}, discount=0.9, compiled=compiled)
    V = by_state + (by_action.min() if prompt else 0)
    for t in range(6, -1, -1):
        Q = by_state[..., None] + by_action + 0.9 * np.einsum("wv,savn,nv->swa", W, P, V)
        V = Q.min(-1)
        assert (policy.choice[t] == np.array(a.labels)[Q.argmin(-1)]).all()
    np.testing.assert_allclose(policy.value[0], V)
    assert policy.action == policy.choice.sel(time=0, s=2, w="wet")
    assert policy.cost == pytest.approx(V[2, 1])


@settings(max_examples=8)
@given(st.integers(0, 999), st.booleans(), st.booleans(), st.sampled_from([0.9, 1.0]))
def test_large_tables_give_value_iterations_answer(seed, sparse, banded, discount):
    rng, at = np.random.default_rng(seed), np.arange(103)
    P = rng.random((2, 103, 103)) ** 4
    if banded:  # it mixes slowly
        P *= 0.3 ** abs(at - at[:, None])
    if sparse:  # but for one row
        P[:, 1:] *= (at - at[1:, None] + 1) % 103 < 2
    P, fares = P / P.sum(-1, keepdims=True), rng.normal(size=(103, 2, 103)) * sparse
    costs, belief = rng.normal(size=(103, 2)).round(1), rng.dirichlet(np.ones(103))
    g = fg.Graph()
    s, a = g.discrete("s", 103, "time"), g.discrete("a", 2, "time")
    g.add(Categorical(s, fg.select(P, a.prev, s.prev)), Cost([s, a], costs))
    g.add(*[Cost([s.prev, a.prev, s], fares)] * sparse)
    policy, Q = fg.plan(g, a, 40, {"s": belief}, discount=discount, compiled=True), costs
    for t in reversed(range(39)):
        Q = costs + discount * np.einsum("asn,san->sa", P, fares + Q.min(-1))
        np.testing.assert_allclose(policy.value[t], discount**t * Q.min(-1), 1e-11, 1e-11)
    assert (policy.choice[0] == Q.argmin(-1)).all()
    assert policy.cost == pytest.approx((belief @ Q).min())


def test_a_controllers_parameters_leave_the_graphs_large_table_as_it_was():
    P, other = np.random.default_rng(0).dirichlet(np.full(80, 0.1), (2, 80, 2))
    g = fg.Graph()
    s, a = g.discrete("s", 80, "time"), g.discrete("a", 2, "time")
    g.add(Categorical(s.first, np.full(80, 1 / 80)), Cost(s, np.arange(80.0)))
    g.add(Categorical(s, fg.select(fg.Parameter("P", P), s.prev, a.prev)))
    pilot = fg.Controller(g, a, 2)
    for state, table in enumerate([P, other] * 3):
        assert pilot.act(state, parameters={"P": table}) == (table[state] @ np.arange(80)).argmin()
    assert (fg.plan(g, a, 2).choice[0] == (P @ np.arange(80)).argmin(-1)).all()


def switching():
    As, P = np.array([A, A.T]), np.array([[0.9, 0.1], [0.3, 0.7]])
    g = fg.Graph()
    s, x = g.discrete("s", ["grip", "slip"], "time"), g.real("x", 2, "time")
    u, y = g.input("u", 1, "time"), g.real("y", 1, "time")
    g.add(
        Categorical(s.first, [0.5, 0.5]),
        Categorical(s, fg.select(P, s.prev)),
        Normal(x.first, [1.0, 0.5], cov=1.0),
        Normal(x, fg.select(As, s) @ x.prev + B @ u.prev + fg.select([[0, 0], [0.2, 0]], s), 0.1),
        Normal(y, x[0], cov=0.2),
        Cost(x - [1.0, 0.0]),
        Cost(u, 0.3),
    )
    return g, As, P


def test_the_action_under_a_belief_minimises_the_enumerated_cost():
    g, As, P = switching()
    data = {"y": [0.5, 1.0, 0.2], "u": [0.1, -0.2, 0.0]}
    post, live = fg.infer(g, data), fg.stream(g)
    for y, u in zip(*data.values(), strict=True):
        beliefs = live.update({"y": y, "u": u})
    probs, means = post["s"].probs.values[-1], post.given("s")["x"].mean.values[-1]

    def cost(u):
        return 0.3 * u**2 + sum(
            probs[j] * P[j, k] * ((As[k] @ means[j] + B[:, 0] * u + [0.2 * k - 1, 0]) ** 2).sum()
            for j, k in itertools.product(range(2), repeat=2)
        )

    best = (cost(-1) - cost(1)) / (2 * (cost(1) + cost(-1) - 2 * cost(0)))
    for start in (post, beliefs, post.joint("s", "x"), post.joint("s", g["x"].prev, "x")):
        assert fg.plan(g, "u", 2, start).action == pytest.approx([best])
    policy = fg.plan(g, "u", 5, {"s": "slip", "x": [0.3, 0.4]})
    law = policy.gain[0, 1].values @ [0.3, 0.4] + policy.offset[0, 1].values
    np.testing.assert_allclose(policy.action, law)
    prior = fg.plan(g, "u", 5, {"s": [0.5, 0.5], "x": [1.0, 0.5]})
    np.testing.assert_allclose(fg.plan(g, "u", 5).action, prior.action)


def test_members_of_a_plate_are_planned_together():
    g = fg.Graph()
    x, u = g.real("x", 1, ("time", "cart")), g.input("u", 1, ("time", "cart"))
    g.add(Normal(x, x.prev + u.prev, cov=1.0), Cost(x.at(0) - x.at(1)), Cost(u))
    policy = fg.plan(g, u, 5, [[1.0], [3.0]], sizes={"cart": 2})
    gains = lqr(np.eye(2), np.eye(2), np.array([[1.0, -1], [-1, 1]]), np.eye(2), 5)
    np.testing.assert_allclose(policy.gain, gains, atol=1e-12)
    np.testing.assert_allclose(policy.action[:, 0], gains[0] @ [1, 3])


def test_every_message_of_a_plan_can_be_stepped_and_read():
    g, *_ = switching()
    run, seen = fg.start_plan(g, "u", 3, {"s": "grip", "x": [0.0, 1.0]}), []
    while step := run.step():
        seen.append(step.message)
    policy = run.finish()
    np.testing.assert_allclose(seen[-2]["hessian"], policy.hessian[0])
    np.testing.assert_allclose(policy.gain, fg.plan(g, "u", 3).gain)


def test_costs_leave_inference_alone():
    g, x, u = plant()
    g.add(Normal(x.first, 1.0, cov=1.0))
    before = fg.infer(g, {"u": np.ones(4)})["x"].mean
    after = fg.infer(g.add(Cost(x - 5.0), Cost(u)), {"u": np.ones(4)})["x"].mean
    np.testing.assert_array_equal(before, after)


@pytest.mark.parametrize(
    ("more", "options", "words"),
    [
        (lambda g, x, u: [], {}, "Add a Cost"),
        (lambda g, x, u: [Cost(x, [[1, 2], [2, 1]])], {}, "positive semidefinite"),
        (lambda g, x, u: [Cost(x, np.eye(3))], {}, "weight has shape"),
        (lambda g, x, u: [Cost(x)], {"horizon": 0}, "horizon"),
        (lambda g, x, u: [Cost(x)], {"horizon": 10**13}, "memory"),
        (lambda g, x, u: [Cost(x)], {"start": [1.0, np.nan]}, "finite"),
        (lambda g, x, u: [Cost(x)], {"start": {}}, "depends on x"),
        (lambda g, x, u: [Cost(x)], {"limits": (1, -1)}, "limits"),
        (lambda g, x, u: [Cost(x)], {"limits": 1.0}, "Pass start="),
        (lambda g, x, u: [Cost(x - g.input("r", 2, "time"))], {}, "Give it in data"),
        (lambda g, x, u: [Cost(x - g.input("r", 2, "time"))], {"data": {"r": A}}, "horizon is 5"),
        (lambda g, x, u: [Cost(x), Normal(x, 0.0, cov=1.0)], {}, "one factor"),
        (
            lambda g, x, u: [Cost(s := g.discrete("s", 2, "time"), [0, 1]), Table(s, [1, 2])],
            {},
            "s",
        ),
    ],
)
def test_what_cannot_be_planned_is_refused_with_the_cure(more, options, words):
    g, x, u = plant()
    with pytest.raises(fg.FactorGraphError, match=words):
        fg.plan(g.add(*more(g, x, u)), u, **{"horizon": 5, **options})


def test_the_last_input_is_read_from_a_posterior_or_a_stream():
    g, x, u = plant()
    g.add(Normal(x.first, 1.0, cov=1.0), Cost(x), Cost(u - u.prev))
    post, live = fg.infer(g, {"u": [0.5, 0.7, None]}), fg.stream(g)
    beliefs = [live.update({"u": push}) for push in (0.5, 0.7, None)][-1]
    wanted = fg.plan(g, u, 9, {"x": post["x"].mean[-1], "u.prev": 0.7}).action
    for start in (post, beliefs):
        np.testing.assert_allclose(fg.plan(g, u, 9, start).action, wanted)
    assert fg.plan(g, u, 9, post["x"]).action != pytest.approx(wanted)


def test_dynamics_that_vary_with_time_are_read_at_the_step_they_lead_to():
    g, slopes = fg.Graph(), xr.DataArray([9.0, 2.0, 3.0, 5.0], dims="time")
    x, u = g.real("x", 1, "time"), g.input("u", 1, "time")
    g.add(Normal(x, fg.array(slopes) * x.prev + u.prev, cov=1.0), Cost(x), Cost(u))
    gains = [fg.plan(g, u, 2, now=t).gain.sel(time=t).item() for t in range(4)]
    np.testing.assert_allclose(gains, [-1.0, -1.5, -2.5, -2.5])


def test_gains_have_an_axis_for_a_mode_that_changes_nothing():
    g, x, u = plant()
    s, y = g.discrete("s", 2, "time"), g.real("y", 2, "time")
    g.add(Categorical(s, [0.9, 0.1]), Normal(y, x, cov=fg.select([1.0, 9.0], s)), Cost(x), Cost(u))
    np.testing.assert_allclose(fg.plan(g, u, 5).gain.sel(s=1), lqr(A, B, np.eye(2), 1.0, 5))


def test_a_step_written_as_a_difference_far_from_the_origin_keeps_its_digits():
    g = fg.Graph()
    x, u = g.real("x", 1, "time"), g.input("u", 1, "time")
    g.add(Normal(x - x.prev, u.prev, cov=0.0), Cost(x - 1e9), Cost(u))
    policy, golden = fg.plan(g, u, 30, 1e9 + 1), (1 + 5**0.5) / 2
    assert policy.action == pytest.approx([1 - golden]) and policy.cost == pytest.approx(golden / 2)
    assert policy.offset[0].item() == pytest.approx(1e9 * (golden - 1))


@pytest.mark.parametrize("horizon", [6, np.inf])
@pytest.mark.parametrize("origin", [0.0, 1e7])
def test_a_plan_without_a_start_decides_from_the_prior_at_any_origin(horizon, origin):
    g = fg.Graph()
    x, u = g.real("x", 1, "time"), g.input("u", 1, "time")
    g.add(Normal(x.first, origin + 2, 0.5), Normal(x, x.prev + u.prev, 0.1))
    policy = fg.plan(g.add(Cost(x - origin), Cost(u)), u, horizon)
    one = np.eye(1)
    later = riccati([one], [one], [one], one, one, min(horizon, 60) - 1)[1].item()
    np.testing.assert_allclose(policy.action, -2 * later / (1 + later), 1e-7)
    if horizon < np.inf:  # the first input cannot answer the prior's spread
        known = fg.plan(g, u, horizon, origin + 2).nominal_cost
        assert policy.nominal_cost - known == pytest.approx(0.25 * (1 + later), 1e-7)
