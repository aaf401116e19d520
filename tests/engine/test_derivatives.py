"""Derivatives of recorded functions, against complex steps, mpmath and worked values."""

import math

import mpmath
import numpy as np
import pytest
import scipy.linalg
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from factorgraph.engine import derivatives, tree
from factorgraph.engine.control import cond, loop, scan
from factorgraph.engine.derivatives.slopes import SLOPES
from factorgraph.engine.native.symbols import LIBM
from factorgraph.engine.program import Edge, Program
from factorgraph.engine.runner import Runner
from factorgraph.engine.wiring import wire

rng = np.random.default_rng(0)
A, X = rng.normal(size=(4, 4)), rng.normal(size=4)


def complex_step(function, x):
    steps = 1e-100j * np.eye(x.size).reshape(-1, *x.shape)
    with np.errstate(all="ignore"):  # on ARM, the complex det raises flags for no reason
        columns = [np.asarray(function(x + step)).imag / 1e-100 for step in steps]
    return np.stack(columns, -1).reshape(columns[0].shape + x.shape)


def compiled(rule, x):
    source, out = Edge("x", tree.spec_of(x)), Edge("out", tree.spec_of(rule(x)))
    runner = Runner(Program([wire("rule", rule, [source], out)]))
    workspace = runner.workspace({}, {source: x})
    assert runner.run(workspace, compiled=True)
    return workspace[out]


def holds(function, x):
    """Check both modes against complex steps, and the Hessian against differences of those."""
    slope = complex_step(function, x)
    weights = np.cos(np.arange(slope.size // x.size)).reshape(slope.shape[: slope.ndim - x.ndim])
    close = {"rtol": 1e-11, "atol": 1e-13 * (1 + abs(slope).max())}
    assert_allclose(derivatives.jacobian(function)(x)[1], slope, **close)
    gradient = np.tensordot(weights, slope, weights.ndim)
    assert_allclose(derivatives.vjp(function)(x, weights)[1], gradient, **close)

    def total(x):
        return np.sum(weights * function(x))

    steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    bends = [complex_step(total, x + h) - complex_step(total, x - h) for h in steps]
    bend = derivatives.hessian(total)(x)[2].reshape(x.size, x.size)
    assert_allclose(bend, np.reshape(bends, bend.shape) / 2e-6, atol=1e-6 * (1 + abs(bend).max()))
    assert_allclose(bend, bend.T, atol=1e-12 * (1 + abs(bend).max()))


def runge_kutta(x):
    def step(i, y):
        return y + 0.1 * np.tanh(A @ y) * x[i % 4]

    return loop(6, step, x)


def newton(x):
    def step(_, held):
        return 0.5 * (held[0] + (1 + x * x) / held[0]), held[1] + 1

    return loop(50, step, (np.ones(4) + 0 * x, 0), lambda held: held[1] == 3)[0]


def branches_in_a_loop(x):
    def step(i, y):
        y = cond(i % 2 == 0, lambda: np.sin(y) * x[0], lambda: loop(2, lambda _, z: z * x[1:], y))
        return y, y @ x[:3]

    last, rows = scan(4, step, x[1:])
    return np.concatenate([last, rows])


STRUCTURES = [
    lambda x: np.array([x[0] + x[3] * np.cos(x[2]), x[1] + x[3] * np.sin(x[2]), x[2], 1.0]),
    lambda x: A @ x + x @ A * (x @ A @ x),
    lambda x: np.outer(x, x[::-1]).T @ np.outer(x**3, x[:2]),
    lambda x: (x.reshape(2, 1, 2) * x.reshape(1, 2, 2)) @ x.reshape(2, 2).T,
    lambda x: np.diagonal(np.outer(x, np.exp(x)))[::2] * x[1::2],
    lambda x: x[[3, 0, 0, 2, 1]] ** 2 * x[np.argmax(A[0])],
    lambda x: np.outer(x, x).prod(0) + np.prod(x - X[0]) + np.outer(x, x + 1).prod(),
    lambda x: np.cumsum(np.outer(x, x), 1).mean(0),
    lambda x: np.ones(2),
    lambda x: x,
    lambda x: np.linalg.solve(A + np.diag(x), x) + np.linalg.det(A * x),
    lambda x: scipy.linalg.expm(A * x) @ np.einsum("i,ij->j", x, A),
    lambda x: np.cross(x[:3], np.polyval(x, x[1:])),
    runge_kutta,
    newton,
    branches_in_a_loop,
]


@pytest.mark.parametrize("function", STRUCTURES)
def test_every_operation_has_its_derivatives(function):
    holds(function, X)


def test_compiled_derivatives_are_those_of_numpy():
    def selecting(x):
        return np.concatenate([np.outer(x, x)[np.argmax(x)], x[np.argsort(x)]])

    def function(x):
        parts = [f(x) for f in (*STRUCTURES[:2], *STRUCTURES[4:6], *STRUCTURES[-2:], selecting)]
        return np.concatenate(parts)

    slope, bend = (
        derivatives.jacobian(function),
        derivatives.hessian(lambda x: function(x) @ function(x)),
    )
    found = compiled(lambda x: (slope(x), bend(x)), X)
    for got, want in zip(tree.leaves(found), [*slope(X), *bend(X)], strict=True):
        assert_allclose(got, want, rtol=1e-12, atol=1e-12)
    assert_allclose(found[0][1][-4:], np.eye(4)[np.argsort(X)])
    assert_allclose(found[1][1], 2 * found[0][0] @ found[0][1], rtol=1e-12)


PRECISE = {
    **{name: getattr(mpmath, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: getattr(mpmath, name) for name in ("exp", "expm1", "log", "log1p", "log10", "sqrt")},
    **{name: getattr(mpmath, name) for name in ("cbrt", "erf", "erfc", "hypot")},
    **{f"arc{n}": getattr(mpmath, f"a{n}") for n in ("sin", "cos", "tan", "tan2", "sinh", "tanh")},
    "log2": lambda x: mpmath.log(x, 2),
    "gammaln": mpmath.loggamma,
    "psi": mpmath.digamma,
    "ndtr": mpmath.ncdf,
    "power": mpmath.power,
    "divide": mpmath.fdiv,
    "remainder": mpmath.fmod,
}


@pytest.mark.parametrize("name", PRECISE)
def test_elementwise_functions_against_mpmath(name):
    ufunc = getattr(np, name, None) or getattr(scipy.special, name)
    x, orders = np.array([0.7, 0.3])[: ufunc.nin], np.eye(ufunc.nin, dtype=int)
    _, slope, bend = derivatives.hessian(lambda x: ufunc(*x))(x)

    def exact(order):
        return float(mpmath.diff(PRECISE[name], x.tolist(), order.tolist()))

    assert_allclose(slope, [*map(exact, orders)], rtol=1e-13)
    assert_allclose(bend, [[exact(a + b) for a in orders] for b in orders], rtol=1e-11, atol=1e-15)


def test_every_function_that_kernels_call_has_a_slope():
    assert set(LIBM) <= set(SLOPES)


UNARY = [np.sin, np.tanh, np.arctan, lambda a: a[::-1], lambda a: A @ a / 2, np.cumsum]
UNARY += [lambda a: np.sqrt(1 + a * a), lambda a: a - a.mean(), lambda a: a[[1, 1, 3, 0]]]
UNARY += [lambda a: loop(2, lambda i, b: np.sin(b) + a[i], a)]
BINARY = [np.add, np.subtract, np.multiply, lambda a, b: a / (2 + np.cos(b)), lambda a, b: a * b[2]]
BINARY += [lambda a, b: np.concatenate([a[1:3], b[::2]]), lambda a, b: np.where(X > 0, a, b)]
BINARY += [lambda a, b: np.sin(np.outer(a, b)) @ b]
FUNCTIONS = st.recursive(
    st.sampled_from([lambda x: x, lambda x: x * X, lambda x: x[0] + A[0]]),
    lambda inner: (
        st.builds(lambda f, a: lambda x: f(a(x)), st.sampled_from(UNARY), inner)
        | st.builds(lambda f, a, b: lambda x: f(a(x), b(x)), st.sampled_from(BINARY), inner, inner)
    ),
    max_leaves=6,
)


@settings(max_examples=40)
@given(FUNCTIONS, st.lists(st.floats(-2, 2), min_size=4, max_size=4))
def test_any_composition_agrees_with_complex_steps(function, x):
    holds(function, np.array(x))


def norm(x):
    return np.sqrt(np.sum(x * x))


ZERO, ONE = np.zeros((2, 2)), np.eye(2)
CORNERS = [
    (lambda x: np.where(x > 0, np.sqrt(x - 1) * np.log(x), 3 * x).sum(), [3, 3], ZERO),
    (lambda x: np.where(x[0] > 0, np.log(x) @ np.outer(1 / x, x) @ x, x[1]), [0, 1], ZERO),
    (lambda x: cond(x[0] > 0, lambda: np.log(x[0]), lambda: x[1] * x[1]), [0, 0], [[0, 0], [0, 2]]),
    (norm, [0, 0], ZERO),
    (lambda x: norm(x) ** 2, [0, 0], 2 * ONE),
    (lambda x: np.hypot(*x) ** 2 + (abs(x) ** 2).sum(), [0, 0], 4 * ONE),
    (lambda x: (x * norm(x) + x * abs(x) + x * np.sqrt(x)).sum(), [0, 0], ZERO),
    (lambda x: (x**2 + x ** np.array([2.0, 1.0]) + x**0 + x**2.5).sum(), [0, 1], np.diag([4, 2])),
    (lambda x: np.sqrt(np.maximum(x, 0)).sum(), [0, 0], ZERO),
    (lambda x: abs(x).sum() + np.floor(x[0]), [0, 0], ZERO),
    (lambda x: np.clip(x, [0, 1], 2).sum(), [0.5, 0], ZERO),
    (np.max, [0.5, 0.5], ZERO),
    (lambda x: np.arctan2(*x) + np.arcsin(1 + x[0]), [0, 0], ZERO),
    (lambda x: np.linalg.norm(x) ** 2, [0, 0], 2 * ONE),
    (lambda x: np.logaddexp(*x), [0.5, 0.5], ONE / 2 - 0.25),
    (lambda x: np.sign(x[0]) + (x[1] if x[1] >= 0 else np.log(x[1])), [0, 1], ZERO),
    (np.prod, [0, 0], 1 - ONE),
    (lambda x: 1 / (1 + (2 + x[0]) * np.exp(800 - x[1])), [0, 0], ZERO),
]


@pytest.mark.parametrize(("function", "slope", "bend"), CORNERS)
def test_corners_are_finite(function, slope, bend):
    assert_allclose(derivatives.jacobian(function)(np.zeros(2))[1], slope, atol=0)
    _, first, second = derivatives.hessian(function)(np.zeros(2))
    assert_allclose(first, slope, atol=0)
    assert_allclose(second, bend, atol=0)


def test_plain_arrays_are_traced_once_for_each_shape():
    def function(x, scale, count):
        traces.append(type(x) is not np.ndarray)
        return sum(scale * x**k for k in range(1, count))

    traces, slope = [], derivatives.jacobian(function)
    for scale in (1.0, 2.0, 3.0):
        assert_allclose(slope(X, scale, 3)[1], np.diag(scale * (1 + 2 * X)))
    assert sum(traces) == 1
    assert_allclose(slope(X[:2], 1.0, 2)[1], np.eye(2))


def test_a_recording_that_the_function_no_longer_bears_out_is_made_again():
    gains = [2.0]
    slope = derivatives.gradient(lambda x: gains[0] * np.sin(x))
    slope(1.0)
    gains[0] = 5.0
    assert_allclose(slope(1.0)[1], 5 * math.cos(1.0), rtol=1e-15)


def test_gradients_take_the_form_of_their_arguments():
    def function(theta, y):
        return {"a": theta["gain"] * y, "b": np.exp(theta["rates"]).sum()}

    theta = {"gain": 2.0, "rates": A, "unused": X}
    _, found = derivatives.vjp(function)(theta, X, {"b": 3.0, "a": A[0]})
    assert_allclose(found["gain"], A[0] @ X)
    assert_allclose(found["rates"], 3 * np.exp(A))
    assert_allclose(found["unused"], np.zeros(4))


def test_a_function_that_cannot_be_recorded_is_differenced():
    def function(x):
        return float(mpmath.sin(float(x[0]))) * x[1] ** 2

    x = np.array([0.3, 2.0])
    s, c = math.sin(0.3), math.cos(0.3)
    assert_allclose(derivatives.jacobian(function)(x)[1], [4 * c, 4 * s], rtol=1e-8)
    assert_allclose(derivatives.gradient(function)(x)[1], [4 * c, 4 * s], rtol=1e-8)
    assert_allclose(
        derivatives.hessian(function)(x)[2], [[-4 * s, 4 * c], [4 * c, 2 * s]], rtol=1e-5
    )


@pytest.mark.parametrize(
    "ramp",
    [
        lambda x: np.where(x > 0, x, 0.0),
        lambda x: cond(x > 0, lambda: x, lambda: 0.0),
        lambda x: cond(x < 1, lambda: np.where(x <= 0, 0.0, x), lambda: x),
        lambda x: loop(2, lambda _, y: np.where(y > 0, y, 0.0), x),
    ],
)
def test_both_sides_of_a_kink_count_however_it_is_written(ramp):
    slope = derivatives.jacobian(ramp, two_sided=True)
    assert [slope(x)[1] for x in (-1e-9, 0.0, 1e-9)] == [0.0, 0.5, 1.0]
