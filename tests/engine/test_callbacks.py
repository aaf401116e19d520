"""What cannot be traced is called back from compiled code, and nothing else about a run changes."""

import math
import random
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import factorgraph as fg
from factorgraph import schedules
from factorgraph.engine import runner
from factorgraph.nodes import Cost, Nonlinear, Normal

pytestmark = pytest.mark.filterwarnings("ignore::factorgraph.PerformanceWarning")
DATA = {"y": np.sin(np.arange(30.0))}


def chain(f, **options):
    g = fg.Graph()
    x, y = g.real("x", 1, over="time"), g.real("y", 1, over="time")
    move = Nonlinear(x, f, x.prev, cov=fg.Parameter("Q", 0.1), **options)
    return g.add(Normal(x.first, 0.0, cov=1.0), move, Normal(y, x, cov=0.5))


def by_math(x):
    angle = x[0]
    return math.sin(angle)


def means(g, compiled=True, data=DATA):
    return fg.infer(g, data, compiled=compiled)["x"].mean.values


@pytest.mark.parametrize("method", ["sigma", "linearise"])
def test_it_gives_the_same_answer_and_says_so_once_at_the_users_line(method):
    g = chain(by_math, method=method)
    with warnings.catch_warnings(record=True, action="always") as said:
        found = [means(g), means(g)]
        fg.infer(g, DATA, schedules.Filter(), compiled=True)
    assert_allclose(found, [means(chain(np.sin, method=method), False)] * 2, atol=1e-8)
    ((category, file, line),) = [(x.category, x.filename, x.lineno) for x in said]
    assert (category, file) == (fg.PerformanceWarning, __file__)
    assert line == by_math.__code__.co_firstlineno + 2


class Simulator:
    def __init__(self):
        self.state, self.threads = [0.0], set()

    def step(self, x):
        self.threads.add(threading.get_ident())
        self.state[0] = x[0]
        return np.sin(self.state[0])


def test_a_simulator_is_called_in_the_callers_thread_alone_and_keeps_no_stand_in(monkeypatch):
    monkeypatch.setattr(runner, "THREAD_SECONDS", 1e-12)
    batch = {"y": xr.DataArray(np.tile(DATA["y"], (4, 1)), dims=("run", "time"))}
    simulator = Simulator()
    assert_allclose(means(chain(simulator.step), True, batch)[3], means(chain(np.sin), False))
    assert simulator.threads == {threading.get_ident()}
    assert type(simulator.state[0]) is np.float64


def test_threads_share_a_kernel_but_not_their_functions():
    def graph(gain):
        return chain(lambda x: gain * math.sin(x[0]))

    graphs = [graph(0.5), graph(0.9)] * 2
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(means, graphs))
    assert_allclose(found, [means(g, False) for g in graphs], atol=1e-12)


def test_a_function_may_hand_its_work_to_another_thread():
    with ThreadPoolExecutor(1) as pool:
        g = chain(lambda x: pool.submit(math.sin, x[0]).result(10))
        assert_allclose(means(g), means(chain(np.sin), False))


def interrupt():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(
    ("trouble", "error"),
    [
        (interrupt, KeyboardInterrupt),
        (lambda: {}["valve"], KeyError),
        (lambda: math.sqrt(-1), fg.GraphError),
        (lambda: [1.0, 2.0], fg.GraphError),
        (lambda: math.nan, fg.DataError),
    ],
)
def test_a_failure_surfaces_and_leaves_a_stream_as_it_was(trouble, error, capfd, monkeypatch):
    monkeypatch.setattr("factorgraph.engine.native.kernel.QUIET_SECONDS", 1e3)  # on slow machines
    g = chain(lambda x: trouble() if math.fabs(x[0]) > 50 else x[0] / 2)
    with pytest.raises(error):
        means(g, data={"y": [0.0, 1e3, *DATA["y"]]})
    assert_allclose(means(g), means(g, False))
    live, twin = fg.stream(g, compiled=True), fg.stream(g, compiled=False)
    first, _ = (each.update({"y": 1.0}) for each in (live, twin))
    far = live.update({"y": 1e3})
    with pytest.raises(error):
        live.update({"y": 0.0})
    assert live.beliefs is far
    live.rewind(first)
    assert_allclose(live.update({"y": 2.0})["x"].mean, twin.update({"y": 2.0})["x"].mean)
    assert not capfd.readouterr().err


def test_a_stream_calls_back_the_function_as_it_was():
    gain = 0.5
    g = chain(lambda x: gain * math.sin(x[0]))
    wanted, live = means(g, False)[-1], fg.stream(g, compiled=True)
    for y in DATA["y"]:
        gain += 1
        belief = live.update({"y": y})
    assert_allclose(belief["x"].mean, wanted)


def test_no_call_is_hoisted_out_of_the_loop():
    g = fg.Graph()
    y = g.real("y", 1, over="time")
    g.add(Nonlinear(y, lambda level: level + random.random(), 1.0, cov=1.0))
    post = fg.infer(g, None, schedules.Filter(), sizes={"time": 20}, compiled=True)
    assert len(np.unique(post["y"].mean)) == 20


def test_a_controller_plans_through_a_callback():
    def actions(sin, compiled):
        g = fg.Graph()
        x, u = g.real("x", 1, over="time"), g.input("u", 1, over="time")
        g.add(Nonlinear(x, lambda x, u: sin(x[0]) + u, x.prev, u.prev, cov=1e-4), Cost(x), Cost(u))
        pilot = fg.Controller(g, u, 3, schedule=schedules.Iterated(restarts=0), compiled=compiled)
        return [pilot.act(state) for state in (1.0, 0.5, -0.3)]

    assert_allclose(actions(math.sin, True), actions(np.sin, False), atol=1e-4)
