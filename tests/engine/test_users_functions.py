"""A user's function means one thing: in either executor, in every driver, and on every call."""

import copy
import dataclasses
import importlib.util
import itertools
import pickle
import time
import types
import warnings
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import scipy.special
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import factorgraph as fg
from factorgraph import schedules
from factorgraph.engine import runner
from factorgraph.messages.gaussian import Gaussian
from factorgraph.nodes import Cost, Node, Nonlinear, Normal
from factorgraph.schedules.custom import Edge, Scan, Send, amended, rewrite


@pytest.fixture
def eager(monkeypatch):
    """Have the default compile even the shortest run."""
    monkeypatch.setattr(runner, "MANY_SENDS", 0)


@pytest.fixture(scope="module")
def fuzzer():
    path = Path(__file__).parents[2] / "benchmarks" / "fuzz_compiler.py"
    spec = importlib.util.spec_from_file_location("fuzz_compiler", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@settings(max_examples=20)
@given(seed=st.integers(0, 10**6))
def test_random_programs_follow_numpy(fuzzer, seed):
    case = fuzzer.generate(seed)
    assert set(fuzzer.outcomes(case)) <= set(fuzzer.FINE), case.source


def at_inputs(f, points, compiled=None):
    """Return f at each row of `points`, as a graph finds it."""
    g = fg.Graph()
    u, y = g.input("u", np.shape(points)[1], over="time"), g.real("y", 1, over="time")
    g.add(Nonlinear(y, f, u, cov=1.0))
    return np.ravel(fg.infer(g, {"u": points}, schedules.Filter(), compiled=compiled)["y"])


def through_a_slice(x):
    tail = x[1:]
    tail *= 3
    return x.sum()


def through_asarray(x):
    same = np.asarray(x)
    same[0] = 7
    return x[0] + x[1]


def on_separate_halves(x):
    position, speed = x[:1], x[1:]
    speed += 1
    position += speed
    return position[0] * speed[0]


def forgiving(x):
    try:
        return x[0] if x[0] > 2.9 else x[1]
    except TypeError:
        return x[1]


@pytest.mark.parametrize(
    ("f", "compiles"),
    [
        (through_a_slice, True),
        (through_asarray, True),
        (on_separate_halves, True),
        (forgiving, True),
        (lambda x: np.minimum(x[0], 2.9) if isinstance(x, np.ndarray) else x[0], True),
        (lambda x: x[0] if type(x) is np.ndarray else x[1], False),
        (lambda x: (100 * x[0]).astype(np.float16), False),
        (lambda x: np.sum([x[0] > 0, x[1] > 0]), True),
        (lambda x: np.argmax(np.sqrt(x)) + scipy.special.digamma(x[0] - 20), True),
    ],
)
def test_the_default_gives_what_the_plain_function_does(f, compiles, eager):
    points = np.random.default_rng(0).uniform(-3, 3, (100, 2))
    with np.errstate(invalid="ignore"):
        plain = [f(x.copy()) for x in points]
    with warnings.catch_warnings(record=True, action="always") as said:
        assert_allclose(at_inputs(f, points), plain, rtol=1e-10)
    assert [each.category for each in said] == [fg.PerformanceWarning] * (not compiles)


@pytest.mark.parametrize("compiled", [False, True])
def test_an_index_out_of_range_raises_however_late_it_comes(compiled):
    points = np.zeros((50, 1))
    points[37] = 4
    with pytest.raises(fg.GraphError, match=r"Nonlinear.*\[4\.\].*out of bounds"):
        at_inputs(lambda x: np.stack([x[0], -x[0]])[x[0].astype(int)], points, compiled)


@pytest.mark.filterwarnings("ignore::factorgraph.PerformanceWarning")
def test_randomness_and_hidden_state_are_not_frozen(eager):
    rng, count, state = np.random.default_rng(0), itertools.count(), [0]

    def later(x):
        state[0] += 1
        return x * (state[0] > 40)

    for f in (
        lambda x: x * (rng.random() < 0.9),
        lambda x: x * (np.random.random() < 0.9),  # noqa: NPY002
        lambda x: x * next(count),
        lambda x: x * time.perf_counter_ns(),
        later,
    ):
        assert np.ptp(at_inputs(f, np.ones((200, 1)))) > 0


def test_a_function_that_only_keeps_a_log_compiles_and_its_log_is_seen():
    seen, calls = [], 0

    def f(x):
        nonlocal calls
        calls += 1
        seen.append(x)
        return 2 * x

    assert_allclose(at_inputs(f, np.ones((5, 1)), False), 2)
    assert len(seen) == calls >= 5
    assert_allclose(at_inputs(f, np.ones((5, 1)), True), 2)


GAIN = 1.0


def by_cell(y, x):
    gain = 1.0

    def change(value):
        nonlocal gain
        gain = value

    return Nonlinear(y, lambda x: gain * x, x, cov=1.0), change


def scaled(x):
    return GAIN * x


def set_global(value):
    globals()["GAIN"] = value


def by_helper_and_global(y, x):
    return Nonlinear(y, lambda x: scaled(x), x, cov=1.0), set_global


def by_array(y, x):
    table = {"gains": [np.ones((1, 1))]}
    return Nonlinear(y, lambda x: table["gains"][0] @ x, x, cov=1.0), table["gains"][0].fill


@dataclasses.dataclass
class Sensor:
    gain: float = 1.0

    @property
    def slope(self):
        return self.gain

    def read(self, x):
        return self.slope * x


def by_method(y, x):
    sensor = Sensor()
    return Nonlinear(y, sensor.read, x, cov=1.0), lambda value: setattr(sensor, "gain", value)


def by_module(y, x):
    settings = types.ModuleType("settings")
    node = Nonlinear(y, lambda x: settings.gain * x, x, cov=1.0)
    return node, lambda value: setattr(settings, "gain", value)


class Scaled(Node):
    child, linear, gain = "y", True, 1.0

    def to_y(self, x):
        return self.gain * x, 1.0


def by_node(y, x):
    node = Scaled(y, x)
    return node, lambda value: setattr(node, "gain", value)


class Bare(fg.Factor):
    child, linear = "out", True

    def forward(self, x):
        return (
            x.times(GAIN * np.eye(1)) if isinstance(x, Gaussian) else GAIN * x
        ) + Gaussian.noise(np.eye(1))


class Derived(Bare):
    def forward(self, x):
        return super().forward(x)


def by_subclass(y, x):
    return Derived(out=1.0 * y, x=1.0 * x).substituted(lambda atom: atom), set_global


def sensed(way):
    """Return x ~ N(0, 1) and y ~ N(gain x, 1) at each step, and what sets the gain."""
    g = fg.Graph()
    x, y = g.real("x", 1, over="time"), g.real("y", 1, over="time")
    node, change = way(y, x)
    change(1.0)
    return g.add(Normal(x, 0.0, cov=1.0), node), change


def mean(gain, reading=1.0):
    return gain * reading / (1 + gain**2)


WAYS = [by_cell, by_helper_and_global, by_array, by_method, by_module, by_node, by_subclass]


@pytest.mark.parametrize("way", WAYS)
@settings(max_examples=2)
@given(gains=st.lists(st.floats(1.5, 9), min_size=2, max_size=2, unique=True))
def test_each_call_sees_the_function_as_it_is_and_no_later_change_reaches_it(way, gains):
    g, change = sensed(way)
    found = []
    for gain in gains:
        change(gain)
        compiled = way in (by_cell, by_node)
        post = fg.infer(g, {"y": [1.0] * 3}, compiled=compiled)
        found.append((gain, post, fg.stream(g, compiled=compiled)))
    change(-4.0)
    for gain, post, live in found:
        assert_allclose(post["x"], mean(gain))
        assert_allclose(live.update({"y": 1.0})["x"], mean(gain))
        if not post.problem.compiled:
            assert_allclose(post.forecast(1)["y"].cov, 1 + gain**2)
            assert_allclose(copy.copy(live).update({"y": 1.0})["x"], mean(gain))


def test_copies_of_a_graph_go_on_following_the_function(tmp_path):
    g, change = sensed(by_method)
    fg.infer(g, {"y": [1.0]})
    fg.save(g, tmp_path / "graph.nc")
    loaded = fg.load(tmp_path / "graph.nc", own=g.factors[1].function)
    graphs, pickled = [g.copy(), loaded, copy.copy(g)], pickle.dumps(fg.stream(g))
    change(3.0)
    for each in graphs:
        assert_allclose(fg.infer(each, {"y": [1.0]})["x"], mean(3.0))
    assert_allclose(pickle.loads(pickled).update({"y": 1.0})["x"], mean(1.0))


def test_what_the_function_does_not_read_costs_no_new_binding():
    sensor, g = Sensor(), fg.Graph()
    x, y = g.real("x", 1, over="time"), g.real("y", 1, over="time")
    g.add(Normal(x, 0.0, cov=1.0), Nonlinear(y, sensor.read, x, cov=1.0))
    sensor.post = fg.infer(g, {"y": [1.0]})
    assert fg.infer(g, {"y": [1.0]}).problem.template is sensor.post.problem.template


def test_a_controller_keeps_the_cost_that_it_was_opened_with():
    goal, g = np.ones(1), fg.Graph()
    x, u = g.real("x", 1, over="time"), g.input("u", 1, over="time")
    g.add(Normal(x, x.prev + u.prev, cov=1e-4), Cost(u))
    g.add(Cost([x], function=lambda x: 0.5 * ((x - goal) ** 2).sum()))
    how = schedules.Iterated(restarts=0)
    pilot = fg.Controller(g, u, 2, schedule=how, compiled=False)
    goal[:] = 5.0
    assert_allclose(fg.plan(g, u, 2, 0.0, how, compiled=False).action, 2.5, rtol=1e-4)
    assert_allclose(pilot.act(0.0), 0.5, rtol=1e-4)
    assert_allclose(copy.copy(pilot).act(0.0), 0.5, rtol=1e-4)


def test_written_and_edited_schedules_follow_their_functions_and_may_write_into_arguments():
    shift, g = 0.0, fg.Graph()
    x, y = g.real("x", 1, over="time"), g.real("y", 1, over="time")
    g.add(Normal(x, 0.0, cov=1.0), Normal(y, x, cov=1.0))

    def spoil(reading):
        reading += shift
        return reading

    def write(kit):
        held, moved = Edge("held"), Edge("moved")
        steps = [
            Send("hold", lambda y: y, [kit.data("y")], held),
            Send("spoil", spoil, [held], moved),
        ]
        add = Send("add", lambda a, b: (a + b, np.eye(1)), [held, moved], kit.belief("x"))
        return [Scan("time", [*steps, add])]

    def move(send):
        return amended(send, lambda x: x + shift) if send.source is g.factors[0] else None

    written = schedules.Written(write)
    edited = schedules.Edited(schedules.Filter(), lambda steps: rewrite(steps, move))
    for shift, compiled in [(1.0, True), (2.0, True), (3.0, False)]:
        assert_allclose(fg.infer(g, {"y": [1.0]}, written, compiled=compiled)["x"], 2 + shift)
        post = fg.infer(g, {"y": [1.0]}, edited, compiled=compiled)
        assert_allclose(post["x"], (1 + shift) / 2)
    shift = 9.0
    assert_allclose(post.forecast(1)["x"], 3.0)


class Root(Node):
    child = "y"

    def to_y(self, x):
        return np.log(x), 1.0


def leaky(kind, start):
    g = fg.Graph()
    x, y = g.real("x", 1, over="time"), g.real("y", 1, over="time")
    g.add(Normal(x.first, start, cov=1e-4), Normal(x, x.prev - 1.0, cov=fg.Parameter("Q", 1e-4)))
    z = g.real("z", 1, over="time")
    return g.add(
        Root(z, x) if kind == "Root" else Nonlinear(z, np.log, x, cov=1.0), Normal(y, z, 1e9)
    )


def streamed(g, data, schedule=None, **options):
    live = fg.stream(g, schedule=schedule, **options)
    try:
        for y in data["y"]:
            before = live.beliefs
            live.update({"y": y})
    finally:
        assert live.beliefs is before


DRIVERS = {
    "infer": fg.infer,
    "stream": streamed,
    "particles": lambda g, data, **how: fg.infer(g, data, schedules.Particles(20), **how),
    "sample": lambda g, data, **how: fg.sample(g, sizes={"time": 8}, seed=0, **how),
    "fit": fg.fit,
    "debugger": lambda g, data, **how: fg.start(g, data, **how).finish(),
}


@pytest.mark.parametrize(
    ("kind", "driver", "compiled"),
    [
        *itertools.product(["Nonlinear", "Root"], DRIVERS, [False]),
        *itertools.product(["Nonlinear"], ["infer", "stream"], [True]),
    ],
)
@settings(max_examples=2)
@given(start=st.integers(1, 5))
def test_a_result_that_is_not_finite_names_the_factor_and_the_point(kind, driver, compiled, start):
    with pytest.raises(fg.DataError, match=rf"{kind}\(z \| x\) returns .*nan.* at \(.*\[-0\."):
        DRIVERS[driver](leaky(kind, start + 0.5), {"y": [0.0] * 8}, compiled=compiled)


def test_a_density_that_is_nowhere_defined_is_not_taken_for_impossible_data():
    class Broken(Node):
        def log_density(self, y, x):
            return np.log(-1 - (y - x) ** 2)

    g, _ = sensed(lambda y, x: (Broken(y, x), float))
    with pytest.raises(fg.DataError, match=r"Broken\(y, x\) returns \[nan\] at \(y=\[1"):
        fg.infer(g, {"y": [1.0]}, compiled=False)


def test_a_stream_that_disagrees_once_compiled_calls_the_function_back():
    def way(y, x):
        return Nonlinear(y, lambda x: (2 if type(x) is np.ndarray else 3) * x, x, cov=1.0), float

    live = fg.stream(sensed(way)[0])
    with pytest.warns(fg.PerformanceWarning, match="its compiled form"):
        assert_allclose([live.update({"y": 1.0})["x"] for _ in range(40)], mean(2.0))


def test_a_plan_backs_away_from_where_a_cost_has_no_value_but_cannot_start_there():
    g = fg.Graph()
    x, u = g.real("x", 1, over="time"), g.input("u", 1, over="time")
    g.add(Normal(x, x.prev + u.prev, cov=0.0), Cost([x], function=lambda x: x[0] - np.log(x[0])))
    how = schedules.Iterated(restarts=0)
    assert_allclose(fg.plan(g, u, 2, 5.0, how, compiled=False).action, -4.0, atol=1e-2)
    with pytest.raises(fg.DataError, match=r"Cost\(x\) returns \[nan\] at \(\[-2\.\]\)"):
        fg.plan(g, u, 2, -2.0, how, compiled=False)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_tangent_may_be_taken_close_to_the_edge_of_a_domain(compiled):
    g = fg.Graph()
    x, y = g.real("x", 2, over="time"), g.real("y", 2, over="time")
    root = Nonlinear(y, lambda x: [np.sqrt(x[0]), x[1]], x, cov=0.0, method="linearise")
    g.add(Normal(x, [1e-8, 1.0], cov=[1e-20, 1.0]), root)
    cov = fg.infer(g, sizes={"time": 1}, compiled=compiled)["y"].cov[0]
    assert_allclose(np.diag(cov), [1e-20 / 4e-8, 1.0], rtol=1e-6)


def test_chunks_that_are_computed_later_or_elsewhere_see_the_function_of_their_call():
    g, change = sensed(by_helper_and_global)
    change(2.0)
    readings = xr.DataArray(np.ones((2, 1)), dims=("run", "time")).chunk(run=1)
    means = fg.infer(g, {"y": readings}, compiled=False)["x"].mean
    change(5.0)
    assert_allclose(means, mean(2.0))
    assert_allclose(cloudpickle.loads(cloudpickle.dumps(means)), mean(2.0))


def test_propagation_may_try_a_function_on_a_cavity_that_is_still_flat():
    g = fg.Graph()
    a, b, c = (g.real(name) for name in "abc")
    g.add(Nonlinear(c, np.log, b, cov=1e-4), Normal(b, a, cov=1e-4), Normal(a, 10.0, cov=1e-4))
    post = fg.infer(g, None, schedules.ExpectationPropagation(), compiled=False)
    assert_allclose(post["c"], np.log(10), rtol=1e-4)


def test_a_change_is_seen_after_many_calls_without_one():
    class Plant:
        gain, table = 1.0, {"bias": np.zeros(1)}

        def read(self, x, scale=1.0, *, shifts=[0.0]):  # noqa: B006
            return scale * self.gain * weights[0] * x + self.table["bias"] + shifts[0]

    plant, weights, g = Plant(), np.ones(1), fg.Graph()
    g.add(Nonlinear(g.real("y", 1), plant.read, 1.0, cov=1.0))
    for change in (
        lambda: setattr(Plant, "gain", 2.0),
        lambda: setattr(plant, "gain", 3.0),
        lambda: weights.fill(5.0),
        lambda: Plant.table["bias"].fill(1.0),
        lambda: Plant.table.update(bias=4.0),
        lambda: setattr(Plant.read, "__defaults__", (7.0,)),
        lambda: Plant.read.__kwdefaults__["shifts"].insert(0, 9.0),
        lambda: delattr(plant, "gain"),
        lambda: None,
    ):
        earlier = [fg.infer(g) for _ in range(3)]
        assert_allclose(earlier[-1]["y"].mean, plant.read(1.0))
        change()
        assert (fg.infer(g).problem.template is earlier[-1].problem.template) == (
            earlier[-1]["y"].mean == plant.read(1.0)
        )
