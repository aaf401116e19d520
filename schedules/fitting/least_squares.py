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
        self._terms, self._slopes = [*map(_curvature, terms)], slopes
        self._ridge, self._size, p = ridge, slopes.size, len(free)
        curvature = np.zeros(self._size)
        for entries, _, left, right, *_ in self._terms:
            diagonal = linalg.outer(left.diagonal(0, -2, -1), right.diagonal(0, -2, -1))
            curvature += pooled(self._size, entries, diagonal)
        self.curvature = curvature[:p] + ridge + curvature[slopes.computed] @ slopes.matrix**2
        self._chosen = chosen = (free & (self.curvature > TINY)).nonzero()[0]
        self._scale, self._inverse = self.curvature[chosen] ** -0.5, None
        self._damping = COMPUTED_DAMPING if len(slopes.computed) else DAMPING
        if 0 < len(chosen) <= DIRECT:
            self._inverse = np.linalg.inv(self._hessian()) * self._scale * self._scale[:, None]

    @property
    def spread(self) -> np.ndarray:
        """How far one occurrence of the data would leave each entry uncertain."""
        count, found = np.zeros((2, len(self._ridge)))
        for term in self._terms:
            count += np.sum(term.count) * self._slopes.behind(claimed(self._size, [term]))
        found[self._chosen] = np.sqrt(count[self._chosen]) * self._scale
        return found

    def add_step(self, gradient: np.ndarray, out: np.ndarray) -> None:
        """Add the change that a gradient calls for. What the data never touch stays as it is."""
        if self._inverse is not None:
            out[self._chosen] += self._inverse.dot(gradient[self._chosen])
        elif len(self._chosen):
            out[self._chosen] += self._scale * self._iterated(self._scale * gradient[self._chosen])

    def _moves(self, changes: np.ndarray) -> np.ndarray:
        """Return the changes (k, size + 1) in the extended vector, for k scaled changes."""
        found, p = np.zeros((len(changes), self._size + 1)), len(self._ridge)
        found[:, self._chosen] = changes * self._scale
        found[:, self._slopes.computed] = found[:, :p] @ self._slopes.matrix.T
        return found

    def _hessian(self) -> np.ndarray:
        """Return the damped Hessian by the chosen entries, each scaled to a curvature of one."""
        eye = np.eye(len(self._chosen))
        moves = self._moves(eye)
        found = eye * (self._ridge[self._chosen] * self._scale**2 + self._damping)
        touches = moves[:, :-1] != 0
        for term in self._terms:
            felt = (touches @ claimed(self._size, [term])).nonzero()[0]
            if n := len(felt):
                D = moves.take(felt, 0).take(term.entries, 1)
                pulled = term.left @ D @ term.right
                D = D if D.shape == pulled.shape else np.broadcast_to(D, pulled.shape)
                found[felt[:, None], felt] += D.reshape(n, -1) @ pulled.reshape(n, -1).T
        return found

    def _iterated(self, target: np.ndarray) -> np.ndarray:
        from scipy.sparse.linalg import LinearOperator, cg

        def times(vector: np.ndarray) -> np.ndarray:
            (change,), found = self._moves(vector[None]), np.zeros(self._size)
            for entries, _, left, right, *_ in self._terms:
                found += pooled(self._size, entries, left @ change[entries] @ right)
            found = self._slopes.pulled(found) + self._ridge * change[: len(self._ridge)]
            return self._scale * found[self._chosen] + self._damping * vector

        # Every iterate gains, so a solve that stops short still makes a valid step.
        operator = LinearOperator((len(target),) * 2, times, dtype=float)
        return cg(operator, target, rtol=1e-10, maxiter=500)[0]


def _curvature(term: Quadratic) -> Quadratic:
    """Return a term's curvature by its entries, summed along the axes where only `right` varies.

    Its `entries` get every leading axis.
    """
    entries, gradient, left, right, count, bound, maps = term
    if maps is not None:
        left, right = maps[0].mT @ left @ maps[0], maps[1] @ right @ maps[1].mT
    if max(entries.ndim, gradient.ndim, left.ndim, right.ndim) > 2:
        lead = np.broadcast(*(x[..., :1, :1] for x in (entries, gradient, left, right))).shape[:-2]
        entries = entries.reshape((1,) * (len(lead) + 2 - entries.ndim) + entries.shape)
        steady = np.broadcast(entries[..., :1, :1], left[..., :1, :1]).shape[:-2]
        axes = tuple(i for i, n in enumerate(steady) if n == 1)
        right = np.add.reduce(right + np.zeros((*lead, 1, 1)), axes, keepdims=True)
    return Quadratic(entries, gradient, left, right, count, bound)
