"""Everyday NumPy compiles, however it was imported, and tracing it changes nothing outside."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy import zeros
from numpy.testing import assert_allclose

from factorgraph.engine import derivatives
from factorgraph.engine.program import Edge, Map, Program, Send
from factorgraph.engine.runner import Runner
from factorgraph.engine.tree import Spec

pytestmark = pytest.mark.filterwarnings("error::factorgraph.PerformanceWarning")


def compiled(functions, *points):
    """Run some functions at some points in one kernel, and compare them with NumPy."""
    wanted = [
        np.array([f(*map(np.copy, row)) for row in zip(*points, strict=True)]) for f in functions
    ]
    given = {Edge(f"in{i}", Spec(x.shape[1:]), ("case",)): x for i, x in enumerate(points)}
    outs = [Edge(f"out{i}", Spec(y.shape[1:]), ("case",)) for i, y in enumerate(wanted)]
    sends = [Send(out.name, f, list(given), out) for f, out in zip(functions, outs, strict=True)]
    runner = Runner(Program([Map("case", sends)]))
    runner.run(workspace := runner.workspace({"case": len(points[0])}, given), True)
    for f, out, values in zip(functions, outs, wanted, strict=True):
        assert_allclose(workspace[out], values, rtol=1e-9, atol=1e-11, err_msg=f.__name__)


def test_the_benchmarks_functions_compile_and_agree(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    every = importlib.import_module("compile_idioms").FUNCTIONS
    chosen = [f for name, f in every.items() if name not in ("principal_axis", "seasonal_load")]
    rng = np.random.default_rng(0)
    compiled(chosen, rng.standard_normal((30, 6)), rng.standard_normal((30, 2)))


POINTS = np.random.default_rng(1).standard_normal((40, 3))


def test_numpy_and_the_users_module_are_as_ever_during_a_trace_and_after():
    seen = []

    def f(x):
        out = zeros(3)
        out[0] = x[1]
        module = sys.modules[__name__]
        seen.append((module.zeros, module.np, sys.modules["numpy"].array))
        return out

    before = (zeros, np, np.array)
    compiled([f], POINTS)
    assert set(seen) == {before} == {(zeros, np, np.array)}


def guarded_root(x):
    if x[0] > 100:
        raise ValueError("out of range")
    return np.sqrt(x[0]) * x[1] if x[0] > 0 else np.log(-x[0]) * x[1]


@pytest.mark.parametrize(("x", "slope"), [([4.0, 2], [0.5, 2]), ([-1.0, 2], [-2, 0])])
def test_a_branch_that_is_not_taken_spoils_neither_value_nor_derivative(x, slope):
    compiled([guarded_root], POINTS)
    assert_allclose(derivatives.gradient(guarded_root)(np.array(x))[1], slope, rtol=1e-14)


def test_a_branch_that_raises_does_so_when_it_is_taken():
    x, y = Edge("x", Spec((2,))), Edge("y", Spec())
    runner = Runner(Program([Send("f", guarded_root, [x], y)]))
    with pytest.raises(ValueError, match="out of range"):
        runner.run(runner.workspace({}, {x: np.array([101.0, 0.0])}), True)


def test_a_loop_on_a_value_is_called_back():
    def halved(x):
        while abs(x[0]) > 0.1:
            x = x / 2
        return x

    with pytest.warns(UserWarning, match="more than 24 times"):
        compiled([halved], POINTS)


def rates(x):
    out = np.zeros(3)
    for i in range(3):
        out[i] = -np.sqrt(x[i]) if x[i] > 0 else 0.3
    return out


def runge_kutta(x):
    k1 = rates(x)
    k2 = rates(x + k1 / 2)
    k3 = rates(x + k2 / 2)
    return x + (k1 + 2 * k2 + 2 * k3 + rates(x + k3)) / 6


def test_the_branches_of_a_helper_do_not_multiply_those_of_its_caller():
    compiled([runge_kutta], POINTS)


def test_a_helper_may_branch_and_write_into_its_callers_objects():
    def limit(x):
        if x[0] > 0:
            x[0] = 0.0

    def note(found, x):
        found.append(x[1] if x[1] > 0 else 2 * x[2])

    def f(x):
        found = []
        limit(x)
        note(found, x)
        return x * sum(found)

    compiled([f], POINTS)


def test_a_helper_may_return_its_argument_on_one_path_only():
    def upright(x):
        return x if x[0] > 0 else -x

    def f(x):
        y = upright(x)
        y += 1
        return x * y

    compiled([f], POINTS)
