"""Simulated loops against loops written by hand."""

import numpy as np
import pytest

import factorgraph as fg
from factorgraph import plots
from factorgraph.nodes import Categorical, Constraint, Cost, Normal

A, B = np.array([[1.0, 0.1], [0.0, 1.0]]), np.array([[0.0], [0.1]])


def cart(noise=1e-3, lead=False):
    g = fg.Graph()
    s, x = g.discrete("s", ["grip", "slip"], "time"), g.real("x", ["pos", "vel"], "time")
    u, y = g.input("u", 1, "time"), g.real("y", 1, "time")
    return g.add(
        Categorical(s.first, [1.0, 0.0]),
        Categorical(s, fg.select([[0.95, 0.05], [0.2, 0.8]], s.prev)),
        Normal(x.first, 0.0, cov=1.0),
        Normal(x, A @ x.prev + fg.select([B, B / 2], s) @ (u if lead else u.prev), cov=noise),
        Normal(y, x["pos"] + 0.1 * u, cov=noise),
        Cost(x - [1.0, 0.0]),
        Cost(u, 0.1),
    )


@pytest.mark.parametrize("lead", [False, True])
def test_a_graph_moves_as_its_factors_say(lead):
    pilot = fg.Controller(cart(lead=lead), "u", 8, compiled=False)
    modes = ["grip", "grip", "slip"]
    run = fg.simulate(pilot, cart(0.0, lead), 5, [0.2, 0.0], data={"s": modes})
    assert pilot.time == 0 and list(run.s.values) == [*modes, "slip", "slip"]
    x, held = np.array([0.2, 0.0]), np.zeros(1)
    for t in range(5):
        push = pilot.act(x[0] + 0.1 * held)
        now = held if lead else push
        np.testing.assert_allclose([*run.x[t], *run.u[t]], [*x, *now])
        np.testing.assert_allclose(run.y[t], x[0] + 0.1 * now)
        np.testing.assert_allclose(run.cost[t], ((x - [1, 0]) ** 2).sum() / 2 + 0.05 * now**2)
        np.testing.assert_allclose(run.s_probs[t], pilot.beliefs["s"].probs)
        x, held = A @ x + B @ push / (1 if t < 1 else 2), push


def test_a_function_is_stepped_and_drawn():
    g = cart()
    g.add(Constraint(g["x"]["vel"], upper=0.5))
    pilot = fg.Controller(g, "u", 3, limits=0.01, compiled=False)
    run = fg.simulate(pilot, lambda x, u: A @ x + B @ u, 3, [0.0, 0.0], sensor=lambda x: x[0])
    np.testing.assert_allclose(run.x.sel(x_="vel"), [0, 0.001, 0.002], atol=1e-6)
    panels = {ax.get_ylabel(): ax for ax in plots.plot_loop(run, limits={"x": (None, 2.0)})}
    assert set(panels) == {"x", "y", "s", "u"}
    assert {line.get_ydata()[0] for line in panels["u"].lines[1:]} == {-0.01, 0.01}
    assert {line.get_ydata()[0] for line in panels["x"].lines[2:]} == {0.5, 2.0}


def test_a_plant_that_says_too_little_is_refused():
    pilot, flat = fg.Controller(cart(), "u", 3, compiled=False), cart()
    del flat.factors[2]
    with pytest.raises(fg.DataError, match="what x is at step 0"):
        fg.simulate(pilot, flat, 3)
    with pytest.raises(fg.DataError, match="needs start="):
        fg.simulate(pilot, lambda x, u: x, 3)
    with pytest.raises(fg.DataError, match="controller decides"):
        fg.simulate(pilot, cart(), 3, data={"u": np.zeros(3)})
