"""The curvature of the `Quadratic` terms, pooled over all factors, and the steps that it gives."""

from collections.abc import Sequence

import numpy as np

from factorgraph.engine import linalg
from factorgraph.learning.surrogates import Quadratic
from factorgraph.schedules.fitting.terms import TINY, claimed, pooled
from factorgraph.schedules.fitting.vector import ComputedSlopes

#: Up to this many unknowns a least-squares step is solved directly, and beyond by iteration.
DIRECT = 400
#: Shortens a step, never the estimate, along directions that the data do not tell apart.
DAMPING = 1e-13
#: Nor do they where parameters act through computed values, whose slopes are less exact.
COMPUTED_DAMPING = 1e-7


class LeastSquares:
    """Some terms, less ``ridge * theta**2 / 2``, as a function of the `free` entries.

    Attributes
    ----------
    curvature
        The diagonal of their Hessian, for every entry of the parameters.
    """

    def __init__(
        self,
        terms: Sequence[Quadratic],
        slopes: ComputedSlopes,
        free: np.ndarray,
        ridge: np.ndarray,
    ) -> None:
        self._terms, self._slopes = [_compact(term) for term in terms], slopes
        self._ridge, self._size, p = ridge, slopes.size, len(free)
        curvature, self._count = np.zeros(self._size), np.zeros(p)
        for term in self._terms:
            diagonal = linalg.outer(linalg.diagonal(term.left), linalg.diagonal(term.right))
            curvature += pooled(self._size, term.entries, diagonal)
            self._count += term.count * slopes.behind(claimed(self._size, [term]))
        self.curvature = curvature[:p] + ridge + curvature[slopes.computed] @ slopes.matrix**2
        self._chosen = chosen = np.flatnonzero(free & (self.curvature > TINY))
        self._scale, self._inverse = self.curvature[chosen] ** -0.5, None
        self._damping = COMPUTED_DAMPING if len(slopes.computed) else DAMPING
        if 0 < len(chosen) <= DIRECT:
            inverse = np.linalg.inv(self._hessian() + self._damping * np.eye(len(chosen)))
            self._inverse = inverse * self._scale * self._scale[:, None]

    @property
    def spread(self) -> np.ndarray:
        """How far one occurrence of the data would leave each entry uncertain."""
        found = np.zeros(len(self._count))
        found[self._chosen] = np.sqrt(self._count[self._chosen]) * self._scale
        return found

    def add_step(self, gradient: np.ndarray, out: np.ndarray) -> None:
        """Add the change that a gradient calls for. What the data never touch stays as it is."""
        if self._inverse is not None:
            out[self._chosen] += self._inverse @ gradient[self._chosen]
        elif len(self._chosen):
            out[self._chosen] += self._scale * self._iterated(self._scale * gradient[self._chosen])

    def _moves(self, changes: np.ndarray) -> np.ndarray:
        """Return the changes (k, size + 1) in the extended vector, for k scaled changes."""
        found, p = np.zeros((len(changes), self._size + 1)), len(self._ridge)
        found[:, self._chosen] = changes * self._scale
        found[:, self._slopes.computed] = found[:, :p] @ self._slopes.matrix.T
        return found

    def _hessian(self) -> np.ndarray:
        moves = self._moves(np.eye(len(self._chosen)))
        found = np.diag(self._ridge[self._chosen] * self._scale**2)
        for entries, _, left, right, *_ in self._terms:
            felt = np.flatnonzero(moves[:, np.unique(entries)].any(1))
            if len(felt):
                D = moves[felt][:, entries]
                pulled = left @ D @ right
                D = np.broadcast_to(D, pulled.shape).reshape(len(felt), -1)
                found[felt[:, None], felt] += D @ pulled.reshape(len(felt), -1).T
        return found

    def _iterated(self, target: np.ndarray) -> np.ndarray:
        from scipy.sparse.linalg import LinearOperator, cg

        slopes, p = self._slopes, len(self._ridge)

        def times(vector: np.ndarray) -> np.ndarray:
            (change,), found = self._moves(vector[None]), np.zeros(self._size)
            for entries, _, left, right, *_ in self._terms:
                found += pooled(self._size, entries, left @ change[entries] @ right)
            found = found[:p] + found[slopes.computed] @ slopes.matrix + self._ridge * change[:p]
            return self._scale * found[self._chosen] + self._damping * vector

        # Every iterate gains, so a solve that stops short still makes a valid step.
        operator = LinearOperator((len(target),) * 2, times, dtype=float)
        return cg(operator, target, rtol=1e-10, maxiter=500)[0]


def _compact(term: Quadratic) -> Quadratic:
    """Return a term's curvature with every leading axis, summed where only `right` varies."""
    lead = np.broadcast_shapes(*(x.shape[:-2] for x in term[:4]))
    steady = np.broadcast_shapes(term.entries.shape[:-2], term.left.shape[:-2], (1,) * len(lead))
    axes = tuple(i for i, n in enumerate(steady) if n == 1)
    right = np.broadcast_to(term.right, lead + term.right.shape[-2:]).sum(axes, keepdims=True)
    entries = term.entries.reshape((1,) * (right.ndim - term.entries.ndim) + term.entries.shape)
    return term._replace(entries=entries, right=right)
