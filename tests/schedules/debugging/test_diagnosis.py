"""A diagnosis finds what was planted, and a stream's influence is that of leaving readings out."""

import copy

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from stepped import C, R, cart, hmm, readings, smoother, switching

import factorgraph as fg
from factorgraph import schedules
from factorgraph.nodes import Categorical, Normal, Table


def planted(length, **outliers):
    y = 0.3 * readings(length)
    for at, value in outliers.items():
        y[int(at[1:])] = value
    return y


@pytest.mark.parametrize("compiled", [False, True])
def test_the_worst_reading_comes_first_with_its_own_innovation(compiled):
    y, days = planted(30, t7=-6.0, t29=25.0), pd.date_range("2020-01-01", periods=30, name="day")
    run = fg.start(cart(), {"y": pd.Series(y, days)}, compiled=compiled)
    run.finish()
    found = run.diagnose()
    assert [each.position["time"] for each in found[:2]] == [29, 7]
    mean, cov = (x[-1] for x in smoother([*y[:7], np.nan]))
    assert_allclose(found[1].score, abs(y[7] - mean[0]) / np.sqrt((C @ cov @ C.T).item() + R))
    assert "2020-01-08" in found[1].text
    assert ", y is " in found[1].text
    assert found.scores["surprising"].idxmax() == days[29]
    assert run.done
    assert run.goto(found[1]).title == found[1].title == run.last.title
    assert run.goto(found[0]).position == {"time": 29}
    assert len(run.diagnose(most=1)) == 1


def test_a_sound_run_has_no_findings_and_a_replacement_counts():
    assert not fg.start(cart(prior=False), {"y": planted(8)}).diagnose()
    run = fg.start(cart(), {"y": planted(8, t4=9.0)})
    assert run.diagnose()[0].position == {"time": 4}
    run.until(edge="Normal(y | x)", time=4)
    run.replace(cov=1e4)
    assert repr(run.diagnose()) == "No flat directions or surprising readings."
    with pytest.raises(fg.ScheduleError, match="this run"):
        run.goto(fg.start(hmm(), {"y": planted(2)}).step())


def test_collapses_are_ranked_by_what_each_step_says_it_lost():
    arguments = switching(), {"y": [0.0, 0.2, 3.0, 2.8, 0.0, 3.1]}, schedules.Filter("gpb1")
    lost = fg.start(*arguments).trace("collapsed")["merged"].values
    found = fg.start(*arguments).diagnose().collapses
    assert_allclose([each.score for each in found], sorted(lost[lost > 0.01], reverse=True))


@pytest.mark.parametrize("how", [None, "JunctionTree", "SumProduct", "Loopy"])
def test_a_direction_that_nothing_pins_down_is_found(how):
    g = fg.Graph()
    x, y = g.real("x", ["seen", "unseen"], over="time"), g.real("y", 1, over="time")
    g.add(Normal(x, x.prev, cov=1.0), Normal(y, x["seen"], cov=1.0))
    schedule = how and getattr(schedules, how)()
    first = fg.start(g, {"y": planted(3)}, schedule, compiled=False).diagnose()[0]
    assert first.kind == "flat"
    assert "Nothing pins down x" in first.text
    assert how in ("SumProduct", "Loopy") or "unseen" in first.text


def test_only_the_edges_of_the_frustrated_loop_are_unsettled():
    g = fg.Graph()
    a, b, c, d, e = (g.discrete(name, 2) for name in "abcde")
    g.add(*(Table(pair, [[1e-3, 1], [1, 1e-3]]) for pair in ([a, b], [b, c], [c, a])))
    g.add(Table(a, [1, 3]), Table([d, e], [[2, 1], [1, 3]]))
    run = fg.start(g, schedule=schedules.Loopy(12, damping=0), compiled=False)
    found = run.diagnose()
    with pytest.warns(fg.ConvergenceWarning):
        post = run.finish()
    assert {each.step.sender for each in found} <= {"Table(a, b)", "Table(b, c)", "Table(c, a)"}
    assert found[0].score == post.residual == found.scores["unsettled"][-1]
    assert run.goto(found[0]).position["iteration"] == 11
    assert not fg.start(g, schedule=schedules.Loopy(tol=0.05), compiled=False).diagnose()


@pytest.mark.parametrize(
    "schedule",
    [schedules.Filter(), schedules.SumProduct(), schedules.JunctionTree(), schedules.Loopy(9, 0)],
)
def test_an_improbable_state_is_found_in_its_member_of_a_batch(schedule):
    g = fg.Graph()
    s, o = g.discrete("s", 2, over="time"), g.discrete("o", 3, over="time")
    g.add(Categorical(s.first, [0.5, 0.5]), Categorical(s, fg.select([[0.7, 0.3]] * 2, s.prev)))
    g.add(Categorical(o, fg.select([[0.6, 0.3999, 1e-4], [0.3999, 0.6, 1e-4]], s)))
    seen = xr.DataArray([[0, 1, 0], [1, 2, 0]], dims=["run", "time"])
    (finding,) = fg.start(g, {"o": seen}, schedule).diagnose()
    assert_allclose(finding.score, np.sqrt(-2 * np.log(1e-4)))
    assert "run 1" in finding.title
    assert "0.0001" in finding.text


@pytest.mark.parametrize("schedule", [schedules.SumProduct(), schedules.JunctionTree()])
def test_on_a_tree_a_reading_is_held_against_all_the_others(schedule):
    y = planted(7, t3=8.0)
    finding = fg.start(cart(), {"y": y}, schedule).diagnose()[0]
    mean, cov = (x[3] for x in smoother(np.where(np.arange(7) == 3, np.nan, y)))
    assert_allclose(finding.score, abs(y[3] - mean[0]) / np.sqrt(cov[0, 0] + R))
    assert finding.text.startswith(("y.at(time=3) is", "At time 3, y is"))


def fed(graph, y, lag, **options):
    live = fg.stream(graph, lag=lag, **options)
    for reading in y:
        live.update({"y": reading})
    return live


def moved(y, left_out, about):
    (mean, cov), (other, wider) = (
        smoother(y),
        smoother(np.where(np.arange(len(y)) == left_out, np.nan, y)),
    )
    sds = np.sqrt([np.diag(cov[about]), np.diag(wider[about])])
    return (np.maximum(abs(mean - other)[about], np.ptp(sds, axis=0)) / sds.max(0)).max()


@pytest.mark.parametrize(("length", "lag"), [(12, 3), (12, 0), (2, 3)])
def test_a_streams_influence_is_that_of_leaving_out_each_reading_within_its_lag(length, lag):
    y = planted(length)
    y[-1] = 6.0
    live, first = fed(cart(), y, lag, compiled=False), max(length - 1 - lag, 0)
    twin = copy.copy(live)
    for options, about in (({}, first), ({"time": length - 1}, length - 1)):
        found = live.influence("x", **options)
        assert sorted(found["time"].values) == list(range(first, length))
        assert_allclose(found, [moved(y, t, about) for t in found["time"].values])
    assert_allclose(live.update({"y": 1.0})["x"], twin.update({"y": 1.0})["x"])
    with pytest.raises(fg.DataError, match="lag"):
        live.influence("x", time=99)


def test_a_staged_update_has_an_influence_and_a_diagnosis_and_stays_staged():
    y = planted(10, t9=9.0)
    y[8] = np.nan
    live = fed(cart(), y[:-1], 2, compiled=False)
    run = fg.start(live, {"y": y[-1]})
    assert run.diagnose()[0].position == {"time": 9}
    run.until(edge="forward", time=9)
    assert_allclose(run.influence(), [moved(y, 9, 9), moved(y, 7, 9)])
    assert_allclose(run.influence("x")[0], moved(y, 9, 7))
    assert live.time == 8


@pytest.mark.parametrize(
    ("graph", "schedule"), [(hmm, None), (switching, None), (switching, schedules.Particles(64, 0))]
)
def test_other_streams_blame_their_outlier(graph, schedule):
    live = fed(graph(), [-1, -1, -1, -1, 5.0], 1, schedule=schedule, compiled=False)
    assert live.influence("s", time=4)["time"][0] == 4
