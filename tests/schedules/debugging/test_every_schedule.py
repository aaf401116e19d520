"""Stepping, rewinding and the compiled run agree, whatever the schedule."""

import copy

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from stepped import cart, hmm, readings, switching

import factorgraph as fg
from factorgraph import nodes, schedules
from factorgraph.engine import runner
from factorgraph.nodes import Categorical, Normal
from factorgraph.stepping import cursor


def mixture(over="point"):
    g = fg.Graph()
    z, y = g.discrete("z", 2, over), g.real("y", 1, over)
    w, cluster = g.random("w"), g.random("cluster", over="component")
    return g.add(
        nodes.Dirichlet(w, 1.0),
        nodes.NormalWishart(cluster, mean=0.0, precision=0.01, dof=3, scatter=1.0),
        Categorical(z, w),
        nodes.Regression(y, fg.select(cluster, z)),
    )


def ring():
    g = fg.Graph()
    v = g.discrete("v", 2, over="site")
    pairs = [v.at([0, 1, 2, 3, 4, 5]), v.at([1, 2, 3, 4, 5, 0])]
    return g.add(nodes.Table(pairs, [[2, 1], [1, 2]]), nodes.Table(v, [1, 1.5]))


def match():
    g = fg.Graph()
    skill, won = g.real("skill", 1, over="player"), g.discrete("won", 2, over="game")
    margin = skill.at(xr.DataArray([0, 1], dims="game")) - skill.at(
        xr.DataArray([1, 2], dims="game")
    )
    return g.add(Normal(skill, 0.0, cov=1.0), nodes.Probit(won, margin))


def regulator():
    g = switching()
    u = g.input("u", 1, over="time")
    g.factors[3] = Normal(
        g["x"], g["x"].prev + fg.select([1.0, 0.3], g["s"]) * u.prev, cov=0.1
    ).resolved()
    return g.add(nodes.Cost(g["x"]), nodes.Cost(u))


def gappy(length):
    return np.where(np.arange(length) % 4 == 1, np.nan, readings(length))


Y = {"y": readings(8)}
BATCH = xr.DataArray(readings(18).reshape(3, 6), dims=["run", "time"])
SEEN = {"v": [0, None, None, None, None, None]}
CASES = {
    "smoother": lambda: (cart(), Y),
    "filter": lambda: (cart(prior=False), {"y": gappy(8)}, schedules.Filter()),
    "batch in step": lambda: (cart(), {"y": BATCH}),
    "batch in turn": lambda: (hmm(), {"y": BATCH}),
    "collapse": lambda: (switching(), Y),
    "prune": lambda: (switching(), Y, schedules.Filter(schedules.Prune(2))),
    "exact": lambda: (switching(), {"y": readings(3)}, schedules.Exact()),
    "variational": lambda: (
        mixture(),
        {"y": readings(4)},
        schedules.Variational(iterations=4, tol=0.03),
    ),
    "flooding": lambda: (ring(), SEEN, schedules.Loopy(4, tol=0)),
    "residual": lambda: (ring(), SEEN, schedules.Loopy(2, tol=0, order="residual")),
    "expectation propagation": lambda: (match(), {"won": [1, 0]}, schedules.Loopy(9, 0, 1e-2)),
    "junction tree": lambda: (ring(), SEEN),
    "gaussian tree": lambda: (cart(), {"y": gappy(4)}, schedules.JunctionTree()),
    "mixed tree": lambda: (switching(), {"y": readings(2)}, schedules.JunctionTree()),
    "particles": lambda: (switching(), {"y": readings(5)}, schedules.Particles(16)),
    "particle smoother": lambda: (
        switching(),
        {"y": readings(3)},
        schedules.Particles(8, smooth=True),
    ),
    "gauss-newton": lambda: (cart(), {"y": gappy(4)}, schedules.GaussNewton()),
    "online": lambda: (mixture("time"), {"y": readings(4)}, schedules.Online()),
    "hypotheses": lambda: (mixture("time"), {"y": readings(4)}, schedules.Hypotheses()),
    "path integral plan": lambda: (
        regulator(),
        "u",
        3,
        {"x": 2.0, "s": "calm"},
        schedules.PathIntegral(),
    ),
    "plan": lambda: (regulator(), "u", 5),
    "iterated plan": lambda: (
        regulator(),
        "u",
        3,
        {"x": 2.0, "s": "calm"},
        schedules.Iterated(2, restarts=0),
    ),
}


#: These share their schedule, and so its compiled code's test, with another case.
VARIANTS = {
    "batch in turn",
    "batch in step",
    "prune",
    "exact",
    "residual",
    "junction tree",
    "mixed tree",
}


def same(one, other):
    assert (one.edge, one.position) == (other.edge, other.position)
    xr.testing.assert_allclose(one.message, other.message, rtol=1e-7, atol=1e-9)


def same_beliefs(one, other):
    if hasattr(one, "action"):
        return assert_allclose(one.action, other.action)
    for name in one:
        try:
            xr.testing.assert_allclose(one[name].to_dataset(), other[name].to_dataset(), atol=1e-9)
        except fg.ImproperError:
            assert_allclose(one[name].mean_where_proper, other[name].mean_where_proper, atol=1e-9)


@pytest.mark.parametrize("case", CASES)
def test_stepping_rewinding_and_leaping_agree_with_the_compiled_run(case, monkeypatch):
    arguments = CASES[case]()
    start, solve = (fg.start_plan, fg.plan) if "plan" in case else (fg.start, fg.infer)
    run = start(*arguments, compiled=False)
    steps = list(run)
    assert all(step.edge in repr(step) for step in {each.rule: each for each in steps}.values())
    assert run.done
    assert not any(step.bookkeeping for step in steps)
    addresses = [step.sent.address for step in steps]
    assert [run.back().sent.address for _ in steps[1:]] == addresses[-2::-1]
    assert run.back() is None
    same(run.step(), steps[0])
    result = run.finish()
    same_beliefs(result, solve(*arguments, compiled=case not in VARIANTS))

    # Leap over every loop, and run again for every step back. One case compiles its leaps, and
    # the others make them in NumPy.
    monkeypatch.setattr(cursor, "UNDO_SENDS", 2)
    monkeypatch.setattr(cursor, "MANY_SENDS", 0)
    monkeypatch.setattr(runner, "PATIENCE_SECONDS", np.inf)
    leaping = start(*arguments, compiled=True if case == "smoother" else None)
    goal = steps[2 * len(steps) // 3]
    at = addresses.index(leaping.until(edge=goal.edge, **goal.position).sent.address)
    same(leaping.last, steps[at])
    same(leaping.back(min(3, at)), steps[at - min(3, at)])
    same_beliefs(leaping.finish(), result)
    assert leaping.done


@pytest.mark.parametrize("case", CASES)
def test_each_step_has_a_title_of_its_own_that_names_its_ends(case):
    run = (fg.start_plan if "plan" in case else fg.start)(*CASES[case](), compiled=False)
    run.bookkeeping = True
    steps = list(run)
    assert len({step.title for step in steps}) == len(steps)
    for step in steps:
        assert step.sender
        assert step.receiver
        assert all(
            x in step.title for x in (step.sender, step.receiver, step.pass_name, step.where)
        )
        assert all(link.variable in run.problem.template.variables for link in step.links)


@pytest.mark.parametrize("case", ["variational", "gaussian tree", "plan"])
def test_other_schedules_give_a_page_and_a_trace(case):
    run = (fg.start_plan if "plan" in case else fg.start)(*CASES[case]())
    assert run.page(limit=3).text.count('"reads":') == 3
    assert run.trace(limit=3).sizes["step"] == 3


@pytest.mark.parametrize("lag", [0, 2])
def test_a_streams_update_can_be_stepped_and_rewound(lag):
    live = fg.stream(switching(), lag=lag)
    for y in readings(6):
        live.update({"y": y})
    twin = copy.copy(live)
    run = fg.start(live, {"y": 0.5})
    steps = list(run)
    assert max(step.position["time"] for step in steps) == 6
    assert all(step.edge in repr(step) for step in steps)
    same(run.back(len(steps) - 1), steps[0])
    assert live.time == 5
    assert_allclose(run.finish()["x"], twin.update({"y": 0.5})["x"])
    assert live.time == 6


def test_a_message_replaced_in_a_stream_stays_replaced():
    g = fg.Graph()
    x = g.real("x", 1, over="time")
    live = fg.stream(g.add(Normal(x.first, 0.0, cov=1.0), Normal(x, x.prev, cov=1.0)))
    live.update()
    run = fg.start(live)
    run.until(edge="forward")
    run.replace(mean=7.0)
    run.finish()
    assert_allclose(live.update()["x"], [7.0])


def test_a_rising_free_energy_is_found_only_once_a_message_is_spoilt():
    arguments = mixture(), {"y": readings(20)}, schedules.Variational(iterations=6, tol=0)
    assert fg.start(*arguments).until(schedules.RisingFreeEnergy()) is None
    run = fg.start(*arguments)
    run.until(edge="free energy", sweep=2)
    run.replace(free_energy=-1e3)
    assert run.until(schedules.RisingFreeEnergy()).position == {"sweep": 3}


def test_the_current_belief_of_sweeps_is_that_of_a_shorter_run():
    data = {"y": readings(20)}
    run = fg.start(mixture(), data, schedules.Variational(iterations=9, tol=0))
    for _ in range(3):
        last = run.step("sweep")
    assert (last.edge, last.position) == ("free energy", {"sweep": 2})
    shorter = fg.infer(mixture(), data, schedules.Variational(iterations=2, tol=0))
    assert_allclose(run.belief("z"), shorter["z"])
    assert run.step().position == {"sweep": 3}


def test_loopy_evidence_spreads_one_link_an_iteration():
    run = fg.start(ring(), SEEN, schedules.Loopy(damping=0))
    run.step("sweep")
    assert_allclose(run.belief("v", site=3).probs, run.belief("v", site=2).probs)
    assert run.belief("v", site=1).probs[0] > run.belief("v", site=2).probs[0]
    assert run.until(edge="settled", iteration=3).position == {"iteration": 3}
    assert list(np.flatnonzero(run.depends_on()["v"])) == [0]
    found = fg.compare(ring(), {"v": [None] * 6}, schedules.Loopy())
    assert 0 < found.gaps["v"].max() < 0.02


def test_a_plans_backward_message_is_the_cost_to_go_and_can_be_replaced():
    g = fg.Graph()
    x, u = g.real("x", 1, over="time"), g.input("u", 1, over="time")
    g.add(Normal(x, x.prev + u.prev, cov=1.0), nodes.Cost(x), nodes.Cost(u))
    run = fg.start_plan(g, u, 3)
    step = run.until(
        lambda step: "hessian" in step.message and step.position == {"time": 1}, edge="cost to go"
    )
    assert_allclose(step.message["hessian"], [[1.5]])
    run.replace(hessian=9.0)
    assert_allclose(run.finish().gain[0], [[-0.9]])
