"""The receding-horizon controller against a hand-written LQG loop."""

import copy

import numpy as np
import pytest
import scipy.linalg

import factorgraph as fg
from factorgraph import schedules
from factorgraph.engine.interpreter import Interpreter
from factorgraph.engine.native.kernel import Kernel
from factorgraph.nodes import Categorical, Constraint, Cost, Normal
from factorgraph.schedules.debugging.run import Run

A, B, C = np.array([[1.0, 0.3], [0.1, 1.1]]), np.array([[0.1], [0.5]]), np.array([[1.0, 0.0]])
P = scipy.linalg.solve_discrete_are(A, B, np.eye(2), 0.5)
K = -np.linalg.solve(0.5 + B.T @ P @ B, B.T @ P @ A)


def model(prompt=True, through=0.0, prior=True):
    g = fg.Graph()
    x, u, y = g.real("x", 2, "time"), g.input("u", 1, "time"), g.real("y", 1, "time")
    return g.add(
        *[Normal(x.first, 0.0, cov=1.0)] * prior,
        Normal(x, A @ x.prev + B @ (u.prev if prompt else u), cov=0.1),
        Normal(y, C @ x + through * u if through else C @ x, cov=0.2),
        Cost(x - fg.Parameter("goal", np.zeros(2))),
        Cost(u, 0.5),
    )


@pytest.mark.parametrize(
    ("prompt", "through", "compiled"), [(True, 0, True), (False, 0, False), (True, 0.4, False)]
)
def test_a_linear_controller_is_lqg_and_heeds_what_was_applied(prompt, through, compiled):
    pilot = fg.Controller(model(prompt, through), "u", 60, compiled=compiled)
    m, V, acted = np.zeros(2), np.eye(2), np.zeros(1)
    for t, reading in enumerate([1.0, 0.4, np.nan, -0.3, 2.0, 0.1, 0.5]):
        if t:
            m, V = A @ m + B @ acted, A @ V @ A.T + 0.1 * np.eye(2)
        if not np.isnan(reading):
            gain = V[0] / (V[0, 0] + 0.2)
            m, V = m + gain * (reading - m[0] - through * acted), V - np.outer(gain, V[0])
        u = pilot.act(reading, applied=[99.0] if not t else acted if t % 2 else None)
        np.testing.assert_allclose(u, K @ m)
        acted = u.copy() if t % 2 else u / 2
        u[:] = np.nan
    np.testing.assert_allclose(pilot.policy.gain[0], K)


def test_a_failed_step_changes_nothing_and_a_copy_goes_on_alone():
    pilot = fg.Controller(model(), "u", 4, limits=0.6, compiled=False)
    pilot.act(1.0)
    twin = copy.copy(pilot)
    for reading, applied in [([1.0, 2.0], None), (1.0, [np.nan]), (np.inf, 0.3), (1e153, None)]:
        with pytest.raises(fg.FactorGraphError):
            pilot.act(reading, applied, {"goal": [1e200, 0.0]})
    assert pilot.time == 1 and pilot.act(0.2) == twin.act(0.2)
    assert pilot.act(30.0) == -0.6


def test_a_goal_a_preview_and_a_delay_take_effect():
    g = fg.Graph()
    x, u, r = g.real("x", 1, "time"), g.input("u", 1, "time"), g.input("r", 1, "time")
    shift = fg.Parameter("shift", 0.0)
    g.add(Normal(x, 0.5 * x.prev + u.lag(2), cov=0.01), Cost(x - r - shift), Cost(u, 1e-9))
    wanted = np.array([0, 0, 0, 1.0, 1.0, -2.0, 3.0])
    for offset in (0.0, 1.0):
        pilot, state, inputs, seen = fg.Controller(g, u, 5, data={"r": wanted}), 0.0, [0.0], []
        for _ in range(9):
            seen.append(state)
            inputs.append(pilot.act(state, parameters={"shift": offset}).item())
            state = 0.5 * state + inputs[-2]
        np.testing.assert_allclose(seen[2:], np.r_[wanted[2:], 3, 3] + offset, atol=1e-6)
    assert pilot.act({"x": 0.0, "r": 7.0}) == pytest.approx(7 - 0.5 * inputs[-1])


def test_discrete_actions_follow_the_belief():
    wear = [[[0.8, 0.2], [1.0, 0.0]], [[0.0, 1.0], [1.0, 0.0]]]
    g = fg.Graph()
    s, a = g.discrete("s", ["fine", "worn"], "time"), g.discrete("a", ["run", "mend"], "time")
    sound = g.discrete("sound", ["hum", "rattle"], "time")
    g.add(
        Categorical(s.first, [1.0, 0.0]),
        Categorical(s, fg.select(wear, s.prev, a.prev)),
        Categorical(sound, fg.select([[0.95, 0.05], [0.05, 0.95]], s)),
        Cost(s, [0.0, 3.0]),
        Cost(a, [0.0, 2.0]),
    )
    pilot = fg.Controller(g, a, 10)
    assert [pilot.act(x) for x in ("hum", "hum", "rattle")] == ["run", "run", "mend"]
    assert copy.copy(pilot).act("rattle") == "run"
    assert pilot.act("rattle", applied="run") == "mend"


def test_inputs_rest_until_a_flat_prior_is_pinned_down():
    pilot = fg.Controller(model(prior=False), "u", 60, compiled=False)
    assert pilot.act(1.0) == 0 and pilot.policy is None
    np.testing.assert_allclose(pilot.act(1.3), K @ [1.3, 1.2])


@pytest.mark.parametrize("filtering", [None, schedules.Particles(50)])
def test_a_saved_controller_and_its_plan_go_on_as_they_would_have(filtering, tmp_path):
    pilot = fg.Controller(model(), "u", 3, filtering=filtering, limits=9.0, compiled=False)
    pilot.act(1.0)
    fg.save({"pilot": pilot, "policy": pilot.policy}, tmp_path / "loop.nc")
    loaded = fg.load(tmp_path / "loop.nc")
    np.testing.assert_array_equal(loaded["policy"].gain, pilot.policy.gain)
    assert loaded["pilot"].act(0.5) == pilot.act(0.5)


def test_no_act_after_the_first_compiles_or_runs_in_numpy(monkeypatch):
    g = fg.Graph()
    x, u = g.real("x", 1, "time"), g.input("u", 1, "time")
    pull, top = fg.Parameter("pull", 0.9), fg.Parameter("top", 1.0)
    g.add(Normal(x.first, 0.0, cov=1.0), Normal(x, pull * x.prev + u.prev, cov=0.1))
    g.add(Cost(x - 2.0), Cost(u), Cost(x - x.lag(2)), Constraint(x, upper=top))
    pilot, slow = (fg.Controller(g, u, 5, compiled=how) for how in (None, False))
    changes = [
        {},
        {"applied": 0.1},
        {"parameters": {"top": 0.5}},
        {"parameters": {"pull": 0.5}},
        {},
    ]
    steps = [*zip([0.2, np.nan, 0.4, None, 0.3], changes, strict=True)]
    wanted = [slow.act(reading, **change) for reading, change in [(0.0, {}), *steps]]
    found = [pilot.act(0.0)]
    monkeypatch.delattr(Kernel, "of")
    monkeypatch.delattr(Interpreter, "run")
    found += [pilot.act(reading, **change) for reading, change in steps]
    np.testing.assert_allclose(found, wanted, atol=1e-7)


def test_a_budget_bounds_the_passes_of_each_act_and_still_keeps_the_inputs_bounds():
    g = model()
    g.add(Constraint(g["x"], -1.0, 1.0), Constraint(g["u"] - g["u"].prev, -0.1, 0.1))
    pilot = fg.Controller(g, "u", 4, schedule=schedules.Iterated(3, tol=0), compiled=False)
    pushes = [0.0, *(pilot.act(reading).item() for reading in (0.9, 3.0, -2.0))]
    assert abs(np.diff(pushes)).max() <= 0.1 + 1e-12
    run = Run(pilot.schedule.bind(pilot._last), pilot._last, False, pilot.schedule)
    assert sum(step.rule == "test for convergence" for step in run) == 4
