"""An inward pass by Cholesky factorisation, for rows that all have noise and no modes.

It takes a tenth of the time of rotating the rows, and loses twice as many digits. So it measures
that loss as it goes, and declines where it is too great.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from factorgraph.engine.sharing import one_blas_thread
from factorgraph.messages.elimination import HALF_LOG_TWO_PI
from factorgraph.messages.rows import Conditional, Rows
from factorgraph.schedules.junction.gaussian.forest import GaussianForest
from factorgraph.schedules.junction.gaussian.passes import Inward

#: Right-hand sides of random signs, whose solutions tell how far round-off is magnified.
PROBES = 2
SIDES = 1 + PROBES
#: From this many variables on, LAPACK's triangular inverse repays the import of SciPy.
MANY_CELLS = 2000


class NormalEquations:
    """Where each product of two columns goes, among the matrices of a forest laid end to end.

    A clique of n cells has n rows of ``[A' A, A' b, probes]``.
    """

    def __init__(self, forest: GaussianForest) -> None:
        self.forest, cliques, cells = forest, forest.ordered, forest.layout.cells
        sizes = np.array([len(clique.cells) for clique in cliques])
        self._starts = np.concatenate([[0], np.cumsum(sizes * (sizes + SIDES))])
        firsts = np.cumsum(sizes) - sizes
        keys = np.concatenate([i * cells + clique.cells for i, clique in enumerate(cliques)])
        order = np.argsort(keys)
        self._places = []
        for source, home in zip(forest.sources, forest.homes, strict=True):
            wanted, n = home[:, None] * cells + source.cells, sizes[home, None]
            found = order[np.minimum(np.searchsorted(keys[order], wanted), len(keys) - 1)]
            column = found - firsts[home, None]
            places = (self._starts[home, None] + column * (n + SIDES))[..., None]
            places = places + np.concatenate([column, n], 1)[:, None]
            if (known := keys[found] != wanted).any():  # those land past the end, and are dropped
                places[known] = places[..., :-1].mT[known] = self._starts[-1]
            self._places.append(places.ravel())
        self._above = {}
        for clique, start, n in zip(cliques, self._starts, sizes, strict=False):
            for child, (columns, _) in zip(clique.children, clique.links, strict=True):
                across = np.concatenate([columns, np.arange(n, n + SIDES)])
                self._above[child] = ((start + columns * (n + SIDES))[:, None] + across).ravel()
        self._cells, every = keys % cells, np.repeat(np.arange(len(cliques)), sizes)
        within = np.arange(len(keys)) - firsts[every]
        self._diagonals = self._starts[every] + within * (sizes[every] + SIDES + 1)
        counts = np.array([clique.count for clique in cliques])
        home = np.repeat(np.arange(len(cliques)), counts)
        row = np.arange(len(home)) - (np.cumsum(counts) - counts)[home]
        self._own = np.concatenate([clique.cells[: clique.count] for clique in cliques])
        ends = self._starts[home] + row * (sizes[home] + SIDES)
        self._diagonal, self._probes = (
            ends + row,
            (ends + sizes[home])[:, None] + np.arange(1, SIDES),
        )
        self._signs = np.random.default_rng(0).choice([-1.0, 1.0], self._probes.shape)

    def inward(
        self, sources: Sequence[Rows], worst: float, damping: np.ndarray | None = None
    ) -> Inward | None:
        """Return the pass, or None if it would leave relative errors above `worst`.

        `damping` (batch, cells) is added to the diagonal. The weights are right only
        where the right-hand sides are zero.
        """
        if any(rows.exact.any() for rows in sources):
            return None
        if len(sources[0].values) > 1 or len(self._own) < MANY_CELLS:
            return self._inward(sources, worst, damping, _by_numpy)
        with one_blas_thread:
            return self._inward(sources, worst, damping, _by_lapack)

    def _inward(
        self,
        sources: Sequence[Rows],
        worst: float,
        damping: np.ndarray | None,
        invert: Callable[[np.ndarray], Any],
    ) -> Inward | None:
        batch = len(sources[0].values)
        store = np.zeros((batch, self._starts[-1] + 1))
        for rows, places in zip(sources, self._places, strict=True):
            _add(store, places, rows.values[..., :-1].mT @ rows.values)
        diagonal = np.zeros((batch, self.forest.layout.cells))
        _add(diagonal, self._cells, store[:, self._diagonals])
        diagonal = diagonal[:, self._own]
        store[:, self._probes] = np.sqrt(diagonal)[..., None] * self._signs
        if damping is not None:
            store[:, self._diagonal] += damping[:, self._own]
        found, pivots, probes = Inward(), [], []
        for clique, start, stop in zip(
            self.forest.ordered, self._starts, self._starts[1:], strict=False
        ):
            n, k = len(clique.cells), clique.count
            matrix = store[:, start:stop].reshape(batch, n, n + SIDES)
            if (root := invert(matrix[:, :k, :k])) is None:
                return None
            solved = root @ matrix[:, :k, k:]
            if n > k:
                _add(
                    store, self._above[clique], matrix[:, k:, k:] - solved[..., : n - k].mT @ solved
                )
            gain = -solved[..., : n - k + 1].mT @ root
            pivots.append(root.diagonal(0, 1, 2))
            probes.append(solved[..., -PROBES:])
            flat, leak = np.zeros((batch, k), bool), np.zeros((batch, n, k))
            found.conditionals[clique] = Conditional(
                -gain[:, -1], gain[:, :-1], gain[:, :-1], root, flat, leak
            )
        # This estimates the sum of the variances, each over what it would be given all the rest.
        inflation = (np.concatenate(probes, 1) ** 2).sum((1, 2)) / PROBES
        if not (inflation * np.finfo(float).eps < worst).all():
            return None
        total = (np.log(np.concatenate(pivots, 1)) + HALF_LOG_TWO_PI).sum(1)
        total += sum(rows.log_scale.sum((1, 2)) for rows in sources)
        found.weights = [total[:, None], *np.zeros((len(self.forest.roots) - 1, batch, 1))]
        return found


def squared_columns(forest: GaussianForest, sources: Sequence[Rows]) -> np.ndarray:
    """Return the diagonal of ``A' A`` for the rows with noise, (batch, cells)."""
    found = np.zeros((len(sources[0].values), forest.layout.cells))
    for source, rows in zip(forest.sources, sources, strict=True):
        matrix = rows.values[..., :-1]
        if rows.exact.any():
            matrix = np.where(rows.exact[..., None], 0.0, matrix)
        _add(found, source.cells.ravel(), np.einsum("...ij,...ij->...j", matrix, matrix))
    return found


def _add(store: np.ndarray, places: np.ndarray, values: np.ndarray) -> None:
    """Add each member's values at some places in its row, which may repeat."""
    if len(store) > 1:
        places = (np.arange(0, store.size, store.shape[1])[:, None] + places).ravel()
    np.add.at(store.reshape(-1), places, values.reshape(-1))


def _by_numpy(matrix: np.ndarray) -> Any:
    """Return the inverse of the lower Cholesky factor, or None if there is none."""
    try:
        return np.linalg.inv(np.linalg.cholesky(matrix).mT).mT
    except np.linalg.LinAlgError:
        return None


def _by_lapack(matrix: np.ndarray) -> Any:
    from scipy.linalg import lapack

    factor, failed = lapack.dpotrf(matrix[0], lower=True)
    return None if failed else lapack.dtrtri(factor, lower=True, overwrite_c=True)[0][None]
