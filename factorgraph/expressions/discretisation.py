"""The exact effect of ``dx = (F x + B u) dt + noise`` over a step, as steps of a tape.

Each function sums Taylor's series over a short part of the step, and then doubles that part up to
the whole. Nothing is inverted and nothing runs backward in time, so F may be singular, unstable or
stiff. Every function takes leading axes, and can be traced.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from factorgraph.engine import linalg
from factorgraph.engine.control import loop
from factorgraph.engine.tree import Array
from factorgraph.expressions.stationarity import pulled_by

#: The norm of F times the part of the step that the series covers.
REACH = 0.25
#: The most doublings. A step that needs more comes out as NaN.
MOST_DOUBLINGS = 80


def _differentiated(function: Callable[..., Array]) -> Any:
    def pull(weights: Array, _: Array, *arrays: Array) -> Any:
        from factorgraph.engine import derivatives

        return derivatives.vjp(whole, recordings)([*arrays], weights)[1]

    def whole(arrays: list[Array]) -> Array:
        return function(*arrays)

    recordings: dict[Any, Any] = {}
    return pulled_by(pull)(function)


@_differentiated
def transition(F: Array, dt: Array) -> Array:
    """``expm(F dt)``."""
    return _doubled(F, dt, lambda X: None, lambda A, X: None, None)[0]


@_differentiated
def held_response(F: Array, B: Array, dt: Array) -> Array:
    """The integral of ``expm(F t) B`` over the step."""
    return _doubled(F, dt, lambda X: F @ X, lambda A, X: A @ X, B)[1]


@_differentiated
def gathered_noise(F: Array, Q: Array, dt: Array) -> Array:
    """The integral of ``expm(F t) Q expm(F t)'`` over the step."""
    W = _doubled(F, dt, lambda X: _with_transpose(F @ X), lambda A, X: A @ X @ A.mT, Q)[1]
    return _with_transpose(W) / 2


@pulled_by(lambda *_: (None,))
def telling_step(F: np.ndarray) -> np.ndarray:
    """Return a step over which slow motions show, and growing ones do not overflow.

    It serves only where any step would give the same result, so it has no gradient.
    """
    return 64 / np.maximum(abs(F).sum(-1).max(-1), 1e-100)


def _with_transpose(X: Array) -> Array:
    return X + X.mT


def _doubled(
    F: Array, dt: Array, rate: Callable[..., Array], moved: Callable[..., Array], start: Array
) -> tuple[Array, Array]:
    """Return ``A = expm(F dt)`` and the integral of X, where ``X' = rate(X)`` from `start`.

    ``moved(A, X)`` is X after a time whose transition is A.
    """
    n, dt = F.shape[-1], dt[..., None, None]
    norm = abs(F).sum(-1, keepdims=True).max(-2, keepdims=True)
    count = np.ceil(np.log2(np.maximum(norm * dt / REACH, 1.0)))
    h = np.where((dt >= 0) & (count <= MOST_DOUBLINGS), dt * np.exp2(-count), np.nan)
    # In a chain of integrators, the series of the farthest entry starts late.
    eye, terms = np.eye(n), 11 + 2 * min(n, 9)

    def series(rate: Callable[[Array], Array], first: Array) -> Array:
        first = h * first
        return loop(terms, lambda i, X: first + h / (terms + 1 - i) * rate(X), first)

    def double(i: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        # The diagonal is also kept less one, or a slow decay beside a fast one would round away.
        A, less_one, X, _ = state
        off, due = A * (1 - eye), i < count
        square = A @ A
        less = less_one * (2 + less_one) + (off * off.mT).sum(-1, keepdims=True)
        square = np.where((abs(less) < 0.5) & (eye > 0), 1 + less, square)
        X = X if X is None else np.where(due, X + moved(A, X), X)
        return np.where(due, square, A), less, X, ~(i + 1 < count).any()

    E, X = series(lambda X: F @ X, F), None if start is None else series(rate, start)
    state = eye + E, linalg.diagonal(E)[..., None], X, np.False_
    A, _, X, _ = loop(MOST_DOUBLINGS, double, state, lambda state: state[-1])
    return A, X


#: By their names in a saved file.
STEPS = {
    transition: "transition",
    held_response: "held response",
    gathered_noise: "gathered noise",
    telling_step: "telling step",
}
