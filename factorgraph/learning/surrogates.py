"""The forms that an expected log density takes, as a function of some entries of the parameters.

In each, `entries` comes from `Cells.entries`. Leading axes broadcast, and the terms along them add.
"""

from typing import NamedTuple

import numpy as np

from factorgraph.engine.tree import Array

#: In `entries`, a number that belongs to no parameter.
CONSTANT = -1


class Quadratic(NamedTuple):
    """``sum(gradient * D) - trace(left @ D @ right @ D.mT) / 2``, for a change D in `entries`.

    Attributes
    ----------
    entries, gradient
        (..., a, b).
    left, right
        (..., a, a) and (..., b, b), positive semidefinite.
    count
        How many occurrences the term sums, in all or by cell. It scales a restart's jumps.
    bound
        Whether the expected log density is sure to gain at least this much, as it is not after a
        step of Newton's method.
    maps
        Two matrices, if `left` and `right` are about ``maps[0] @ D @ maps[1]`` and not D itself.
        Most evaluations need only the gradient, and never apply them.
    """

    entries: np.ndarray
    gradient: np.ndarray
    left: np.ndarray
    right: np.ndarray
    count: Array = 1.0
    bound: bool = False
    maps: tuple[np.ndarray, np.ndarray] | None = None


class Scatter(NamedTuple):
    """``-(count * log det V + trace(inv(V) @ scatter)) / 2``, for the covariance V in `entries`.

    Attributes
    ----------
    entries, value, scatter
        (..., n, n), where `value` is V as it stands. Variances alone are a stack with n = 1.
    count
        (...).
    floor
        (..., n): variances at which the data can no longer tell V from zero.
    """

    entries: np.ndarray
    value: np.ndarray
    scatter: np.ndarray
    count: Array
    floor: np.ndarray | float = 0.0


class Disturbance(NamedTuple):
    """A `Scatter` by the sums of r r' and N, which hold where V is singular; see `adjoints`.

    Attributes
    ----------
    entries, value, squares, information
        (..., n, n). The gradient by V is half of `squares` less `information`.
    count, floor
        As for `Scatter`.
    """

    entries: np.ndarray
    value: np.ndarray
    squares: np.ndarray
    information: np.ndarray
    count: Array
    floor: np.ndarray | float = 0.0


class Counts(NamedTuple):
    """``sum(counts * log p)``, for the weights p in `entries`.

    Attributes
    ----------
    entries, counts
        (..., states).
    normalised
        Whether p sums to one along the last axis. Otherwise the graph is normalised as a whole.
    """

    entries: np.ndarray
    counts: np.ndarray
    normalised: bool = True


class Pinned(NamedTuple):
    """Entries whose gradient the statistics do not give. The evidence is differenced for them."""

    entries: np.ndarray


Surrogate = Quadratic | Scatter | Disturbance | Counts | Pinned
