"""Central differences, for functions that cannot be recorded. Each takes and returns a vector."""

from collections.abc import Callable

import numpy as np

from factorgraph.engine import linalg
from factorgraph.engine.control import cond, each
from factorgraph.engine.tree import Array
from factorgraph.engine.user_code.auditing import excused

#: The step of a central difference, as a share of the size of the argument.
STEP = 1e-5
#: A difference below this share of the values is mostly round-off.
RESOLVED = 1e-9
#: How closely differences at two steps must agree to be trusted.
AGREEMENT = 1e-4
#: A step that is at least this share of the absolute one is not checked against others.
SIMILAR = 1e-2
#: How much wider than a first difference's step a second difference's is.
WIDER = 30.0

Vector = Callable[[Array], Array]


def jacobian(
    function: Vector, at: Array, spread: Array = 0.0, gap: Vector = lambda x: x
) -> tuple[Array, Array]:
    """Return the Jacobian (m, n) at a point (n,), and the step for each of its entries.

    The step follows `spread`, or failing that the argument's own size, so that units do not
    matter. Where that is lost in round-off, as beside zero, an absolute step serves.
    `gap` maps differences (m,) of values, such as angles, to their short form.
    """
    narrow = STEP * np.where(spread > 0, spread, abs(at))
    wide = np.maximum(STEP, RESOLVED * abs(at))

    def column(i: Array) -> tuple[Array, Array]:
        def slopes(step: Array) -> tuple[Array, Array]:
            move = np.where(np.arange(len(at)) == i, step, 0.0)
            ahead, behind = function(at + move), function(at - move)
            change = gap(ahead - behind)
            return change / (2 * step), abs(change) > RESOLVED * abs(ahead)

        def checked() -> tuple[Array, Array]:
            trusted = resolved & (abs(first - slopes(0.7 * narrow[i])[0]) <= AGREEMENT * abs(first))
            coarse = cond(trusted.all(), lambda: first, lambda: slopes(wide[i])[0])
            return np.where(trusted, first, coarse), np.where(trusted, narrow[i], wide[i])

        first, resolved = slopes(narrow[i])
        enough = (narrow[i] >= SIMILAR * wide[i]) & (resolved | (first == 0)).all()
        return cond(enough, lambda: (first, np.full(len(first), 1.0) * narrow[i]), checked)

    with excused(np.True_):  # a step may leave the function's domain
        found, steps = each(len(at), column)
    return _finite(found).T, steps.T


def hessian(function: Vector, at: Array, steps: Array) -> Array:
    """Return the second derivatives (n, n) of a single value, given a first difference's steps."""
    n, steps = len(at), WIDER * steps
    rows, columns = np.triu_indices(n)
    pairs = np.eye(n)[rows] + np.eye(n)[columns]
    points = at + steps * np.vstack([pairs, -pairs, np.zeros(n)])
    with excused(np.True_):
        found = each(len(points), lambda i: function(points[i]))[:, 0]
    pair = np.zeros((n, n), int)
    pair[rows, columns] = pair[columns, rows] = np.arange(len(pairs))
    bends = (found[: len(pairs)] + found[len(pairs) : -1] - 2 * found[-1])[pair]
    own = linalg.diagonal(bends) / 4
    return _finite((bends - own[:, None] - own) / (2 * linalg.outer(steps, steps)))


def _finite(slopes: Array) -> Array:
    return np.where(np.isfinite(slopes), slopes, 0.0)
