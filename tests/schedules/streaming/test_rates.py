"""Sensors on different clocks, time stamps in a stream, and readings that come late."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import factorgraph as fg
from factorgraph.nodes import SDE, Normal


def walk(step=None, continuous=True):
    """A random walk that an input pushes, and two sensors of it."""
    g = fg.Graph(step=step)
    x, a, b = (g.real(name, over="time") for name in "xab")
    u = g.input("u", over="time")
    moves = SDE(x, u.prev, diffusion=0.5) if continuous else Normal(x, x.prev + u.prev, 0.5)
    return g.add(Normal(x.first, 0, 1), moves, Normal(a, x, 0.1), Normal(b, x, 0.3))


def process(times, pushes, a, b):
    """Return the walk's means and variances at some times, given readings by time."""
    times = np.asarray(times, float)
    mean = np.append(0, np.cumsum(np.diff(times) * np.asarray(pushes)[: len(times) - 1]))
    cov = 1 + 0.5 * np.minimum.outer(times, times) - 0.5 * times[0]
    at = [times.tolist().index(t) for t in (*a, *b)]
    K = cov[:, at] @ np.linalg.inv(cov[at][:, at] + np.diag([0.1] * len(a) + [0.3] * len(b)))
    return mean + K @ ([*a.values(), *b.values()] - mean[at]), np.diag(cov - K @ cov[at])


def agrees(belief, mean, var):
    assert_allclose(np.ravel(belief.mean), mean, atol=1e-10)
    assert_allclose(np.ravel(belief.var), var, atol=1e-10)


A, B, PUSH = {0.0: 0.2, 1.0: 0.9, 2.0: 1.1}, {0.4: 0.1, 2.0: 1.5, 2.7: 0.3}, {0.0: 1.0, 1.5: -1.0}
TIMES = [0.0, 0.4, 1.0, 1.5, 2.0, 2.7]


@pytest.mark.parametrize("dated", [False, True])
def test_series_on_different_clocks_are_merged_and_inputs_held(dated):
    data = {"a": pd.Series(A), "b": pd.Series(B), "u": pd.Series(PUSH)}
    for each, zone in zip(data.values(), ["UTC", "Asia/Tokyo", "UTC"] * dated, strict=False):
        each.index = pd.to_datetime(each.index, unit="s", utc=True).tz_convert(zone)
    post = fg.infer(walk(), data, compiled=False)
    agrees(post["x"], *process(TIMES, [1, 1, 1, -1, -1], A, B))


def test_the_components_of_a_variable_may_have_their_own_clocks_too():
    g = walk()
    g.add(Normal(g.real("both", ["a", "b"], over="time"), np.ones((2, 1)) @ g["x"], [0.1, 0.3]))
    data = {"both": {"b": pd.Series(B), "a": pd.Series(A)}, "u": pd.Series(PUSH)}
    agrees(fg.infer(g, data, compiled=False)["x"], *process(TIMES, [1, 1, 1, -1, -1], A, B))


def test_times_that_differ_by_round_off_are_one():
    a, b = pd.Series(0.0, 0.1 * np.arange(7)), pd.Series(0.0, 0.3 * np.arange(3))
    assert fg.infer(walk(), {"a": a, "b": b, "u": a}, compiled=False)["x"].mean.size == 7


def test_stated_times_serve_a_batch_in_chunks():
    pytest.importorskip("dask.array")
    a = xr.DataArray([[*A.values()]] * 2, dims=["run", "time"]).chunk(run=1)
    post = fg.infer(walk(), {"a": a, "u": np.ones(3), "time": [*A]}, compiled=False)
    assert_allclose(post["x"].mean[1, :, 0], process([*A], [1, 1], A, {})[0])


def test_an_input_is_not_held_backward():
    with pytest.raises(fg.DataError, match="'u' is missing"):
        fg.infer(walk(), {"a": pd.Series(A), "u": pd.Series({0.5: 1.0})})


def test_a_declared_step_merges_too():
    a, b = {0: 0.2, 2: 0.9, 4: 1.0}, {1: 0.1, 4: 1.5}
    for continuous, u in (False, np.ones(5)), (True, pd.Series({0: 1.0})):
        data = {"a": pd.Series(a), "b": pd.Series(b), "u": u}
        post = fg.infer(walk(1, continuous), data, compiled=False)
        agrees(post["x"], *process(range(5), np.ones(4), a, b))


def readings_at(t):
    return {name: each[t] for name, each in {"a": A, "b": B, "u": PUSH}.items() if t in each}


@pytest.mark.parametrize("compiled", [False, True])
def test_a_stream_follows_its_stamps_and_predicts_at_any_times(compiled):
    live = fg.stream(walk(), compiled=compiled)
    for t in TIMES:
        live.update(readings_at(t), time=t)
    mean, var = process([*TIMES, 3.0, 9.0], [1, 1, 1, -1, -1, -1, -1], A, B)
    agrees(live.beliefs["x"], mean[5], var[5])
    ahead = pickle.loads(pickle.dumps(live)).predict([3.0, 9.0])["x"]
    agrees(ahead, mean[6:], var[6:])
    assert list(ahead.mean.time) == [3.0, 9.0]


def test_dated_rows_carry_their_stamps_also_in_the_debugger():
    frame = pd.DataFrame(map(readings_at, TIMES), pd.to_datetime(TIMES, unit="s"))
    frame["u"], live = frame.u.ffill(), fg.stream(walk(), compiled=False)
    for i, (_, row) in enumerate(frame.iterrows()):
        fg.start(live, row).finish() if i % 2 else live.update(row)
    agrees(live.beliefs["x"], *(x[-1] for x in process(TIMES, frame.u, A, B)))


def test_a_stamp_that_is_absent_repeats_or_runs_backward_changes_nothing():
    live = fg.stream(walk(), compiled=False)
    with pytest.raises(fg.DataError, match="each update needs one"):
        live.update({"a": 1.0})
    before = live.update({"a": 1.0, "u": 0.0}, time=2.0)
    for time, message in [
        (None, "needs one"),
        (2.0, "no later"),
        (1.0, "no later"),
        (np.nan, "finite"),
    ]:
        with pytest.raises(fg.DataError, match=message):
            live.update({"a": 1.0}, time=time)
        assert live.beliefs is before


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.integers(1, 3))
def test_late_readings_count_as_if_they_had_come_in_order(seed, lag):
    rng, live = np.random.default_rng(seed), fg.stream(walk(), 2 * lag, compiled=lag == 1)
    times, a, b = [0.0], {0.0: 0.3}, {}
    live.update({"a": 0.3, "u": 1.0}, time=0.0)
    for kind in rng.integers(3, size=12):
        first, value = max(live.time - 2 * lag, 0), rng.normal()
        if kind == 0 or not live.time:
            a[t := times[-1] + rng.exponential()] = value
            live.update({"a": value}, time=t)
        elif kind == 1:
            b[t := times[step := int(rng.integers(first, live.time + 1))]] = value
            live.observe({"b": value}, time=step)
        else:
            b[t := rng.uniform(times[first], times[-1])] = value
            live.observe({"b": value}, time=t)
        times = sorted({*times, t})
        want = process(times, np.ones(len(times)), a, b)
        agrees(live.beliefs.window["x"], *(x[live.beliefs.time :] for x in want))
    whole = {
        "a": pd.Series(a),
        "b": pd.Series(b, dtype=float).sort_index(),
        "u": pd.Series({0.0: 1}),
    }
    assert_allclose(live.log_evidence, fg.infer(walk(), whole, compiled=False).log_evidence)


@pytest.mark.parametrize("step", [None, "1D"])
def test_a_late_reading_needs_no_sde_and_an_older_one_changes_nothing(step):
    live, days = fg.stream(walk(step, False), 2, compiled=False), pd.date_range("2024", periods=6)
    for t in range(5):
        before = live.update({"a": 0.1 * t, "u": 1.0}, time=days[t])
    for time, message in [
        (1, "too old"),
        (days[1], "too old"),
        (-1, "too old"),
        (5, "to come"),
        (days[5], "to come"),
    ]:
        with pytest.raises(fg.DataError, match=message):
            live.observe({"b": 9.0}, time=time)
    with pytest.raises(fg.DataError, match="infinite"):
        live.observe({"b": np.inf}, time=3)
    assert live.beliefs is before
    live.observe({"b": 2.0}, time=2)
    copy.copy(live).observe({"b": 7.0}, time=3)
    live.observe(pd.Series({"b": 3.0}, name=days[3]))
    want = process(range(6), np.ones(5), {t: 0.1 * t for t in range(5)}, {2: 2.0, 3: 3.0})
    agrees(live.update().window["x"], *(x[3:] for x in want))


def test_rewinding_takes_back_a_step_that_a_late_reading_opened():
    live = fg.stream(walk(), 2, compiled=False)
    live.update({"a": xr.DataArray([0.2, 0.2], dims="run"), "u": 1.0}, time=0.0)
    before = live.update({"a": 0.9}, time=1.0)
    live.observe({"b": 5.0}, time=0.5)
    live.rewind(before)
    mean, _ = process([0, 1, 2], [1, 1], A, {})
    assert_allclose(live.update({"a": 1.1}, time=2.0)["x"].mean, mean[0])


def test_a_schedule_that_cannot_go_back_says_so():
    live = fg.stream(walk(None, False), 2, fg.schedules.Particles(5, seed=0), compiled=False)
    before = [live.update({"a": 0.0, "u": 0.0}) for _ in range(2)][-1]
    with pytest.raises(fg.ScheduleError, match="no late readings"):
        live.observe({"b": 1.0}, time=0)
    assert live.beliefs is before
