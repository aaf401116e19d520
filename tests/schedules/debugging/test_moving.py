"""Moving through a run, and reading it."""

import itertools

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from stepped import A, C, Q, R, cart, hmm, readings, smoother, switching

import factorgraph as fg
from factorgraph import schedules
from factorgraph.engine.runner import Runner
from factorgraph.nodes import Categorical, Normal
from factorgraph.stepping import sites

CART = cart()


@given(st.lists(st.integers(-2, 3) | st.just(np.inf), max_size=4), st.booleans())
def test_the_nearest_address_is_the_one_that_a_full_listing_gives(bound, later):
    options, bound = [range(1, 2), range(-1, 2), range(2, 3)], tuple(bound)
    every = list(itertools.product(*options))
    after, before = [a for a in every if a > bound], [a for a in every if a <= bound]
    expected = min(after, default=None) if later else max(before, default=None)
    assert sites._nearest(options, bound, later) == expected


def test_a_step_shows_its_rule_inputs_and_result():
    y = readings(5)
    run = fg.start(CART, {"y": y})
    before = run.until(edge="forward", time=2).message
    step = run.step()
    assert (step.rule, step.position, step.function.__name__) == ("predict", {"time": 3}, "forward")
    assert list(step.message["x"].values) == ["pos", "vel"]
    assert_allclose(step.message["cov"], A @ before["cov"].values @ A.T + Q * np.eye(2))
    assert_allclose(step.inputs["forward(x) @ time=2"]["mean"], before["mean"])
    assert "x: pos, vel" in repr(step)
    assert "> " in repr(run)


def test_until_stops_at_each_visit_and_back_returns_to_one():
    run = fg.start(CART, {"y": readings(9)})
    first, second = run.until(time=4), run.until(time=4)
    assert first.position == second.position == {"time": 4}
    assert first.number < second.number
    with pytest.raises(fg.ScheduleError, match="time=4"):
        run.until(time=4)
    assert run.last.number == second.number
    assert run.back(time=4).number == first.number
    assert run.back(time=0).number == 1
    assert run.until(time=-1).position == {"time": 8}


def test_slices_and_sweeps_go_both_ways():
    run = fg.start(CART, {"y": readings(9)})
    assert [run.step("slice").position["time"] for _ in range(3)] == [0, 1, 2]
    assert run.back("slice").title == "x -> x at the next step: pass forward (forward, time 1)"
    assert run.step("sweep").title == "x -> x at the next step: pass forward (forward, time 8)"
    assert run.step("sweep").position == {"time": 0}
    assert run.done
    assert run.step() is None
    assert run.back("sweep").title == "x -> x at the next step: pass forward (forward, time 8)"
    assert run.back("sweep") is None


def test_labels_name_positions_and_label_messages():
    days = pd.date_range("2020-01-01", periods=6)
    run = fg.start(CART, {"y": pd.Series(readings(6), days)})
    assert run.until(time="2020-01-04").message["time"] == days[3]


def test_a_long_run_leaps_and_comes_back():
    y = readings(200_000)
    run = fg.start(CART, {"y": y})
    filtered = fg.infer(CART, {"y": y[:146_201]}, schedules.Filter())["x"]
    run.until(time=146_200)
    assert_allclose(run.back().message["mean"], filtered.mean[-2])
    assert_allclose(
        run.back(time=100_000).inputs["forward(x) @ time=99999"]["mean"], filtered.mean[99_999]
    )
    assert len(run._cursor._log) < 200
    run.until(time=100_300)  # a short move through a long loop takes the same kernel
    assert_allclose(run.back().message["mean"], filtered.mean[100_299])
    assert len(run._cursor._log) < 200


@pytest.mark.parametrize("prior", [True, False])
def test_a_backward_message_reads_as_the_likelihood_of_later_data(prior):
    y = readings(7)
    run = fg.start(cart(prior), {"y": y})
    run.finish()
    for t in (0, 3, 5):
        count = 6 - t
        powers = [np.linalg.matrix_power(A, k) for k in range(count + 1)]
        H = np.vstack([C @ power for power in powers[1:]])
        noise = [[C @ powers[i - j] * (j <= i) for j in range(count)] for i in range(count)]
        S = Q * np.block(noise) @ np.block(noise).T + R * np.eye(count)
        found = run.message("backward", time=t)
        assert found["time"] == t
        assert_allclose(found["precision"], H.T @ np.linalg.solve(S, H), atol=1e-9)
        assert_allclose(found["information"], H.T @ np.linalg.solve(S, y[t + 1 :]), atol=1e-9)


def test_a_discrete_backward_message_is_beta():
    y = readings(4)
    run = fg.start(hmm(), {"y": y})
    beta = np.array([[0.9, 0.1], [0.2, 0.8]]) @ np.exp(-0.5 * (y[3] - np.array([-1, 1])) ** 2)
    run.step("sweep")
    assert_allclose(
        run.until(lambda s: s.rule == "pass backward").message["likelihood"], beta / beta.max()
    )


def test_an_exact_later_reading_pins_the_likelihood():
    g = fg.Graph()
    x, y = g.real("x", 1, over="time"), g.real("y", 1, over="time")
    g.add(Normal(x.first, 0.0, cov=1.0), Normal(x, 2 * x.prev, cov=0.0), Normal(y, x, cov=0.0))
    run = fg.start(g, {"y": [np.nan, 3.0]})
    run.finish()
    found = run.message("backward", time=0)
    assert found["pinned"] > 0
    assert_allclose(found["peak"], [1.5])


def test_any_edge_can_be_read_once_it_has_a_message():
    y = readings(8)
    steps = list(fg.start(CART, {"y": y}))
    run = fg.start(CART, {"y": y}, schedules.Filter())
    with pytest.raises(fg.ScheduleError, match="No message has been sent on forward"):
        run.message("forward")
    run.until(time=6)
    for edge, t in [("forward", 0), ("forward", 2), ("update(x)", 4)]:
        step = next(s for s in steps if s.edge.startswith(edge) and s.position["time"] == t)
        xr.testing.assert_allclose(run.message(edge, time=t), step.message)
    assert run.message("forward")["time"] == 5
    assert run.message("data y", time=7)["value"] == y[7]
    with pytest.raises(fg.ScheduleError, match="time=7"):
        run.message("result(x)", time=7)
    with pytest.raises(fg.UnknownNameError, match="Did you mean 'forward"):
        run.message("forwards(x)")


@pytest.mark.parametrize("schedule", [schedules.Filter(), schedules.ForwardBackward()])
def test_the_current_belief_is_filtered_until_the_backward_pass_arrives(schedule):
    y = readings(8)
    run = fg.start(CART, {"y": y}, schedule)
    last = run.until(time=4)
    assert_allclose(run.belief("x").mean, smoother(y[:5])[0][4])
    assert_allclose(run.belief("x", time=1).cov, smoother(y[:2])[1][1])
    assert run.last.sent is last.sent
    with pytest.raises(fg.ScheduleError, match="time 6"):
        run.belief("x", time=6)
    if isinstance(schedule, schedules.ForwardBackward):
        run.until(time=4)
        assert_allclose(run.belief("x").mean, smoother(y)[0][4])
        assert_allclose(run.belief("x", time=6).mean, smoother(y)[0][6])
        assert_allclose(run.belief("x", time=2).mean, smoother(y[:3])[0][2])
        assert_allclose(run.finish()["x"], smoother(y)[0])


def test_the_current_belief_about_a_constant_and_a_mode():
    g = fg.Graph()
    b, y = g.real("b"), g.real("y", 1, over="time")
    run = fg.start(g.add(Normal(b, 0.0, cov=1.0), Normal(y, b, cov=1.0)), {"y": np.ones(8)})
    run.until(time=3)
    assert_allclose(run.belief("b").mean, [0.8])
    run = fg.start(switching(), {"y": readings(8)})
    run.until(time=5)
    filtered = fg.infer(switching(), {"y": readings(8)}, schedules.Filter())
    assert_allclose(run.belief("s").probs, filtered["s"].probs[5])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("graph", [cart, hmm])
def test_a_surprising_reading_stops_the_run_once(graph, compiled):
    y = 0.3 * readings(40)
    y[23] = 7.0
    run = fg.start(graph(), {"y": y}, compiled=compiled)
    assert run.until(schedules.Surprising(5)).position == {"time": 23}
    if not compiled:
        assert run.until(schedules.Surprising(5)) is None
        assert run.done


def test_an_improbable_discrete_reading_is_surprising():
    g = fg.Graph()
    s = g.discrete("s", 2, over="time")
    g.add(Categorical(s, [1 - 1e-6, 1e-6]))
    run = fg.start(g, {"s": [0, 0, 0, 1, 0]})
    assert run.until(schedules.Surprising()).position == {"time": 3}


def test_an_improper_message_is_found_only_under_a_flat_prior():
    assert fg.start(CART, {"y": readings(4)}).until(schedules.Improper()) is None
    step = fg.start(cart(prior=False), {"y": readings(4)}).until(schedules.Improper())
    assert step.position == {"time": 0}
    assert "free" in step.message


def test_a_costly_collapse_is_where_the_posterior_reports_one():
    y = np.r_[np.zeros(9), 2.5, np.full(5, 1.0)]
    lost = fg.infer(switching(), {"y": y}).collapse["merged"]
    step = fg.start(switching(), {"y": y}).until(schedules.CostlyCollapse(0.99 * float(lost.max())))
    assert step.position == {"time": int(lost.argmax("time"))}
    mean = (step.before["probs"] * step.before["mean"]).sum("s.prev") / step.before["probs"].sum(
        "s.prev"
    )
    assert_allclose(step.message["mean"], mean)


def test_a_trace_holds_every_message():
    data = {"y": readings(6)}
    steps = list(fg.start(switching(), data))
    trace = fg.start(switching(), data).trace()
    assert list(trace["edge"].values) == [step.edge for step in steps]
    assert list(trace["rule"].values) == [step.rule for step in steps]
    forward = fg.start(switching(), data).trace("forward").swap_dims(step="time")
    filtered = fg.infer(switching(), data, schedules.Filter())
    assert_allclose(forward["probs"].transpose("time", "s"), filtered["s"].probs)
    assert fg.start(switching(), data).trace(limit=4).sizes["step"] == 4


@pytest.mark.parametrize(
    ("move", "complaint"),
    [
        (lambda run: run.until(time=99), "below 5"),
        (lambda run: run.until(tme=1), "Did you mean 'time'"),
        (lambda run: run.until(), "Give until"),
        (lambda run: run.until("forward"), "edge="),
        (lambda run: run.step("slices"), "Did you mean 'slice'"),
        (lambda run: run.back(time=3), "has not been"),
        (lambda run: run.replace(mean=0), "No message"),
        (lambda run: run.until(schedules.Surprising(-1)), "not negative"),
    ],
)
def test_a_bad_move_is_refused_and_leaves_the_run_where_it_was(move, complaint):
    run = fg.start(CART, {"y": readings(5)})
    with pytest.raises(fg.FactorGraphError, match=complaint):
        move(run)
    assert run.last is None


def test_an_interrupted_leap_leaves_the_run_where_it_was(monkeypatch):
    def interrupted(runner, workspace, compiled):
        for edge in runner.program.written & workspace.arrays.keys():
            for array in workspace.arrays[edge]:
                array[...] = 0
        raise KeyboardInterrupt

    y = readings(2000)
    run = fg.start(CART, {"y": y})
    run.until(time=3)
    monkeypatch.setattr(Runner, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run.until(time=1900)
    assert run.position == {"time": 3}
    assert_allclose(run.belief("x").mean, smoother(y[:4])[0][3])


def test_the_current_belief_about_a_gap_or_a_plate_is_that_of_a_shorter_series():
    g = fg.Graph()
    x, bias = g.real("x", 1, over="time"), g.real("bias", 1, over="sensor")
    y = g.real("y", 1, over=("time", "sensor"))
    g.add(Normal(x.first, 0.0, cov=1.0), Normal(x, x.prev, cov=0.3), Normal(bias, 0.0, cov=1.0))
    g.add(Normal(y, x + bias, cov=0.2))
    data = readings(8).reshape(4, 2)
    data[2, 1] = np.nan
    run, shorter = fg.start(g, {"y": data}, compiled=False), fg.infer(g, {"y": data[:3]})
    run.until(edge="forward", time=2)
    assert_allclose(run.belief("bias").mean, shorter["bias"].mean)
    assert_allclose(run.belief("bias", sensor=1).cov, shorter["bias"].cov[1])
    assert_allclose(run.belief("y").mean, shorter["y"].mean[2])
    whole = run.finish()
    assert_allclose(run.belief("y", time=2).mean, whole["y"].mean[2])


def test_a_trace_of_a_rules_second_edge_holds_that_edge():
    data = {"y": readings(4)}
    trace = fg.start(cart(), data).trace("log evidence")
    assert_allclose(trace["log_evidence"], fg.infer(cart(), data).log_evidence_by_step)


def test_messages_share_no_labels_or_values():
    run = fg.start(CART, {"y": readings(3)})
    steps = [run.step() for _ in range(12)]
    shown = [x for step in steps for x in (*step.inputs.values(), *step.outputs.values())]
    for number, message in enumerate(shown):
        for variable in message.variables.values():
            assert not variable.attrs
            variable.attrs["seen"] = number
    indexes = [index for message in shown for index in message.indexes.values()]
    assert indexes and len(set(map(id, indexes))) == len(indexes)
