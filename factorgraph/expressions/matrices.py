"""The terms of an affine expression as computed matrices."""

from typing import Any

import numpy as np

from factorgraph.expressions.arrays import Coefficient
from factorgraph.expressions.base import Term
from factorgraph.expressions.conversion import applied
from factorgraph.expressions.stationarity import mapped_covariance, semidefinite_covariance


def term_matrix(term: Term, size: int) -> Any:
    """Return the matrix that takes a term's variable, or the number one, to its value."""
    operations, source = term
    n = (*source.shape, 1)[0] if source.is_array else source.variable.size
    M = source.reshape(n, 1) if source.is_array else np.eye(n)
    for kind, by in operations:
        if kind == "[]":
            M, n = M[list(by)], len(by)
        elif kind == "*" or not by.shape:
            M, n = applied(np.multiply, by[:, None] if by.shape else by, M), max((n, *by.shape))
        else:
            rows, columns = (1, *(by.shape[::-1] if kind == "right @" else by.shape))[-2:]
            A = by[None] if len(by.shape) == 1 else by.T if kind == "right @" else by
            M, n = product(A, M if n == columns else M[[0] * columns]), rows
    return M if n == size else M[[0] * size]


def is_zero(which: Any) -> bool:
    """Tell whether something is a constant array of zeros."""
    fixed = isinstance(which, Coefficient) and not (which.parameters or which.functions)
    return fixed and not which.values.array.any()


def is_semidefinite(which: Any) -> bool:
    """Tell whether a coefficient is computed as a root times its transpose, so needs no check."""
    function = getattr(getattr(which, "source", None), "function", None)
    return function is mapped_covariance or function is semidefinite_covariance


def square_matrix(cov: Any, n: int) -> Any:
    """Return a scalar, a diagonal or a matrix as an n by n matrix."""
    if not cov.shape:
        return cov.reshape(1, 1) if n == 1 else np.diag(np.broadcast_to(cov, n))
    return cov if len(cov.shape) == 2 else np.diag(cov)


def include(row: dict[Any, Any], key: Any, M: Any) -> None:
    """Add a matrix to the one that is kept under a key."""
    row[key] = applied(np.add, row[key], M) if key in row else M


def product(left: Any, right: Any) -> Any:
    """``left @ right``, with no step for an identity."""
    for one, other in ((left, right), (right, left)):
        if isinstance(one, np.ndarray) and np.array_equal(one, np.eye(len(one))):
            return other
    return applied(np.matmul, left, right)
