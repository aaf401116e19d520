"""Central differences, for functions that cannot be recorded. Each takes and returns a vector."""

from collections.abc import Callable

import numpy as np

from factorgraph.engine import linalg
from factorgraph.engine.auditing import excused
from factorgraph.engine.control import each
from factorgraph.engine.functions import lift
from factorgraph.engine.trace import RECORDER
from factorgraph.engine.tree import Array

#: The step of a central difference, as a share of the size of the argument.
STEP = 1e-5
#: A difference below this share of the values is mostly round-off.
RESOLVED = 1e-9
#: How closely differences at two steps must agree to be trusted.
AGREEMENT = 1e-4
#: How much wider than a first difference's step a second difference's is.
WIDER = 30.0

Vector = Callable[[Array], Array]


def jacobian(
    function: Vector, at: Array, spread: Array = 0.0, gap: Vector = lambda x: x
) -> tuple[Array, Array]:
    """Return the Jacobian (m, n) at a point (n,), and the step for each of its entries.

    The step follows `spread`, or failing that the argument's own size, so that units do not
    matter. Where that is lost in round-off, as beside zero, an absolute step serves.
    `gap` maps differences (count, m) of values, such as angles, to their short form.
    """
    n = len(at)
    narrow = STEP * np.where(spread > 0, spread, abs(at))
    wide = np.maximum(STEP, RESOLVED * abs(at))
    steps = np.concatenate([narrow, 0.7 * narrow, wide])[:, None]
    moves = np.tile(np.eye(n), (3, 1)) * steps
    found = _values(function, at + np.concatenate([moves, -moves]))
    change = gap(found[: 3 * n] - found[3 * n :])
    first, second, coarse = (change / (2 * steps)).reshape(3, n, -1)
    resolved = abs(change[:n]) > RESOLVED * abs(found[:n])
    trusted = resolved & (abs(first - second) <= AGREEMENT * abs(first))
    taken = np.where(trusted, narrow[:, None], wide[:, None])
    return _finite(np.where(trusted, first, coarse)).T, taken.T


def hessian(function: Vector, at: Array, steps: Array) -> Array:
    """Return the second derivatives (n, n) of a single value, given a first difference's steps."""
    n, steps = len(at), WIDER * steps
    rows, columns = np.triu_indices(n)
    pairs = np.eye(n)[rows] + np.eye(n)[columns]
    found = _values(function, at + steps * np.vstack([pairs, -pairs, np.zeros(n)]))[:, 0]
    pair = np.zeros((n, n), int)
    pair[rows, columns] = pair[columns, rows] = np.arange(len(pairs))
    bends = (found[: len(pairs)] + found[len(pairs) : -1] - 2 * found[-1])[pair]
    own = linalg.diagonal(bends) / 4
    return _finite((bends - own[:, None] - own) / (2 * linalg.outer(steps, steps)))


def _values(function: Vector, points: Array) -> Array:
    """Return a row of values for each row of `points`, some of which may be outside the domain."""
    points = points if RECORDER.get() is None else lift(points)
    with excused(np.True_):
        return each(len(points), lambda i: function(points[i]))


def _finite(slopes: Array) -> Array:
    return np.where(np.isfinite(slopes), slopes, 0.0)
