"""A stream in use: closed loops, predictions, refusals, stepping and memory."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from streams import close

import factorgraph as fg
from factorgraph import schedules
from factorgraph.engine.interpreter import Interpreter
from factorgraph.nodes import Categorical, Normal

A, B = np.array([[1.0, 0.1], [0.0, 0.95]]), np.array([[0.0], [0.1]])
either_executor = pytest.mark.parametrize("compiled", [False, True])


@pytest.fixture(scope="module")
def cart():
    return new_cart()


def new_cart():
    g = fg.Graph()
    x, y = g.real("x", ["pos", "vel"], over="time"), g.real("y", ["pos", "vel"], over="time")
    u = g.input("u", 1, over="time")
    return g.add(
        Normal(x.first, [1.0, 0.0], cov=1.0),
        Normal(x, A @ x.prev + B @ u.prev, cov=0.01),
        Normal(y, x, cov=[0.1, 0.5]),
    )


def running(g, steps=6, **options):
    live = fg.stream(g, **options)
    for t in range(steps):
        live.update({"y": np.array([np.sin(t), 0.0]), "u": 0.1 * t})
    return live


@either_executor
def test_a_loop_closes_through_observe(cart, compiled):
    rng, live = np.random.default_rng(0), fg.stream(cart, compiled=compiled)
    readings, inputs, means = rng.normal(size=(12, 2)), [], []
    for reading in readings:
        means.append(np.asarray(live.update({"y": reading})["x"]))
        inputs.append(np.array([[-2.0, -1.0]]) @ means[-1])
        live.observe({"u": inputs[-1]})
    whole = fg.infer(cart, {"y": readings, "u": inputs}, schedules.Filter())
    close(means, whole["x"].mean)
    close(live.log_evidence, whole.log_evidence)
    close(live.beliefs[cart["u"].prev], inputs[-2])


@either_executor
def test_readings_may_arrive_in_parts(cart, compiled):
    parts, whole = running(cart, compiled=compiled), running(cart, compiled=compiled)
    parts.update({"y": [2.0, None]})
    found, expected = parts.observe({"y": [None, 3.0]}), whole.update({"y": [2.0, 3.0]})
    close(found["x"].cov, expected["x"].cov)
    close(found["x"].mean, expected["x"].mean)
    close(found.log_evidence, expected.log_evidence)


@pytest.mark.parametrize("lag", [0, 2])
def test_a_prediction_is_the_forecast_and_changes_nothing(cart, lag):
    live, untouched = running(cart, lag=lag), running(cart, lag=lag)
    past = {"y": np.c_[np.sin(np.arange(6)), np.zeros(6)], "u": 0.1 * np.arange(6)}
    future = {"u": [1.0, 2.0, 3.0]}
    found, expected = live.predict(3, future), fg.infer(cart, past).forecast(3, future)
    for name in "xy":
        xr.testing.assert_allclose(found[name].to_dataset(), expected[name].to_dataset())
    close(live.update({"y": [0, 1]})["x"], untouched.update({"y": [0, 1]})["x"])
    close(fg.stream(cart).predict(2, {"u": [10, 0]})["x"], [[1, 0], [1, 1]])


def test_a_prediction_holds_the_latest_input_if_there_is_one(cart):
    live, told = running(cart), running(cart)
    live.update({"y": [0, 1]})
    told.update({"y": [0, 1], "u": 0.5})
    close(live.predict(3)["x"], told.predict(3, {"u": [0.5] * 3})["x"])
    with pytest.raises(fg.DataError, match="input 'u' at time 6"):
        live.update()
    fresh = fg.stream(cart)
    fresh.update({"y": [0, 1]})
    with pytest.raises(fg.DataError, match="input 'u' at time 0"):
        fresh.predict(2)


@either_executor
@pytest.mark.parametrize(
    ("data", "words"),
    [
        ({"y": np.array([np.inf, 0.0])}, "At time 6.*infinite"),
        ({"y": np.zeros(2), "u": np.array([np.inf])}, "infinite"),
        ({"y": np.zeros(3)}, "shape"),
        ({"y": np.zeros(1)}, "shape"),
        ({"y": ["a", 1.0]}, "not a number"),
        ({"u": 1.0, "z": 1.0}, "no variable 'z'"),
        ({"y": np.array([1e200, 0.0])}, "time 6"),
        ({"y": xr.DataArray(np.zeros((4, 2)), dims=("time", "y"))}, "'time'"),
        ({"y": xr.DataArray(np.zeros((4, 2)), dims=("trial", "y"))}, "first update"),
        ([0.0, 1.0], "map variable names"),
    ],
)
def test_a_refused_reading_leaves_the_stream_as_it_was(cart, compiled, data, words):
    live, untouched = running(cart, compiled=compiled), running(cart, compiled=compiled)
    with pytest.raises(fg.FactorGraphError, match=words):
        live.update(data)
    with pytest.raises(fg.DataError, match="infinite"):
        live.observe({"u": np.array([np.inf])})
    for _ in range(3):
        found, expected = (each.update({"y": np.ones(2), "u": 1.0}) for each in (live, untouched))
        xr.testing.assert_identical(found.to_dataset(), expected.to_dataset())
    assert (live.time, live.log_evidence) == (8, untouched.log_evidence)


@either_executor
def test_a_forgotten_input_is_named_and_can_still_be_given(cart, compiled):
    live = running(cart, compiled=compiled)
    live.update({"y": np.zeros(2)})
    with pytest.raises(fg.DataError, match=r"'u' at time 6.*observe"):
        live.update({"y": np.zeros(2)})
    live.observe({"u": 0.0})
    assert live.update({"y": np.zeros(2)}).time == 7


@either_executor
def test_impossible_evidence_is_named_and_refused(compiled):
    g = fg.Graph()
    switch, lamp = (g.discrete(name, ["off", "on"], over="time") for name in ("switch", "lamp"))
    same = np.eye(2)
    g.add(
        Categorical(switch, fg.select(same, switch.prev)),
        Categorical(lamp, fg.select(same, switch)),
    )
    live = fg.stream(g, compiled=compiled)
    for _ in range(4):
        live.update({"lamp": "on"})
    with pytest.raises(fg.ImpossibleEvidenceError, match=r"time 4.*lamp = 'off'"):
        live.update({"lamp": "off"})
    with pytest.raises(fg.UnknownNameError, match="dim"):
        live.update({"lamp": "dim"})
    assert live.update({"lamp": None})["switch"].probs.sel(switch="on") == 1


@either_executor
def test_readings_as_users_have_them(cart, compiled):
    expected = running(cart, compiled=compiled).update({"y": np.array([1.0, 2.0])})["x"]
    for reading in (
        [1, 2],
        (1.0, 2.0),
        np.array([1, 2], np.float32),
        np.array([1.0, 0.0, 2.0])[::2],
        pd.Series({"vel": 2.0, "pos": 1.0}),
        pd.Series({"pos": 1.0, "vel": 2.0}),
        xr.DataArray([1.0, 2.0], {"y": ["pos", "vel"]}),
        {"vel": 2.0, "pos": 1.0},
        xr.DataArray([2.0, 1.0], {"y": ["vel", "pos"]}),
    ):
        close(running(cart, compiled=compiled).update({"y": reading})["x"], expected)
    blank, absent = (running(cart, compiled=compiled).update(x) for x in ({"y": None}, None))
    assert (blank["x"].values == absent["x"].values).all()


def test_quick_beliefs_are_ordinary_and_independent(cart):
    live = running(cart, compiled=True)
    slow, quick = live.beliefs["x"], live.beliefs["x"]
    assert type(slow) is not type(quick)
    for part in ("mean", "cov", "var"):
        xr.testing.assert_identical(getattr(quick, part), getattr(slow, part))
    xr.testing.assert_identical(pickle.loads(pickle.dumps(quick)).cov, slow.cov)
    before, edited = slow.mean.copy(), quick.mean
    edited.attrs["unit"], edited.coords["x"] = "m", ["a", "b"]
    later = live.update({"y": [5.0, 5.0], "u": 0.0})["x"].mean
    xr.testing.assert_identical(quick.mean, before)
    assert (later.attrs, list(later.x.values)) == ({}, ["pos", "vel"])
    later[:] = np.nan
    assert np.isfinite(live.update()["x"]).all()


@either_executor
def test_a_stream_can_be_rewound(cart, compiled):
    live = running(cart, compiled=compiled)
    mark, data = live.beliefs, {"y": [1.0, 2.0], "u": 0.0}
    expected, *_ = [live.update(data)["x"] for _ in range(9)]
    live.rewind(mark)
    close(pickle.loads(pickle.dumps(live)).update(data)["x"], expected)
    close(live.update(data)["x"], expected)
    with pytest.raises(fg.ScheduleError, match="this stream"):
        live.rewind(running(cart).beliefs)


def test_an_update_can_be_sent_a_message_at_a_time(cart):
    live, other = running(cart, lag=1), running(cart, lag=1)
    binding, problem = live.stage({"y": [1.0, 2.0]})
    workspace = binding.load(problem)
    Interpreter(binding.program, workspace).run()
    assert live.time == 5
    close(binding.result(problem, workspace)["x"], other.update({"y": [1.0, 2.0]})["x"])
    close(live.observe({"u": 1.0})["x"].cov, other.observe({"u": 1.0})["x"].cov)
    with pytest.raises(fg.ScheduleError, match="moved on"):
        binding.result(problem, workspace)


def test_a_stream_starts_without_compiling_and_then_stays_flat():
    live, data = running(new_cart()), {"y": np.ones(2), "u": np.ones(1)}
    assert live.beliefs.stepper.call is None
    for _ in range(50):
        live.update(data)
    assert live.beliefs.stepper.call is not None
    tracemalloc.start()
    for _ in range(20_000):
        live.update(data)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 20_000


def test_what_cannot_stream_is_refused_at_once(cart):
    single = fg.Graph()
    single.add(Normal(single.real("x"), 0.0, cov=1.0))
    with pytest.raises(fg.GraphError, match="over time"):
        fg.stream(single)
    with pytest.raises(fg.GraphError, match=r"x\.last"):
        fg.stream(cart.copy().add(Normal(cart["x"].last, 0.0, cov=1.0)))
    with pytest.raises(fg.ScheduleError, match="whole number"):
        fg.stream(cart, lag=-1)
    with pytest.raises(fg.TooLargeError, match="shorter lag"):
        fg.stream(cart, lag=10**12).update()
    with pytest.raises(fg.DataError, match="update"):
        fg.stream(cart).observe({"u": 0.0})


def test_beliefs_and_predictions_pickle(cart):
    live = running(cart, 4, lag=1, compiled=False)
    for result in (live.beliefs, live.beliefs.window, live.predict(2)):
        twin = pickle.loads(pickle.dumps(result))
        xr.testing.assert_allclose(twin.to_dataset(), result.to_dataset(), rtol=1e-12)
        assert twin.log_evidence == pytest.approx(result.log_evidence)
