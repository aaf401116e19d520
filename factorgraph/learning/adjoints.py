"""How the log evidence responds to a shift of a Gaussian's mean: the disturbance smoother.

Add a vector d to the noise of a factor ``out = mean + noise``. At d = 0 the log evidence has a
gradient r and a Hessian -N, and the posterior mean of any x moves by ``d @ D``. Then::

    by the noise's covariance     (r r' - N) / 2
    by a matrix A in ``A @ x``    r E[x]' + D

These are Fisher's identity with ``inv(cov) @ noise`` carried as one quantity, so they hold where
the covariance is singular or zero (Koopman and Shephard 1992). r and N pass backward through the
equations of `messages.elimination`, whose flat and exact readings need no further care.
"""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from factorgraph.engine import linalg
from factorgraph.engine.control import steady
from factorgraph.engine.tree import Array
from factorgraph.messages.elimination import Factors
from factorgraph.messages.gaussian import SETTLED, Gaussian


class Displacement(NamedTuple):
    """The source of a shift. A Gaussian's root for it is a derivative, and adds no variance."""

    of: Hashable


class Adjoint(NamedTuple):
    """The r (d,) and N (d, d) of a shift, and its D (d, q) for some vector if that is wanted."""

    gradient: Array
    information: Array
    response: Array = None

    def settling(self) -> "Adjoint":
        """Return the same, marking the matrices as ones that may reach a steady state."""
        r, N, D = self

        def slack(rows: Array) -> Array:
            return SETTLED * np.sqrt(abs(linalg.outer(linalg.diagonal(N), rows)))

        # D is about a source, whose entries have unit variance.
        response = D if D is None else steady(D, lambda: slack(np.ones(D.shape[-1])))
        return Adjoint(r, steady(N, lambda: slack(linalg.diagonal(N))), response)


def shifted(vector: Gaussian, slopes: Mapping[Hashable, Array]) -> Gaussian:
    """Return a vector that also moves with some shifts, by the given derivatives."""
    return Gaussian(vector.mean, {**vector.roots, **slopes}, vector.extent, vector.flat)


def slopes_of(vector: Gaussian) -> dict[Hashable, Array]:
    """Return a vector's derivative by each shift that moves it."""
    return {key: root for key, root in vector.roots.items() if isinstance(key, Displacement)}


def unshifted(vector: Gaussian) -> Gaussian:
    """Return a vector without its shifts."""

    def random(roots: Mapping[Hashable, Array]) -> dict[Hashable, Array]:
        return {key: root for key, root in roots.items() if not isinstance(key, Displacement)}

    extent = vector.extent._replace(roots=random(vector.extent.roots))
    return Gaussian(vector.mean, random(vector.roots), extent, vector.flat)


def pulled_back(
    factors: Factors,
    surprise: Array,
    later: Adjoint | None,
    residual: Array,
    kept: Array,
    others: Array,
) -> Adjoint:
    """Return the adjoint of a shift that comes before a conditioning.

    Parameters
    ----------
    factors, surprise
        The conditioning's matrices, and its `Update.innovation`.
    later
        The adjoint of the kept vector's mean, with the response of its source; None at the end.
    residual, kept, others
        The derivatives of those vectors by the shift. The response is that of `others`, if any.
    """
    moved = -(residual @ factors.whitener)  # the innovations
    felt = np.where(factors.random, moved, 0.0)
    r, N = -np.matvec(felt, surprise), felt @ felt.mT
    D = None if others is None else others + moved @ factors.pull
    if later is not None:
        L = kept + moved @ factors.gain
        r, N = r + np.matvec(L, later.gradient), N + L @ (later.information @ L.mT)
        D = None if others is None else D + L @ (later.response @ factors.carry)
    return Adjoint(r, N, D)
