"""Linear algebra for rules. Everything takes stacks of matrices, and can be traced.

A *root* of a covariance V is any U with ``V = U.mT @ U``. Rank decisions compare an entry with
the terms that it was computed from, never with other entries, so they do not depend on units.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from factorgraph.engine.control import loop, seldom
from factorgraph.engine.tracing import trace
from factorgraph.engine.tracing.traced import Traced, node_of
from factorgraph.engine.tree import Array

#: A variance that cancels to this share of its terms is round-off, and counts as zero.
ROUND_OFF = 1e-14
#: Rows that `cholesky` eliminates one by one; more go in panels of this many.
PANEL = 8
Key = TypeVar("Key")


def join(arrays: Sequence[Array], axis: int, core: int = 1) -> Array:
    """Concatenate along a negative `axis`, broadcasting all but the last `core` axes."""
    lead = trace.common_shape(*[array.shape[:-core] for array in arrays])
    return np.concatenate(
        [
            x if x.shape[:-core] == lead else np.broadcast_to(x, lead + x.shape[-core:])
            for x in arrays
        ],
        axis,
    )


def spans(sizes: Mapping[Key, int]) -> dict[Key, slice]:
    """Return where each of some vectors lies once they are joined end to end.

    >>> spans({"position": 2, "speed": 1})
    {'position': slice(0, 2, None), 'speed': slice(2, 3, None)}
    """
    ends = itertools.pairwise(itertools.accumulate(sizes.values(), initial=0))
    return {key: slice(*pair) for key, pair in zip(sizes, ends, strict=True)}


def diagonal(matrix: Array) -> Array:
    """Return the diagonals of a stack of matrices."""
    return np.diagonal(matrix, 0, -2, -1)


def outer(a: Array, b: Array) -> Array:
    """Return the outer products of two stacks of vectors."""
    return a[..., :, None] * b[..., None, :]


def pick(array: Array, index: Array, axis: int) -> Array:
    """Return one entry along a negative `axis`, with a different `index` for each leading place."""
    places = np.indices(array.shape[:axis], sparse=True)
    return (Traced(node_of(array)) if isinstance(index, Traced) else array)[(*places, index)]


def unset(shape: tuple[int, ...], kind: type = float) -> Array:
    """Return an array that nothing will read, for a branch of `cond` to give at no cost."""
    if trace.RECORDER.get() is None:
        return np.broadcast_to(kind(0), shape)
    return Traced(trace.record("unset", (), shape, kind))


def scattered(shape: tuple[int, ...], offsets: Array, terms: Array, count: Array) -> Array:
    """Return zeros plus the first `count` rows of traced `terms`, each entry at its flat offset.

    A kernel that only adds the result to a message never visits the zeros.
    """
    args = [node_of(x) for x in (offsets, terms, count)]
    return Traced(trace.record("scatter", args, shape, float))


def cholesky(matrix: Array, floor: Array = None, share: float = 0.0) -> Array:
    """Factor and solve at once: turn ``[S, B]`` into ``[U, inv(U.mT) @ B]``, with U upper.

    `matrix` is (..., n, m) with m >= n, and S, of which only the upper triangle is read, is
    positive semidefinite. A row comes back as zeros unless its pivot is above `floor` (..., n), and
    above a `share` of its entry on the diagonal of S. By default it must be above round-off.
    """
    n, m = matrix.shape[-2:]
    if n == 0:
        return matrix
    if floor is None:
        floor, share = np.zeros(n), share or ROUND_OFF
    looped = seldom() or math.prod(matrix.shape[:-2]) >= PANEL
    if (n > PANEL or (n > 2 and looped)) and _compiled(matrix):
        whole, least = (trace.cast(node_of(x), float) for x in (matrix, floor))
        return Traced(trace.cholesky(whole, least, share))[..., :m]
    if share:
        floor = np.maximum(share * diagonal(matrix), floor)
    if n > PANEL:
        return _by_panels(matrix, floor)
    rows = []
    for k in range(n):
        row, pivot = matrix[..., :1, :], matrix[..., :1, k : k + 1]
        inverse = np.where(pivot > floor[..., None, k : k + 1], 1.0 / pivot, 0.0)
        rows.append(row * np.sqrt(inverse))
        matrix = matrix[..., 1:, :] - row[..., k + 1 : n].mT * (row * inverse)
    return np.where(np.arange(m) >= np.arange(n)[:, None], np.concatenate(rows, -2), 0.0)


def _by_panels(matrix: Array, floor: Array) -> Array:
    """`cholesky` a few rows at a time, so that nearly all the work is in matrix products."""
    done = matrix[..., :0, :]
    for start in range(0, matrix.shape[-2], PANEL):
        rows = slice(start, min(start + PANEL, matrix.shape[-2]))
        panel = matrix[..., rows, start:] - done[..., rows].mT @ done[..., start:]
        parts = [np.zeros((rows.stop - start, start)), cholesky(panel, floor[..., rows])]
        done = join([done, join(parts, -1, 2)], -2, 2)
    return done


def upper_gram(left: Array, right: Array) -> Array:
    """Return the upper triangle of the square matrix ``left.mT @ right``; ignore the rest of it."""
    if right.shape[-1] > 3 * PANEL and _compiled(left):
        return Traced(trace.matmul(left.mT.node, node_of(right), upper=True))
    return left.mT @ right


def gram(root: Array) -> Array:
    """Return ``root.mT @ root``. Of a large one only half is multiplied out."""
    if root.shape[-1] <= 4 * PANEL or not _compiled(root):
        return root.mT @ root
    upper = upper_gram(root, root)
    return np.where(np.tri(root.shape[-1], dtype=bool), Traced(trace.packed(upper.mT.node)), upper)


def _compiled(array: Array) -> bool:
    """Tell whether work on an array goes into a kernel as it is, so that it needs no derivative."""
    if not isinstance(array, Traced):
        return False
    return not (trace.recorder().strict or trace.recorder().differentiating)


def whitener(cov: Array) -> tuple[Array, Array]:
    """Return W with ``inv(cov) = W.mT @ W``, and ``log det(cov) / 2``.

    Where `cov` is singular, both are those of its independent components.
    """
    n = cov.shape[-1]
    factored = cholesky(join([cov, np.eye(n)], -1, 2))
    pivots = diagonal(factored)
    return factored[..., n:], np.log(np.where(pivots > 0, pivots, 1.0)).sum(-1)


def solve(cov: Array, right: Array) -> Array:
    """Return ``inv(cov) @ right`` for a positive semidefinite `cov`; see `whitener`."""
    W, _ = whitener(cov)
    return W.mT @ (W @ right)


def root(cov: Array, rank: int | None = None) -> Array:
    """Return a square root of a covariance of any rank: a Cholesky factor with pivoting.

    Given the most that the `rank` can be, the root has only so many rows.
    """
    n = cov.shape[-1]
    rank = n if rank is None else rank
    if n == rank == 1:
        return np.sqrt(np.maximum(cov, 0.0))
    scale = diagonal(cov)
    unit = np.where(scale > 0, 1.0 / scale, 0.0)

    def eliminate(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        rest, rows = state
        share = diagonal(rest) * unit
        # Shares start equal, and round-off must not choose among them: sigma points would move.
        best = np.argmax(share * (1 - 1e-9 * np.arange(n)), -1)
        pivot = pick(diagonal(rest), best, -1)
        weight = np.where(share.max(-1) > n * ROUND_OFF, 1.0 / np.sqrt(pivot), 0.0)
        row = pick(rest, best, -2) * weight[..., None]
        others = np.arange(n) != best[..., None]
        rest = np.where(outer(others, others), rest - outer(row, row), 0.0)
        return rest, np.where(np.arange(rank)[:, None] == k, row[..., None, :], rows)

    return loop(rank, eliminate, (cov, np.zeros((*cov.shape[:-2], rank, n))))[1]


def positive_part(matrix: Array) -> Array:
    """Return symmetric matrices with their negative eigenvalues set to zero.

    The sign comes from Newton-Schulz steps, each scaled to lift the least eigenvalue the most.
    They resolve eigenvalues down to 1e-5 of the largest, and smaller ones shrink towards zero.
    """
    if matrix.shape[-1] == 1:
        return np.maximum(matrix, 0.0)

    def step(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        X, least = state
        scale = np.sqrt(3 / (1 + least + least * least))
        X, least = scale * X, scale * least
        return 1.5 * X - 0.5 * X @ (X.mT @ X), 1.5 * least - 0.5 * least * least * least

    size = 1.01 * abs(matrix).sum(-1, keepdims=True).max(-2, keepdims=True) + 1e-300
    sign = loop(17, step, (matrix / size, np.full((), 1e-5)))[0]
    half = 0.5 * (np.eye(matrix.shape[-1]) + sign)
    return half.mT @ (sign @ matrix) @ half


def logsumexp(values: Array, axis: int | tuple[int, ...], keepdims: bool = False) -> Array:
    """Return ``log(sum(exp(values)))`` without underflow; -inf where all values are."""
    top = peak(values, axis)
    total = np.log(np.exp(values - top).sum(axis, keepdims=True)) + top
    return total if keepdims else np.squeeze(total, axis)


def peak(values: Array, axis: int | tuple[int, ...]) -> Array:
    """Return the largest log weight along `axis`, kept as an axis; finite even if none is."""
    return np.maximum(values.max(axis, keepdims=True), -1e300)


def upper_inverse(U: Array) -> Array:
    """Return the inverse of an upper triangular matrix whose zero rows count as the identity's."""
    n = U.shape[-1]
    pivots = diagonal(U)
    reciprocal = 1.0 / np.where(pivots != 0, pivots, 1.0)
    above = np.where(np.arange(n) > np.arange(n)[:, None], U * reciprocal[..., None], 0.0)

    def substitute(k: Array, inverse: Array) -> Array:
        return inverse - outer(inverse[..., k], above[..., k, :])

    inverse = np.broadcast_to(np.eye(n), U.shape)
    if n > PANEL:
        inverse = loop(n - 1, substitute, inverse)
    else:
        for k in range(n - 1):
            inverse = substitute(k, inverse)
    return inverse * reciprocal[..., None, :]


def triangular_inverse(U: Array) -> Array:
    """As `upper_inverse`, for a matrix that is triangular in some unknown order of its columns."""
    n, pivots = U.shape[-1], diagonal(U)
    reciprocal = 1.0 / np.where(pivots != 0, pivots, 1.0)
    # With a unit diagonal it is I - N, and the series I + N + N^2 + ... ends before N^n.
    N, inverse = np.where(np.eye(n, dtype=bool), 0.0, -U * reciprocal[..., None]), np.eye(n)
    for _ in range((n - 1).bit_length()):
        inverse, N = inverse + inverse @ N, N @ N
    return inverse * reciprocal[..., None, :]
