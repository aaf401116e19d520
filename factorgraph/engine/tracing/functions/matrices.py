"""Stand-ins for solving with square matrices, and for their functions."""

import functools
from typing import Any

import numpy as np

from factorgraph.engine import control, linalg
from factorgraph.engine.tracing.functions.registry import (
    checked,
    doubt,
    implements,
    lift,
    real,
)
from factorgraph.engine.tracing.trace import TraceError
from factorgraph.engine.tracing.traced import FUNCTIONS
from factorgraph.engine.tree import Array

#: Eliminations of up to this many rows are written out, and larger ones are loops.
WRITTEN_OUT = 3
#: The terms of the exponential's series, which reach round-off for a matrix of norm one.
TERMS = 18
#: After more squarings than this, an exponential has lost too many digits to stand for SciPy's.
MOST_SQUARINGS = 20
#: Normal equations with a larger condition number do not stand for a singular value decomposition.
WORST_CONDITION = 1e8


def _eliminated(a: Any, b: Any) -> tuple[Array, Array]:
    """Return ``inv(a) @ b`` by Gauss-Jordan steps with row exchanges, and the pivots.

    An exchange changes the sign of its pivot, so that their product is the determinant.
    """
    a = real(a)
    n = a.shape[-1]
    rows = np.arange(n)

    def step(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        M, pivots = state
        best = np.argmax(np.where(rows >= k, abs(M[..., k]), -1.0), -1)[..., None]
        chosen = (rows == best)[..., None]
        row = np.where(chosen, M, 0.0).sum(-2, keepdims=True)
        pivot, M = row[..., k], np.where(chosen, M[..., k, :][..., None, :], M)
        row = row / np.where(pivot == 0, 1.0, pivot)[..., None]
        M = np.where((rows == k)[:, None], row, M - M[..., k][..., None] * row)
        return M, np.where(rows == k, np.where(best == k, pivot, -pivot), pivots)

    M = linalg.join([a, real(b)], -1, 2)
    state = M, np.zeros(M.shape[:-1])
    if n > WRITTEN_OUT:
        state = control.loop(n, step, state)
    else:
        state = functools.reduce(lambda held, k: step(k, held), range(n), state)
    _doubt_unless_finite(a)
    _doubt_unless_finite(M[..., n:])
    return state[0][..., n:], state[1]


def _doubt_unless_finite(a: Array) -> None:
    """Where a NaN or an infinity ends up depends on the order of the steps, unless everywhere."""
    doubt(~np.isfinite(a).all() & ~np.isnan(a).all())


@implements
def _linalg_solve(a: Any, b: Any) -> Array:
    a, b = real(a), real(b)
    x, pivots = _eliminated(a, b[:, None] if b.ndim == 1 else b)
    # Whether LAPACK finds a pivot of zero, and raises, is then a matter of round-off.
    least = np.minimum(abs(a).max(-2), abs(a).max(-1).min(-1, keepdims=True))
    doubt(abs(pivots) <= 1e-15 * least)
    return x[..., 0] if b.ndim == 1 else x


@implements
def _linalg_inv(a: Any) -> Array:
    return _linalg_solve(a, np.eye(lift(a).shape[-1]))


def _pivots(a: Array) -> Array:
    return _eliminated(a, np.zeros((a.shape[-1], 0)))[1]


@implements
def _linalg_det(a: Any) -> Array:
    """By cofactors while those are few, since they are smooth where the matrix is singular."""
    a = real(a)
    if a.shape[-1] not in (2, 3):
        return _pivots(a).prod(-1)
    if a.shape[-1] == 2:
        found = a[..., 0, 0] * a[..., 1, 1] - a[..., 0, 1] * a[..., 1, 0]
    else:
        found = np.vecdot(a[..., 0, :], np.cross(a[..., 1, :], a[..., 2, :]))
    _doubt_unless_finite(a)
    return found


@implements
def _linalg_slogdet(a: Any) -> tuple[Array, Array]:
    pivots = _pivots(real(a))
    doubt(np.isnan(pivots))
    return np.sign(pivots).prod(-1), np.log(abs(pivots)).sum(-1)


@implements
def _linalg_cholesky(a: Any, *, upper: bool = False) -> Array:
    a = real(a)
    U = linalg.cholesky(a if upper else a.mT)
    doubt(~(linalg.diagonal(U) > 0) & ~np.isnan(a).all())
    _doubt_unless_finite(a)
    return U if upper else U.mT


@implements
def _linalg_matrix_power(a: Any, n: int) -> Array:
    a = _linalg_inv(a) if n < 0 else lift(a)
    if abs(n) == 1:
        return a
    if n == 0:
        return np.broadcast_to(lift(np.eye(a.shape[-1], dtype=a.dtype)), a.shape)
    half = _linalg_matrix_power(a, abs(n) // 2)
    _doubt_unless_finite(a)
    return half @ half @ a if n % 2 else half @ half


@implements
def _linalg_pinv(a: Any) -> Array:
    """By the normal equations and a step of refinement, for a matrix that is well conditioned."""
    a = checked(a)
    if a.shape[-2] < a.shape[-1]:
        return _linalg_pinv(a.mT).mT
    gram = a.mT @ a
    inverse = _linalg_inv(gram)
    doubt(abs(gram).max((-2, -1)) * abs(inverse).max((-2, -1)) > WORST_CONDITION)
    X = inverse @ a.mT
    return X + (np.eye(a.shape[-1]) - X @ a) @ X


@implements
def _linalg_lstsq(a: Any, b: Any, rcond: None = None) -> tuple[Any, ...]:
    """At full rank. A function that computes with the singular values cannot be traced."""
    a, b = real(a), real(b)
    if rcond is not None:
        raise TraceError("lstsq cannot be compiled with rcond")
    _doubt_unless_finite(b)
    x, (m, n) = _linalg_pinv(a) @ b, a.shape
    misses = np.atleast_1d(((b - a @ x) ** 2).sum(0)) if m > n else np.zeros(0)
    return x, misses, np.int32(min(m, n)), object()


@implements
def _scipy_expm(a: Any) -> Array:
    """Taylor's series of the matrix scaled by a power of two, and then as many squarings."""
    a = real(a)
    identity, norm = np.eye(a.shape[-1]), abs(a).sum(-2).max(-1)[..., None, None]
    doubt(~(norm <= 2.0**MOST_SQUARINGS) & ~np.isnan(a).all())
    halvings = norm[..., None] > 2.0 ** np.arange(MOST_SQUARINGS)
    count, scaled = halvings.sum(-1), a * np.where(halvings, 0.5, 1.0).prod(-1)
    series = control.loop(
        TERMS, lambda i, X: identity + scaled @ X / (TERMS - i), np.broadcast_to(identity, a.shape)
    )

    def square(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        return np.where(i < count, state[0] @ state[0], state[0]), i + 1 >= count.max()

    return control.loop(MOST_SQUARINGS, square, (series, np.False_), lambda state: state[1])[0]


def _half(a: Array, lower: bool) -> Array:
    return np.tril(a) if lower else np.triu(a)


@implements
def _scipy_solve(
    a: Any, b: Any, *, assume_a: str | None = None, check_finite: bool = True
) -> Array:
    a, b = checked(a, check_finite), checked(b, check_finite)
    if assume_a == "pos":
        return _scipy_cho_solve((_linalg_cholesky(a, upper=True), False), b)
    if assume_a == "sym":
        a = np.triu(a) + np.triu(a, 1).mT
    elif assume_a not in (None, "gen"):
        raise TraceError(f"solve cannot be compiled with assume_a={assume_a!r}")
    return _linalg_solve(a, b)


@implements
def _scipy_solve_triangular(
    a: Any, b: Any, *, lower: bool = False, check_finite: bool = True
) -> Array:
    return _linalg_solve(_half(checked(a, check_finite), lower), checked(b, check_finite))


@implements
def _scipy_cho_solve(c_and_lower: tuple[Any, bool], b: Any) -> Array:
    factor, lower = c_and_lower
    L = np.tril(checked(factor) if lower else checked(factor).mT)
    return _linalg_solve(L.mT, _linalg_solve(L, checked(b)))


FUNCTIONS.update(
    scipy_inv=lambda a: _linalg_inv(checked(a)),
    scipy_cho_factor=lambda a, lower=False: (_linalg_cholesky(checked(a), upper=not lower), lower),
    scipy_pinv=_linalg_pinv,
    scipy_det=lambda a: _linalg_det(checked(a)),
    scipy_cholesky=lambda a, lower=False: _linalg_cholesky(checked(a), upper=not lower),
)
