"""Gaussian messages, as affine functions of independent sources of noise.

``x = mean + sum(z[s] @ roots[s])``, where each entry of a source z is standard normal or flat.
Messages that share a source are correlated through it, so affine rules read like their equations
and singular noise is nothing special. Leading axes, one for each mode, broadcast.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from factorgraph.engine import linalg
from factorgraph.engine.control import cond, steady
from factorgraph.engine.tree import Array, Record

#: The source of a rule's own noise, until the schedule gives it a name.
OWN = "own"
#: The source behind the message that arrives from the step before.
PAST = "past"
#: An entry that cancels to this share of the terms that made it is round-off, and counts as zero.
CANCELLED = 1e-13
#: An entry of a flat direction that cancels to this share of its terms may yet be round-off.
FAINT = 1e-6
#: A covariance that stays within this share of one value has settled, to round-off.
SETTLED = 2e-13


class Extent(NamedTuple):
    """A Gaussian's arrays as they would be had no term cancelled: the yardstick for round-off."""

    mean: Array
    roots: dict[Hashable, Array]
    spread: Array


@dataclass(frozen=True)
class Gaussian(Record):
    """A random vector: `mean` (..., n), and for each source of k entries a root (..., k, n).

    `flat` marks, for the sources that have any, the entries (..., k) that are flat. It supports
    ``+`` and ``-`` with arrays or others, and the linear maps `times`, `scaled` and `[]`.
    """

    mean: Array
    roots: dict[Hashable, Array]
    extent: Extent
    flat: dict[Hashable, Array] = field(default_factory=dict)
    arrays = ("mean", "roots", "extent", "flat")
    __array_ufunc__ = None

    @classmethod
    def of(
        cls,
        mean: Array,
        roots: Mapping[Hashable, Array] | None = None,
        flat: Mapping[Hashable, Array] | None = None,
    ) -> "Gaussian":
        """Return the vector with this mean and these roots. Without roots it is a constant."""
        sizes = {source: abs(root) for source, root in (roots or {}).items()}
        spread = total([size.sum(-2) for size in sizes.values()], np.zeros(mean.shape[-1]))
        return cls(mean, dict(roots or {}), Extent(abs(mean), sizes, spread), dict(flat or {}))

    @classmethod
    def standard(cls, size: int, source: Hashable = OWN) -> "Gaussian":
        """Return a standard normal source itself. A vector's root on it is a slope by it."""
        return cls.of(np.zeros(size), {source: np.eye(size)})

    @classmethod
    def noise(cls, cov: Array) -> "Gaussian":
        """Return a rule's own zero-mean noise, of any rank."""
        return cls.of(np.zeros(cov.shape[-1]), {OWN: linalg.root(cov)})

    @property
    def size(self) -> int:
        """The number of components."""
        return self.mean.shape[-1]

    @property
    def cov(self) -> Array:
        """The covariance, apart from any flat directions."""
        return self.cross(self)

    @property
    def free(self) -> Array:
        """A matrix that spans the flat directions; None where there can be none."""
        parts = [
            cleared(self.roots[s], self.extent.roots[s]) * f[..., None]
            for s, f in self.flat.items()
        ]
        return total([part.mT @ part for part in parts], None)

    def cross(
        self, other: "Gaussian", product: Callable[..., Array] = lambda a, b: a.mT @ b
    ) -> Array:
        """Return the covariance (..., n, m) with another vector, apart from flat directions."""
        parts = [
            product(root * ~self.flat[s][..., None] if s in self.flat else root, other.roots[s])
            for s, root in reversed(self.roots.items())  # the newest are constant: sum them first
            if s in other.roots
        ]
        return total(parts, np.zeros((self.size, other.size)))

    def rows(self) -> tuple[Array, Array, Array]:
        """Return all the sources' roots end to end, their extents, and which rows are flat."""
        masks = [self.flat.get(s, np.zeros(root.shape[-2], bool)) for s, root in self.roots.items()]
        roots, extent = (linalg.join([*x.values()], -2, 2) for x in (self.roots, self.extent.roots))
        return roots, extent, linalg.join(masks, -1)

    def times(self, A: Array) -> "Gaussian":
        """Return ``A @ self``, for A of shape (..., m, n)."""
        return self._mapped(lambda rows: rows @ A.mT, lambda rows: rows @ abs(A).mT)

    def scaled(self, by: Array) -> "Gaussian":
        """Return ``by * self``, for `by` of shape (..., n) or (..., 1)."""
        by = by[..., None, :]
        return self._mapped(lambda rows: rows * by, lambda rows: rows * abs(by))

    def __getitem__(self, components: slice | Sequence[int]) -> "Gaussian":
        return self._mapped(*[lambda rows: rows[..., components]] * 2)

    def __neg__(self) -> "Gaussian":
        return self._mapped(operator.neg, lambda rows: rows)

    def __add__(self, other: Any) -> "Gaussian":
        mine = self.extent
        if not isinstance(other, Gaussian):
            extent = mine._replace(mean=mine.mean + abs(other))
            return Gaussian(self.mean + other, self.roots, extent, self.flat)
        its = other.extent
        extent = Extent(
            mine.mean + its.mean, _sums(mine.roots, its.roots), mine.spread + its.spread
        )
        return Gaussian(
            self.mean + other.mean, _sums(self.roots, other.roots), extent, self.flat | other.flat
        )

    __radd__ = __add__

    def __sub__(self, other: Any) -> "Gaussian":
        return self + -other

    def __rsub__(self, other: Any) -> "Gaussian":
        return -self + other

    def named(self, source: Hashable) -> "Gaussian":
        """Return the vector with a rule's `OWN` noise under a name that no other source has."""

        def renamed(roots: dict[Hashable, Array]) -> dict[Hashable, Array]:
            return {source if key == OWN else key: root for key, root in roots.items()}

        def reined(source: Hashable, size: Array) -> Array:
            # Along a chain of definitions the extents would outgrow the values. They may still
            # show what is round-off, and what little of a flat direction survives a cancellation.
            value, faint = abs(self.roots[source]), cleared(self.roots[source], size) == 0
            if source in self.flat:
                faint = faint | (self.flat[source][..., None] & (value < FAINT * size))
            return np.minimum(size, value * np.where(faint, 2 / CANCELLED, 1e3))

        sizes = {source: reined(source, size) for source, size in self.extent.roots.items()}
        extent = self.extent._replace(roots=renamed(sizes))
        return Gaussian(self.mean, renamed(self.roots), extent, self.flat)

    def _mapped(
        self, linear: Callable[[Array], Array], bound: Callable[[Array], Array]
    ) -> "Gaussian":
        def vector(function: Callable[[Array], Array], entries: Array) -> Array:
            return function(entries[..., None, :])[..., 0, :]

        mean, sizes, spread = self.extent
        extent = Extent(
            vector(bound, mean), {s: bound(u) for s, u in sizes.items()}, vector(bound, spread)
        )
        roots = {source: linear(root) for source, root in self.roots.items()}
        return Gaussian(vector(linear, self.mean), roots, extent, self.flat)


class Root(NamedTuple):
    """A Gaussian on a source of its own size: `root` (..., n, n) is upper triangular.

    `flat` (..., n) marks the flat entries of the source, or is None where there can be none. Their
    rows are pivoted: with any of them, `root` is triangular only in an order that puts them first.
    Without modes, a chain whose exact readings use up all its noise keeps a root of any form.
    """

    mean: Array
    root: Array
    flat: Array = None

    def settling(self) -> "Root":
        """Return the same, marking the root as one that may reach a steady state."""
        return Root(self.mean, _settling(self.root), steady(self.flat))

    def on(self, source: Hashable) -> Gaussian:
        """Return the vector, with a name for its source."""
        flat = {} if self.flat is None else {source: self.flat}
        return Gaussian.of(self.mean, {source: self.root}, flat)

    def inverse(self) -> Array:
        """Return the matrix that takes a deviation to its source, for a triangular root."""
        pivots = linalg.diagonal(self.root)
        invert = linalg.upper_inverse if self.flat is None else linalg.triangular_inverse
        return np.where((pivots != 0)[..., None, :], invert(self.root), 0.0)

    def prior(self) -> "Moments":
        """Return the moments of the source when nothing more is known."""
        n = self.root.shape[-2]
        if self.flat is None:
            return Moments(np.zeros(n), np.eye(n))
        return Moments(
            np.zeros(n), np.eye(n) * ~self.flat[..., None], np.eye(n) * self.flat[..., None]
        )

    def moments(self, source: "Moments | Rooted | None" = None) -> "Moments":
        """Return the moments of the vector, given those of its source if they have changed."""
        if source is None and self.flat is None:
            return Moments(self.mean, linalg.gram(self.root))
        return (source or self.prior()).through(self.root, self.mean)


class Moments(NamedTuple):
    """A mean (..., n) and covariance (..., n, n), and a matrix that spans any flat directions."""

    mean: Array
    cov: Array
    free: Array = None

    def through(self, G: Array, offset: Array) -> "Moments":
        """Return the moments of ``offset + self @ G``."""
        return Moments(
            offset + np.vecmat(self.mean, G), G.mT @ (self.cov @ G), free_through(self.free, G)
        )

    def part(self, chosen: slice | Sequence[int]) -> "Moments":
        """Return the moments of some components."""
        mean, *matrices = self
        return Moments(
            mean[..., chosen],
            *(m if m is None else m[..., chosen, :][..., chosen] for m in matrices),
        )


@dataclass(frozen=True)
class Rooted(Record):
    """`Moments` with a root in place of the covariance.

    It keeps small variances that lie at an angle to large ones, which a covariance rounds away.
    """

    mean: Array
    root: Array
    free: Array = None
    arrays = ("mean", "root", "free")

    @classmethod
    def of(cls, moments: Moments) -> "Rooted":
        """Return the same belief by its root."""
        return cls(moments.mean, linalg.cholesky(moments.cov), moments.free)

    @property
    def cov(self) -> Array:
        """The covariance."""
        return linalg.gram(self.root)

    def settling(self) -> "Rooted":
        """Return the same, marking the root as one that may reach a steady state."""
        return Rooted(self.mean, _settling(self.root), steady(self.free))

    def through(self, G: Array, offset: Array) -> Moments:
        """Return the moments of ``offset + self @ G``."""
        cov = linalg.gram(self.root @ G)
        return Moments(offset + np.vecmat(self.mean, G), cov, free_through(self.free, G))


def _settling(root: Array) -> Array:
    return steady(root, lambda: SETTLED * abs(linalg.diagonal(root))[..., None, :])


def anchored(parts: Any) -> Any:
    """Return the same `Moments` or `Rooted`, with nothing along any flat directions.

    What lies along them means nothing, and would otherwise grow from step to step.
    """
    mean, free, rooted = parts.mean, parts.free, isinstance(parts, Rooted)
    spread, proper = parts.root if rooted else parts.cov, (free == 0).all()

    def projected() -> tuple[Array, Array, Array]:
        unit = free / np.maximum(abs(free).max((-2, -1), keepdims=True), 1e-300)
        rows = linalg.cholesky(unit, 1e-10 * linalg.diagonal(unit))
        live = linalg.diagonal(rows)[..., None, :] > 0
        G = np.eye(rows.shape[-1]) - np.where(live, linalg.upper_inverse(rows), 0.0) @ rows
        return G, spread @ G if rooted else G.mT @ (spread @ G), unit

    # The mean has a branch of its own, so that a batch can share the matrices.
    G, *matrices = cond(proper, lambda: (np.eye(mean.shape[-1]), spread, free), projected)
    return type(parts)(cond(proper, lambda: mean, lambda: np.vecmat(mean, G)), *matrices)


def free_through(free: Array, G: Array) -> Array:
    """Return the flat directions of ``z @ G``, given those of z."""
    if free is None:
        return None
    return cond(
        (free == 0).all(),
        lambda: np.zeros((G.shape[-1],) * 2),
        lambda: cleared(G.mT @ (free @ G), abs(G).mT @ (abs(free) @ abs(G))),
    )


def gaussian(value: Any) -> Gaussian:
    """Return a Gaussian as it is, and an array as a constant one."""
    return value if isinstance(value, Gaussian) else Gaussian.of(value)


def stack(parts: Sequence[Gaussian]) -> Gaussian:
    """Return several vectors end to end."""
    if len(parts) == 1:
        return parts[0]
    if not parts:
        return Gaussian.of(np.zeros(0))
    depth = {source: root.shape[-2] for part in parts for source, root in part.roots.items()}

    def blocks(groups: Sequence[Mapping[Hashable, Array]]) -> dict[Hashable, Array]:
        found = {}
        for source, k in depth.items():
            pieces = []
            having = [
                (source in group, group, part) for group, part in zip(groups, parts, strict=True)
            ]
            for has, run in itertools.groupby(having, operator.itemgetter(0)):
                if has:
                    pieces += [group[source] for _, group, _ in run]
                else:
                    pieces.append(np.zeros((k, sum(part.size for *_, part in run))))
            found[source] = linalg.join(pieces, -1, 2)
        return found

    means, sizes, spreads = zip(*(part.extent for part in parts), strict=True)
    return Gaussian(
        linalg.join([part.mean for part in parts], -1),
        blocks([part.roots for part in parts]),
        Extent(linalg.join(means, -1), blocks(sizes), linalg.join(spreads, -1)),
        {source: mask for part in parts for source, mask in part.flat.items()},
    )


def end_to_end(parts: Sequence[Gaussian | Array]) -> Gaussian | Array:
    """As `stack`, for Gaussians and arrays alike. Arrays alone give an array."""
    if any(isinstance(part, Gaussian) for part in parts):
        return stack([gaussian(part) for part in parts])
    return linalg.join(parts, -1) if parts else np.zeros(0)


def retilted(vector: Gaussian, about: Gaussian, moments: Moments, source: Hashable) -> Gaussian:
    """Return `vector` once the correlated vector `about` has been given other moments.

    Its regression on `about` stays as it was; `source` names the new spread of `about`.
    """
    slope = linalg.solve(about.cov, about.cross(vector))
    fresh = Gaussian.of(moments.mean, {source: linalg.root(moments.cov)})
    return vector + (fresh - about).times(slope.mT)


def cleared(values: Array, extent: Array) -> Array:
    """Return values with exact zeros in place of what is only round-off, given their `extent`."""
    return np.where(abs(values) < CANCELLED * extent + 1e-290, 0.0, values)


def total(parts: Sequence[Array], empty: Array) -> Array:
    """Return the sum of arrays, or `empty` if there are none."""
    return functools.reduce(operator.add, parts) if parts else empty


def _sums(
    first: Mapping[Hashable, Array], second: Mapping[Hashable, Array]
) -> dict[Hashable, Array]:
    return {**first, **{s: first[s] + root if s in first else root for s, root in second.items()}}
