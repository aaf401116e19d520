"""The optimal path distribution against enumeration, closed forms and quadrature."""

import itertools

import numpy as np
import pytest
import xarray as xr

import factorgraph as fg
from factorgraph import schedules
from factorgraph.nodes import Categorical, Cost, Normal, SoftmaxGate
from factorgraph.schedules.control.paths import PathIntegral
from factorgraph.schedules.particles.schedule import Particles


@pytest.mark.parametrize("variance", [0.0, 1.0, 9.0])
def test_the_posterior_is_optimistic_about_noise(variance):
    g = fg.Graph()
    x, u = g.real("x", 1, "time"), g.input("u", 1, "time")
    g.add(Normal(x, x.prev + u.prev, cov=variance), Cost(u), Cost(x.last))
    paths = fg.plan(g, u, 2, 3.0, PathIntegral(), compiled=False)
    assert paths.exact and paths.action == pytest.approx([-3 / (2 + variance)])
    assert paths.gain.item() == pytest.approx(-1 / (2 + variance))


@pytest.mark.parametrize(
    ("options", "action"),
    [({"passive": True}, -1.366135), ({"noise": 0.0}, -1.665806), ({"noise": 0.01}, -1.645736)],
)
def test_the_linearised_chaotic_map_gets_the_known_actions(options, action):
    g = fg.Graph()
    x, u = g.real("x", 2, "time"), g.input("u", 1, "time")
    move = [[1.9, 1.0], [0.5, 0.0]] @ x.prev + [[1.0], [0.0]] @ u.prev
    g.add(Normal(x, move, cov=0.05**2), Cost(x, 0.4), Cost(u, 400.0))
    paths = fg.plan(g, u, 21, [1.0, 0.0], PathIntegral(**options), compiled=False)
    assert paths.action == pytest.approx([action], abs=2e-6)


def test_without_noise_it_is_the_exact_plan_on_a_graph_with_lags_and_data():
    g, times = fg.Graph(), xr.DataArray(np.linspace(1, 2, 5), dims="time")
    x, u, r = g.real("x", 1, "time"), g.input("u", 2, "time"), g.input("r", 1, "time")
    g.add(
        Normal(x, fg.array(times) * x.prev - 0.3 * x.lag(2) + u.prev[0] + u.lag(2)[1] + r.prev, 1),
        Cost(x - r, times),
        Cost(u - [[1.0], [2.0]] @ r, times),
        Cost(u - u.prev, 0.5),
    )
    start = {"x": 1.0, "x.prev": 0.5, "u.prev": [0.1, 0.2]}
    options = {"data": {"r": [0.3, -1, 2, 0, 1]}, "discount": 0.8, "compiled": False}
    paths = fg.plan(g, u, 5, start, PathIntegral(noise=0.0, temperature=3.0), **options)
    exact = fg.plan(g, u, 5, start, **options)
    np.testing.assert_allclose(paths.action, exact.action)
    np.testing.assert_allclose(paths.gain, exact.gain[0], atol=1e-8)


A, B, Q = np.array([1.2, 0.5]), np.array([1.0, -0.6]), np.array([0.1, 0.5])
P, W, TOLL = np.array([[0.8, 0.2], [0.3, 0.7]]), np.array([1.0, 3.0]), np.array([0.0, 0.4])


def enumerated(first, steps=3):
    """For each path of modes: its weight, and the means of the first input and of the states."""
    found = {}
    for path in itertools.product(range(2), repeat=steps):
        mean, rows, means, roots = 1.5, np.zeros(2 * steps), [], []
        for t, k in enumerate(path):
            mean, rows = A[k] * mean, A[k] * rows
            rows[2 * t : 2 * t + 2] = B[k] / 2**0.5, Q[k] ** 0.5
            means.append(mean), roots.append(rows)
        m, G, w = np.array(means), np.array(roots), W[list(path)]
        S = G @ G.T + np.diag(1 / w)
        noise = -G.T @ np.linalg.solve(S, m)
        mass = np.exp(-m @ np.linalg.solve(S, m) / 2) / np.sqrt(np.linalg.det(S) * w.prod())
        chance = P[(first, *path[:-1]), path].prod() * np.exp(-TOLL[list(path)].sum())
        found[path] = (chance * mass, noise[0] / 2**0.5, m + G @ noise)
    weights, inputs, states = map(np.array, zip(*found.values(), strict=True))
    return np.array(list(found)), weights / weights.sum(), inputs, states


@pytest.mark.parametrize(
    ("inference", "tolerance"),
    [
        (schedules.ForwardBackward("all"), 1e-10),
        (schedules.ForwardBackward(schedules.KeepLast(2)), 0.01),
        (schedules.ForwardBackward(), 0.03),
        (Particles(2000), 0.01),
    ],
)
def test_switching_paths_equal_enumeration(inference, tolerance):
    g = fg.Graph()
    s, x, u = g.discrete("s", 2, "time"), g.real("x", 1, "time"), g.input("u", 1, "time")
    g.add(
        Categorical(s, fg.select(P, s.prev)),
        Normal(x, fg.select(A, s) * x.prev + fg.select(B, s) * u.prev, cov=fg.select(Q, s)),
        Cost(x, fg.select(W, s)),
        Cost(s, TOLL),
        Cost(u, 2.0),
    )
    modes, weights, inputs, states = enumerated(0)
    paths = fg.plan(g, u, 4, {"s": 0, "x": 1.5}, PathIntegral(inference), compiled=False)
    assert paths.action == pytest.approx([weights @ inputs], abs=tolerance)
    if not isinstance(inference, Particles):
        np.testing.assert_allclose(paths.path["s"][1:, 1], weights @ modes, atol=tolerance)
        np.testing.assert_allclose(paths.path["x"][1:, 0], weights @ states, atol=tolerance)
    sober = 0.0
    for first, chance in enumerate([0.3, 0.7]):
        modes, weights, inputs, _ = enumerated(first)
        means = [np.average(inputs, weights=weights * (modes[:, 0] == k)) for k in range(2)]
        sober += chance * P[first] @ means
    schedule = PathIntegral(inference, weights="prior")
    paths = fg.plan(g, u, 4, {"s": [0.3, 0.7], "x": 1.5}, schedule, compiled=False)
    assert paths.action == pytest.approx([sober], abs=tolerance)


@pytest.mark.parametrize("inference", [schedules.ForwardBackward(), Particles(4000)])
def test_a_gate_and_a_cost_that_is_not_quadratic_match_quadrature(inference):
    g = fg.Graph()
    s, x, u = g.discrete("s", 2, "time"), g.real("x", 1, "time"), g.input("u", 1, "time")
    g.add(
        SoftmaxGate(s, x.prev, [[0.0], [1.0]]),
        Normal(x, x.prev + u.prev + fg.select([0.0, 1.0], s), cov=0.0),
        Cost(x, function=lambda x: np.hypot(x[0], 0.5)),
        Cost(u),
    )
    grid = np.linspace(-8, 8, 2001)
    weights = np.exp(-(grid**2) / 2) * sum(
        np.exp(0.7 * k - np.hypot(0.7 + k + grid, 0.5)) for k in range(2)
    )
    paths = fg.plan(g, u, 2, 0.7, PathIntegral(inference), compiled=False)
    assert paths.action == pytest.approx([np.average(grid, weights=weights)], abs=0.03)


def test_discrete_actions_and_a_controller_and_the_stepper_take_the_schedule(tmp_path):
    g = fg.Graph()
    x, a = g.real("x", 1, "time"), g.discrete("a", ["down", "up"], "time")
    g.add(Normal(x, x.prev + fg.select([-1.0, 1.0], a.prev), cov=0.1), Cost(x))
    pilot = fg.Controller(g, a, 3, schedule=PathIntegral(), compiled=False)
    assert [pilot.act(reading) for reading in (2.0, 1.0, -0.5)] == ["down", "down", "up"]
    run = fg.start_plan(g, a, 3, -2.0, PathIntegral())
    assert all(step.message is not None for step in run) and run.finish().action == "up"
    fg.save(run.finish(), tmp_path / "paths.nc")
    assert fg.load(tmp_path / "paths.nc").action == "up"


def test_inputs_without_a_cost_of_their_own_are_refused():
    g = fg.Graph()
    x, u = g.real("x", 1, "time"), g.input("u", 1, "time")
    g.add(Normal(x, x.prev + u.prev, cov=1.0), Cost(x))
    with pytest.raises(fg.ScheduleError, match="Cost on each input"):
        fg.plan(g, u, 3, 1.0, PathIntegral())


def test_prior_weights_spare_the_modes_that_the_action_steers():
    g = fg.Graph()
    s, a = g.discrete("s", 2, "time"), g.discrete("a", ["left", "right"], "time")
    g.add(Categorical(s, fg.select([[0.9, 0.1], [0.2, 0.8]], a.prev)), Cost(s, [1.0, 0.0]))
    assert fg.plan(g, a, 3, {}, PathIntegral(weights="prior"), compiled=False).action == "right"


def test_a_function_of_reals_and_modes_weighs_paths_as_its_quadratic_form_does():
    def action(cost):
        g = fg.Graph()
        s, x, u = g.discrete("s", 2, "time"), g.real("x", 1, "time"), g.input("u", 1, "time")
        g.add(Categorical(s, P[0]), Normal(x, x.prev + u.prev, cov=0.1), cost(s, x), Cost(u, 2.0))
        return fg.plan(g, u, 3, 1.5, PathIntegral(), compiled=False).action

    ours = action(lambda s, x: Cost([x, s], lambda x, k: (0.5 + k) * x @ x))
    assert ours == pytest.approx(action(lambda s, x: Cost(x, fg.select(W, s))), abs=1e-4)
