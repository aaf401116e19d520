"""An affine expression as a matrix on the regressors, and how its parameters move that matrix."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from factorgraph.engine.linalg import join, outer
from factorgraph.engine.tree import Array
from factorgraph.expressions import Affine, Coefficient, Term
from factorgraph.learning.cells import Cells, has_parameters, identity
from factorgraph.learning.surrogates import CONSTANT, Quadratic
from factorgraph.messages.gaussian import Gaussian


def second_moment(a: Gaussian, b: Gaussian) -> Array:
    """Return ``E[a b']``, (..., n, m)."""
    product = outer(a.mean, b.mean)
    return product + a.cross(b) if a.roots.keys() & b.roots.keys() else product


class _Link(NamedTuple):
    """One linear map within a term, and the parameters' entries in it if there are any."""

    matrix: np.ndarray
    entries: np.ndarray | None = None


class Design:
    """The terms of an expression that hold parameters, as ``matrix @ regressors``.

    Parameters
    ----------
    expression
        A port of the factor.
    cells
        As `surrogates` gets them.
    size
        The number of components of the expression.
    minus
        Another port, to subtract.

    Attributes
    ----------
    matrix
        (cells, size, regressors).
    linear
        Whether no term multiplies one parameter by another.
    """

    def __init__(
        self, expression: Affine, cells: Cells, size: int, minus: Affine | None = None
    ) -> None:
        self._cells = cells
        sizes = [ref.variable.size for ref in cells.grid.regressors.values()]
        self._starts = dict(
            zip(cells.grid.regressors, itertools.accumulate([0, *sizes]), strict=False)
        )
        self._basis = np.eye(sum(sizes) + 1)
        self.matrix = np.zeros((size, len(self._basis)))
        self.linear = True
        # The matrix moves by ``after @ change @ before`` for each array that holds parameters.
        self._places: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        signed = [(1.0, term) for term in expression.terms]
        signed += [(-1.0, term) for term in (minus.terms if minus else ())]
        for sign, term in signed:
            if not has_parameters(term):
                continue
            links = list(self._links(term))
            links.append(_Link(sign * _widening(links[-1].matrix.shape[-2], size)))
            matrices = [link.matrix for link in links]
            partial = list(itertools.accumulate(matrices, _then))
            self.matrix = self.matrix + partial[-1]
            self.linear &= sum(link.entries is not None for link in links) == 1
            self._places += [
                (functools.reduce(_then, matrices[i + 1 :]), link.entries, partial[i - 1])
                for i, link in enumerate(links)
                if link.entries is not None
            ]

    @classmethod
    def of(cls, expression: Affine, cells: Cells, size: int, minus: Affine) -> "Design":
        """Return a design for `quadratic` and `reached`, which one fit reuses if it is linear."""
        known = cells.kept.get((expression, minus))
        if known is None or not known.linear:
            known = cells.kept[expression, minus] = cls(expression, cells, size, minus)
        known._cells = cells
        return known

    @property
    def learns(self) -> bool:
        """Whether the expression holds any parameter."""
        return bool(self._places)

    def quadratic(
        self, gradient: np.ndarray, left: np.ndarray, right: np.ndarray, bound: bool = False
    ) -> list[Quadratic]:
        """Return a `Quadratic` in `matrix`, of shapes (cells, ...), as one in the parameters."""
        if not self._places:
            return []
        after, entries, before = self._blocks
        gradient, bound = after.mT @ gradient @ before.mT, bound and self.linear
        return [
            Quadratic(entries, gradient, left, right, self._cells.count, bound, (after, before))
        ]

    def reached(self, rows: np.ndarray) -> np.ndarray:
        """Return the entries that can change ``rows @ matrix``, for `rows` (cells, k, size)."""
        if not self._places:
            return np.zeros(0, int)
        after, entries, _ = self._blocks
        felt = (abs(rows @ after) > 1e-9 * (abs(rows) @ abs(after))).any(-2)
        return np.where(felt[..., None], entries, CONSTANT)

    @functools.cached_property
    def _blocks(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return all the places as one, whose entries are block diagonal."""
        if len(self._places) == 1:
            return self._places[0]
        after, entries, before = zip(*self._places, strict=True)
        lead = np.broadcast_shapes(*(each.shape[:-2] for each in entries))
        ends = np.cumsum([(0, 0), *(each.shape[-2:] for each in entries)], 0)
        blocks = np.full((*lead, *ends[-1]), CONSTANT)
        for each, (top, left), (bottom, right) in zip(entries, ends, ends[1:], strict=False):
            blocks[..., top:bottom, left:right] = each
        return join(after, -1, 2), blocks, join(before, -2, 2)

    def _links(self, term: Term) -> Iterator[_Link]:
        operations, source = term
        if isinstance(source, Coefficient):
            yield _Link(self._basis[-1:])
            link = self._link(
                source, lambda x, _: x[..., None] if source.shape else x[..., None, None]
            )
        else:
            start = self._starts[identity(source)]
            link = _Link(self._basis[start : start + source.variable.size])
        yield link
        for kind, by in operations:
            size = link.matrix.shape[-2]
            if kind == "[]":
                link = _Link(np.eye(size)[list(by)])
            else:
                if by.shape:
                    wanted = by.shape[0 if kind == "right @" else -1]
                    yield _Link(_widening(size, size := max(size, wanted)))
                link = self._link(by, functools.partial(_as_matrix, kind, len(by.shape), size))
            yield link

    def _link(self, which: Coefficient, shaped: Callable[..., np.ndarray]) -> _Link:
        entries = shaped(self._cells.entries(which), CONSTANT) if which.parameters else None
        return _Link(shaped(self._cells.value(which), 0.0), entries)


def _as_matrix(kind: str, rank: int, size: int, array: np.ndarray, blank: float) -> np.ndarray:
    if kind == "*" or not rank:
        column = array[..., None] if rank else array[..., None, None]
        return np.where(np.eye(size, dtype=bool), column, blank)
    return array[..., None, :] if rank == 1 else array.mT if kind == "right @" else array


def _widening(size: int, wanted: int) -> np.ndarray:
    """Return the map that broadcasts one component to all, or else the identity."""
    return np.eye(size) if size == wanted else np.ones((wanted, 1))


def _then(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return second @ first
